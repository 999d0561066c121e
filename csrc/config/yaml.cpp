#include "config/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <sstream>

#include "config/scalars.h"
#include "core/error.h"

namespace sennit::config {
namespace {

using Kind = ConfigValue::Kind;

// Far beyond any config, and they bound the work that aliases and nesting can cause.
constexpr std::size_t kMostDepth = 32, kMostValues = 50'000, kMostTextBytes = 4 << 20;

[[noreturn]] void reject(const YAML::Mark& mark, const std::string& message) {
  throw YAML::ParserException(mark, message);
}

[[noreturn]] void reject(std::string_view text, std::size_t offset, const std::string& message) {
  YAML::Mark mark;
  mark.line = static_cast<int>(std::count(text.begin(), text.begin() + offset, '\n'));
  reject(mark, message);
}

/// JSON writes a character beyond U+FFFF as two \u escapes, and YAML as one \U.
void join_surrogates(std::string& json) {
  const auto unit_at = [&](std::size_t at) {
    unsigned unit = 0;
    if (at + 6 <= json.size() && json.compare(at, 2, "\\u") == 0) {
      std::from_chars(json.data() + at + 2, json.data() + at + 6, unit, 16);
    }
    return unit;
  };
  for (auto at = json.find('\\'); at != std::string::npos; at = json.find('\\', at + 2)) {
    const unsigned high = unit_at(at) - 0xd800, low = unit_at(at + 6) - 0xdc00;
    if (high < 0x400 && low < 0x400) {
      json.replace(at, 12, fmt::format("\\U{:08x}", 0x10000 + (high << 10) + low));
    }
  }
}

/// Evens out what editors and systems vary, and rejects what yaml-cpp would misread.
std::string normalize(std::string_view raw) {
  if (raw.starts_with("\xff\xfe") || raw.starts_with("\xfe\xff")) {
    reject(raw, 0, "the text is UTF-16; save it as UTF-8");
  }
  if (raw.starts_with("\xef\xbb\xbf")) raw.remove_prefix(3);
  std::string text;
  for (std::size_t i = 0; i < raw.size(); ++i) {
    if (!raw.substr(i).starts_with("\r\n")) text += raw[i] == '\r' ? '\n' : raw[i];
  }
  const auto control = std::find_if(text.begin(), text.end(),
                                    [](char c) { return is_control(c) && c != '\n' && c != '\t'; });
  const std::size_t readable = std::min<std::size_t>(utf8_prefix(text), control - text.begin());
  if (readable < text.size()) reject(text, readable, "this is not UTF-8 text; save it as UTF-8");

  for (const char* pasted : {":\u00a0", "\n\u00a0"}) {
    if (const std::size_t at = text.find(pasted); at != std::string::npos) {
      reject(text, at + 1, "the line has a no-break space; type a plain one");
    }
  }

  const std::size_t first = text.find_first_not_of(" \t\n");
  if (first != std::string::npos && (text[first] == '{' || text[first] == '[')) {
    join_surrogates(text);
    return text;
  }
  if (!text.ends_with('\n')) text += '\n';
  for (std::size_t line = 0; line < text.size(); line = text.find('\n', line) + 1) {
    const std::size_t content = text.find_first_not_of(" \t", line);
    const std::string_view indent = std::string_view(text).substr(line, content - line);
    if (indent.find('\t') == std::string_view::npos) continue;
    if (text[content] != '\n' && text[content] != '#') {
      reject(text, line, "the line is indented with a tab; YAML allows only spaces");
    }
    text.replace(line, indent.size(), indent.size(), ' ');
  }
  return text;
}

/// Builds values from the parser's events. YAML::Node would hide repeated keys and share aliases.
class Builder final : public YAML::EventHandler {
 public:
  Builder(const std::string& source, TextOrigin origin, Problems& problems)
      : source_(source), origin_(origin), problems_(problems) {}

  ConfigValue build(std::string_view raw) {
    text_ = normalize(raw);
    std::istringstream stream(text_);
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(*this)) continue;
    return std::move(root_);
  }

  std::string place(const YAML::Mark& mark) const {
    if (origin_ == TextOrigin::argument || mark.is_null()) return source_;
    return fmt::format("{}:{}", source_, mark.line + 1);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp starts documents for ever at a character that it cannot place.
    if (mark.pos == document_start_) reject(mark, "stray text follows the document");
    document_start_ = mark.pos;
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const std::string rest = lowercase(std::string_view(text_).substr(
        std::min<std::size_t>(std::max(mark.pos, 0), text_.size()), 4));
    const bool is_written = rest == "null" || rest.starts_with('~');
    add({.text = is_written ? "null" : "", .place = place(mark)}, mark, anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    check_tag(mark, tag);
    if (utf8_prefix(text) < text.size()) reject(mark, "write this escape as \\u and four digits");
    const Kind kind = tag == "!" || tag.ends_with(":str") ? Kind::quoted : Kind::plain;
    add({.kind = kind, .text = text, .place = place(mark)}, mark, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) reject(mark, "this alias lies inside the value that it names");
    count_items(found->second, mark, open_.size());
    add(found->second, mark, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Kind::list, mark, tag, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Kind::mapping, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Collection {
    ConfigValue value;
    YAML::Mark mark;
    YAML::anchor_t anchor;
    std::optional<ConfigValue> key;  ///< of the mapping's next value
    std::vector<ConfigValue> merged;
  };

  static void check_tag(const YAML::Mark& mark, const std::string& tag) {
    if (tag.empty() || tag == "?" || tag == "!") return;
    for (const char* type : {"str", "int", "float", "bool", "seq", "map"}) {
      if (tag == std::string("tag:yaml.org,2002:") + type) return;
    }
    reject(mark, fmt::format("the tag {} has no meaning here; write a plain value", excerpt(tag)));
  }

  static void check_depth(const YAML::Mark& mark, std::size_t depth) {
    if (depth > kMostDepth) reject(mark, fmt::format("values nest over {} deep", kMostDepth));
  }

  void count(const ConfigValue& value, const YAML::Mark& mark, std::size_t depth) {
    check_depth(mark, depth);
    text_bytes_ += value.text.size() + value.name.size();
    if (++values_ > kMostValues || text_bytes_ > kMostTextBytes) {
      reject(mark, fmt::format("there are too many values for a config: at most {}, with {} MiB of "
                               "text, counting each use of an alias",
                               kMostValues, kMostTextBytes >> 20));
    }
  }

  /// Those of an alias. Other items were counted as they were read.
  void count_items(const ConfigValue& value, const YAML::Mark& mark, std::size_t depth) {
    for (const ConfigValue& item : value.items) {
      count(item, mark, depth + 1);
      count_items(item, mark, depth + 1);
    }
  }

  void open(Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    check_tag(mark, tag);
    open_.push_back({{.kind = kind, .place = place(mark)}, mark, anchor});
    check_depth(mark, open_.size());
  }

  void close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    for (ConfigValue& item : done.merged) {
      if (done.value.find(item.name) == nullptr) done.value.items.push_back(std::move(item));
    }
    add(std::move(done.value), done.mark, done.anchor);
  }

  void add(ConfigValue value, const YAML::Mark& mark, YAML::anchor_t anchor) {
    count(value, mark, open_.size());
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (value.is_null() && value.text.empty()) return;
      if (!root_.is_null()) reject(mark, "a second document starts here; a config is one document");
      root_ = std::move(value);
    } else if (Collection& parent = open_.back(); !parent.value.is_mapping()) {
      parent.value.items.push_back(std::move(value));
    } else if (!parent.key) {
      if (!value.is_scalar()) reject(mark, "a key must be a name");
      parent.key = std::move(value);
    } else {
      add_entry(parent, *std::exchange(parent.key, std::nullopt), std::move(value), mark);
    }
  }

  void add_entry(Collection& parent, const ConfigValue& key, ConfigValue value,
                 const YAML::Mark& mark) {
    if (key.kind == Kind::plain && key.text == "<<") {
      for (const ConfigValue& base : value.kind == Kind::list ? value.items : std::vector{value}) {
        if (!base.is_mapping()) reject(mark, "<< merges mappings, and this is not one");
        parent.merged.insert(parent.merged.end(), base.items.begin(), base.items.end());
      }
    } else if (const ConfigValue* first = parent.value.find(key.text)) {
      problems_.add(key.place, fmt::format("{} is also given at {}; keep one", excerpt(key.text),
                                           first->place));
    } else {
      value.name = key.text;
      value.place = key.place;
      parent.value.items.push_back(std::move(value));
    }
  }

  const std::string& source_;
  TextOrigin origin_;
  Problems& problems_;
  std::string text_;
  int document_start_ = -1;
  std::size_t values_ = 0, text_bytes_ = 0;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, ConfigValue> anchors_;
  ConfigValue root_;
};

/// Adds the usual cause to those of yaml-cpp's messages that do not name one.
std::string explain(const std::string& message) {
  namespace messages = YAML::ErrorMsg;
  if (message.starts_with(messages::UNKNOWN_ANCHOR) || message == messages::ALIAS_NOT_FOUND ||
      message == messages::CHAR_IN_ALIAS) {
    return message + "; put a pattern that starts with * in quotes";
  }
  if (message == messages::MAP_VALUE || message == messages::END_OF_MAP) {
    return message +
           "; check the indentation, that each key has ': ', and that comments start with #";
  }
  if (message == messages::UNKNOWN_TOKEN) {
    return message +
           "; remove a ``` fence, and quote text that starts with @ or `, or that has a ? "
           "inside brackets";
  }
  if (message == messages::END_OF_MAP_FLOW || message == messages::END_OF_SEQ_FLOW) {
    return message + "; close each bracket, and inside one put a ${VARIABLE} in quotes";
  }
  return message.substr(0, utf8_prefix(message));
}

}  // namespace

std::optional<ConfigValue> parse_yaml(std::string_view text, const std::string& source,
                                      TextOrigin origin, Problems& problems) {
  Builder builder(source, origin, problems);
  try {
    return builder.build(text);
  } catch (const YAML::Exception& error) {
    problems.add(builder.place(error.mark), explain(error.msg));
    return std::nullopt;
  }
}

}  // namespace sennit::config

#include "config/types.h"

#include "config/scalars.h"
#include "config/yaml.h"
#include "core/error.h"

namespace sennit::config {
namespace {

using Kind = ConfigValue::Kind;

ConfigValue plain(std::string text) { return {.kind = Kind::plain, .text = std::move(text)}; }
ConfigValue quoted(std::string text) { return {.kind = Kind::quoted, .text = std::move(text)}; }

/// A line break in a name is most often a quote that was never closed.
bool is_one_line(const ConfigValue& value) {
  return value.is_scalar() && !value.text.empty() &&
         std::none_of(value.text.begin(), value.text.end(), is_control);
}

/// Settles which plain scalars are numbers, truth values and text, in JSON's spelling.
void settle_types(ConfigValue& value) {
  for (ConfigValue& item : value.items) settle_types(item);
  if (value.kind != Kind::plain) return;
  const bool has_fraction = value.text.find_first_of(".eE") != std::string::npos;
  if (const auto integer = parse_integer(value.text); integer && !has_fraction) {
    value.text = std::to_string(*integer);
  } else if (const auto number = parse_number(value.text)) {
    value.text = format_number(*number);
  } else if (is_word(value, "true") || is_word(value, "false")) {
    value.text = lowercase(value.text);
  } else {
    value.kind = Kind::quoted;
  }
}

std::string_view parent_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }
std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_template(std::string_view text) {
  return text.find("{{") != std::string_view::npos || text.find("{%") != std::string_view::npos;
}

}  // namespace

void Site::reject(const ConfigValue& value, std::string_view hint) const {
  std::string shown = excerpt(to_text(value, Syntax::yaml));
  if (value.is_scalar()) shown = '\'' + excerpt(value.text) + '\'';
  if (value.is_null() && value.text.empty()) shown = "empty";
  problems.add(value.place, fmt::format("{} is {}, but takes {}{}{}", name, shown, takes,
                                        hint.empty() ? "" : "; ", hint));
}

void reject_unknown(const std::string& name, const ConfigValue& value,
                    const std::vector<std::string>& names, Problems& problems) {
  const std::string shown = excerpt(name), typed = lowercase(shown);
  // A file that is no config has thousands of these, and only the first are shown.
  constexpr std::size_t kMostSearches = 50;
  if (problems.count() >= kMostSearches) return problems.add(value.place, shown + " is not a key");
  // The right word in the wrong section counts as one slip.
  const auto slips = [&](const std::string& valid) {
    return std::min(edit_distance(typed, valid), edit_distance(leaf_of(typed), leaf_of(valid)) + 1);
  };
  const std::string* nearest = &names.front();
  std::size_t fewest = slips(*nearest);
  std::string siblings;
  for (const std::string& valid : names) {
    const bool is_sibling = parent_of(valid) == parent_of(typed);
    if (is_sibling) siblings += fmt::format("{}{}", siblings.empty() ? "" : ", ", leaf_of(valid));
    if (const std::size_t count = slips(valid); count < fewest + (is_sibling ? 1 : 0)) {
      nearest = &valid;
      fewest = count;
    }
  }
  const bool is_far = fewest > 2 && !siblings.empty();
  // A word that differs in half of its letters is another word, and naming it would mislead.
  if (is_far && 2 * fewest > std::max(leaf_of(typed).size(), leaf_of(*nearest).size())) {
    return problems.add(value.place,
                        fmt::format("{} is not a key; the keys here are {}", shown, siblings));
  }
  problems.add(value.place, fmt::format("{} is not a key; the nearest is {}{}", shown, *nearest,
                                        is_far ? " (the keys here are " + siblings + ")" : ""));
}

bool is_word(const ConfigValue& value, std::string_view word) {
  return lowercase(value.text) == word;
}

ConfigValue write_word(const std::string& word) {
  return word.empty() || word == "auto" ? ConfigValue{.text = word} : quoted(word);
}

std::string Integer::takes() const {
  if (max < std::numeric_limits<int>::max()) {
    return fmt::format("a whole number from {} to {}", min, max);
  }
  return fmt::format("a whole number of at least {}", min);
}

void Integer::read(const ConfigValue& value, std::int64_t& member, const Site& site) const {
  const std::optional<std::int64_t> integer = parse_integer(value.text);
  if (integer && *integer >= min && *integer <= max) {
    member = *integer;
    return;
  }
  const bool is_huge = parse_number(value.text) > std::numeric_limits<int>::max();
  site.reject(value, is_huge ? fmt::format("the most is {}", max) : "");
}

void Integer::read(const ConfigValue& value, int& member, const Site& site) const {
  expect(max <= std::numeric_limits<int>::max(), "a key's limit fits its member");
  std::int64_t wide = member;
  read(value, wide, site);
  member = static_cast<int>(wide);
}

ConfigValue Integer::write(std::int64_t member) { return plain(std::to_string(member)); }

std::string Number::takes() const {
  constexpr const char* kWords[] = {"a number above 0", "a number of at least 0",
                                    "a number of at least 0 and below 1", "a number from 0 to 1"};
  return kWords[static_cast<int>(range)];
}

void Number::read(const ConfigValue& value, double& member, const Site& site) const {
  const double number = parse_number(value.text).value_or(-1);
  if (number < 0 || (range == Range::positive && number == 0) ||
      (range == Range::below_one && number >= 1) || (range == Range::up_to_one && number > 1)) {
    return site.reject(value);
  }
  member = number;
}

ConfigValue Number::write(double member) { return plain(format_number(member)); }

void Boolean::read(const ConfigValue& value, bool& member, const Site& site) {
  const std::optional<bool> truth = parse_boolean(value.text);
  if (!truth) return site.reject(value);
  member = *truth;
}

ConfigValue Boolean::write(bool member) { return plain(member ? "true" : "false"); }

void Pattern::read(const ConfigValue& value, std::string& member, const Site& site) {
  if (!is_one_line(value)) return site.reject(value);
  member = value.text;
}

ConfigValue Pattern::write(const std::string& member) { return quoted(member); }

void Text::read(const ConfigValue& value, std::string& member, const Site& site) {
  if (!value.is_scalar() || value.text.empty()) return site.reject(value, "check its quotes");
  member = value.text;
}

void Path::read(const ConfigValue& value, std::string& member, const Site& site) {
  if (!is_one_line(value)) return site.reject(value, value.is_scalar() ? "check its quotes" : "");
  try {
    member = expand_path(value.text);
  } catch (const Refusal& refusal) {
    site.problems.add(value.place, fmt::format("{} is '{}', but {}", site.name, excerpt(value.text),
                                               refusal.what()));
  }
}

ConfigValue Path::write(const std::string& member) { return {.kind = Kind::path, .text = member}; }

void PathOrTemplate::read(const ConfigValue& value, std::string& member, const Site& site) {
  (is_template(value.text) ? Text::read : Path::read)(value, member, site);
}

ConfigValue PathOrTemplate::write(const std::string& member) {
  return is_template(member) ? Text::write(member) : Path::write(member);
}

void Size::read(const ConfigValue& value, std::int64_t& member, const Site& site) {
  const std::int64_t bytes = parse_size(value.text).value_or(0);
  if (bytes <= 0) return site.reject(value);
  member = bytes;
}

void Duration::read(const ConfigValue& value, double& member, const Site& site) {
  member = parse_duration(value.text).value_or(0);
  if (member <= 0) site.reject(value);
}

ConfigValue Duration::write(double member) { return quoted(fmt::format("{}s", member)); }

void StepsOrDuration::read(const ConfigValue& value, Interval& member, const Site& site) {
  if (const std::int64_t steps = parse_integer(value.text).value_or(-1); steps >= 0) {
    member = {.steps = steps};
  } else if (const double seconds = parse_duration(value.text).value_or(0); seconds > 0) {
    member = {.seconds = seconds};
  } else {
    site.reject(value);
  }
}

ConfigValue StepsOrDuration::write(const Interval& member) {
  if (member.seconds > 0) return Duration::write(member.seconds);
  return Integer::write(member.steps);
}

void Mapping::read(const ConfigValue& value, std::string& member, const Site& site) {
  if (!value.is_mapping()) return site.reject(value);
  ConfigValue typed = value;
  settle_types(typed);
  member = to_text(typed, Syntax::json);
}

ConfigValue Mapping::write(const std::string& member) {
  Problems problems;
  const std::optional<ConfigValue> value =
      parse_yaml(member, "a mapping", TextOrigin::argument, problems);
  problems.refuse_if_any();
  return *value;
}

std::string Choice::takes() const {
  std::string words = names.front();
  for (std::size_t i = 1; i < names.size(); ++i) {
    words += (i + 1 < names.size() ? ", " : " or ") + names[i];
  }
  return words;
}

std::optional<std::size_t> Choice::find(const ConfigValue& value, const Site& site) const {
  const std::string typed = lowercase(excerpt(value.text));
  const auto nearest = std::min_element(names.begin(), names.end(), [&](auto& a, auto& b) {
    return edit_distance(typed, a) < edit_distance(typed, b);
  });
  if (*nearest == typed) return nearest - names.begin();
  site.reject(value, edit_distance(typed, *nearest) <= 2 ? "the nearest is " + *nearest : "");
  return std::nullopt;
}

ConfigValue Choice::name(std::size_t index) const { return write_word(names.at(index)); }

void Choice::read(const ConfigValue& value, std::string& member, const Site& site) const {
  if (const auto index = find(value, site)) member = names[*index];
}

std::string ChoiceOrFile::takes() const {
  return fmt::format("{}, or a {} file", choice.takes(), extension);
}

void ChoiceOrFile::read(const ConfigValue& value, std::string& member, const Site& site) const {
  if (lowercase(value.text).ends_with(extension)) return Path::read(value, member, site);
  choice.read(value, member, site);
}

}  // namespace sennit::config

#include "runtime/reporting/metrics.h"

#include <fmt/format.h>  // Clang cannot link to the format_to of a library that GCC built
#include <fmt/ranges.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <iterator>

#include "core/notice.h"
#include "storage/fence.h"
#include "storage/mutation.h"

namespace sennit {
namespace {

constexpr std::size_t kLineBytes = 4096;
constexpr std::int64_t kLongestLine = 64 * kMiB;

/// Copies the whole lines, from the first on, whose steps are at most `last`. Returns their bytes.
std::int64_t copy_lines(const File& from, std::int64_t last, Replacement& to) {
  std::int64_t copied = 0, step = 0;
  std::string text;
  for (std::int64_t at = 0, size = from.size(); at < size && step <= last; at += kMiB) {
    text += from.read_text(at, std::min(kMiB, size - at));
    std::size_t kept = 0;
    for (std::size_t end = 0; (end = text.find('\n', kept)) != std::string::npos; kept = end + 1) {
      const std::string start = text.substr(kept, 32);
      if (std::sscanf(start.c_str(), R"({"step": %)" SCNd64, &step) == 1 && step > last) break;
    }
    to.append(bytes_of(text).first(kept));
    copied += static_cast<std::int64_t>(kept);
    text.erase(0, kept);
    if (step <= last && std::ssize(text) > kLongestLine) {
      refuse("{} has a line of over {} MiB, which no run writes; move the file away",
             without_fences(from.path()), kLongestLine / kMiB);
    }
  }
  return copied;
}

std::int64_t renew(const std::string& path, std::int64_t last) {
  Replacement file(path);
  const std::int64_t size = path_exists(path) ? copy_lines(File::open(path), last, file) : 0;
  file.commit();
  return size;
}

void append_quoted(std::string& json, std::string_view text) {
  json += '"';
  for (const char letter : text) {
    if (letter == '\n') {
      json += "\\n";
    } else if (const auto code = static_cast<unsigned char>(letter); code < ' ') {
      fmt::format_to(std::back_inserter(json), "\\u{:04x}", code);
    } else {
      if (letter == '"' || letter == '\\') json += '\\';
      json += letter;
    }
  }
  json += '"';
}

/// Adds a JSON object to a text, and allocates nothing while that has space.
class Line {
 public:
  explicit Line(std::string& text) : text_(text) { text_ += '{'; }

  template <class T>
  void add(std::string_view key, T value) {
    if constexpr (std::is_floating_point_v<T>) {
      if (!std::isfinite(value)) return add(key, "null");
    }
    if (text_.back() != '{') text_ += ", ";
    append_quoted(text_, key);
    fmt::format_to(std::back_inserter(text_), ": {}", value);
  }

  /// As pairs of a start and a size.
  void add(std::string_view key, std::span<const Range> ranges) {
    add(key, '[');
    for (const Range range : ranges) {
      fmt::format_to(std::back_inserter(text_), "{}[{}, {}]", text_.back() == '[' ? "" : ", ",
                     range.begin, range.size());
    }
    text_ += ']';
  }

  /// Until `close`, what is added goes into an object under `key`.
  void open(std::string_view key) { add(key, '{'); }
  void close() { text_ += '}'; }

 private:
  std::string& text_;
};

/// An object of one number for each item, by the items' names.
template <class Item, class Name, class Number>
void add_by_name(Line& line, std::string_view key, const std::vector<Item>& items, Name Item::*name,
                 Number Item::*number) {
  if (items.empty()) return;
  line.open(key);
  for (const Item& item : items) line.add(item.*name, item.*number);
  line.close();
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string json;
  append_quoted(json, text);
  return json;
}

MetricsLog::MetricsLog(const std::string& path, std::int64_t step)
    : size_(renew(path, step)), file_(File::open_to_write(path)) {
  line_.reserve(kLineBytes);
  unwritten_.reserve(kLineBytes);
}

void MetricsLog::append(const StepResult& result) {
  line_.clear();
  Line line(line_);
  line.add("step", result.step);
  line.add("loss", result.loss);
  line.add("grad_norm", result.grad_norm);
  line.add("lr", result.lr);
  line.add("skipped", result.skipped);
  line.add("tokens", result.tokens);
  line.add("step_seconds", result.step_seconds);
  line.add("tokens_per_second", result.tokens_per_second);
  line.add("flops_per_second", result.flops_per_second);
  if (result.mfu) line.add("mfu", *result.mfu);
  line.add("checkpoint_stall_seconds", result.checkpoint_stall_seconds);
  if (result.samples > 0) {
    line.add("first_sample", result.first_sample);
    line.add("samples", result.samples);
    if (!result.draws.empty()) line.add("sources", result.draws);
    line.add("epochs", result.epochs);
  }
  if (!result.validation_losses.empty()) {
    line.open("validation_losses");
    for (const auto& [name, loss] : result.validation_losses) line.add(name, loss);
    line.close();
  }
  for (const auto& [name, value] : result.metrics) line.add("model/" + name, value);
  for (const auto& [name, value] : result.validation_metrics) line.add("validation/" + name, value);
  if (const auto initial = result.initial_validation_loss)
    line.add("initial_validation_loss", *initial);
  if (result.passed_over) line.add("passed_over", true);
  if (result.validation_loss) line.add("validation_loss", *result.validation_loss);
  if (result.validation_loss_ema) line.add("validation_loss_ema", *result.validation_loss_ema);
  if (result.guess) {
    line.add("early_update", result.guess != Guess::none);
    line.add("early_update_redone", result.guess == Guess::failed);
  }
  if (result.attention_peak) {
    line.add("attention_peak", *result.attention_peak);
    line.add("clipped_heads", result.clipped_heads);
  }
  if (const std::optional<RoundResult>& round = result.round) {
    line.add("round", round->number);
    line.add("round_members", fmt::format("[{}]", fmt::join(round->members, ", ")));
    line.add("round_bytes", round->bytes);
    line.add("round_idle_seconds", round->idle_seconds);
  }
  add_by_name(line, "expert_load", result.loads, &ExpertLoad::router, &ExpertLoad::fullest);
  add_by_name(line, "idle_experts", result.loads, &ExpertLoad::router, &ExpertLoad::idle);
  add_by_name(line, "weight_norms", result.norms, &ParameterNorms::name, &ParameterNorms::weight);
  add_by_name(line, "gradient_norms", result.norms, &ParameterNorms::name,
              &ParameterNorms::gradient);
  line_ += "}\n";

  const std::scoped_lock lock(mutex_);
  const bool was_behind = !unwritten_.empty();
  unwritten_ += line_;
  try {
    write_unwritten();
  } catch (const FileError& error) {
    if (!may_pass(error.code())) throw;
    if (!was_behind) notify("warning: {}; each later step tries again", error.what());
  }
}

void MetricsLog::write_unwritten() {
  file_.write(size_, bytes_of(unwritten_));
  size_ += std::ssize(unwritten_);
  unwritten_.clear();
}

void MetricsLog::flush() {
  const std::scoped_lock lock(mutex_);
  write_unwritten();
}

void MetricsLog::sync() {
  flush();
  file_.sync();
}

}  // namespace sennit

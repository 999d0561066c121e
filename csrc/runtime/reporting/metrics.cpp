#include "runtime/reporting/metrics.h"

#include <fmt/format.h>  // Clang cannot link to the format_to of a library that GCC built

#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <utility>

#include "core/error.h"

namespace sennit {
namespace {

/// The bytes of the whole lines, from the first on, whose steps are at most `last`.
std::int64_t bytes_through(const std::string& path, std::int64_t last) {
  std::ifstream file(path);
  std::int64_t bytes = 0, step = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += std::ssize(line) + 1) {
    if (std::sscanf(line.c_str(), R"({"step": %)" SCNd64, &step) == 1 && step > last) break;
  }
  return bytes;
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

/// Adds a JSON object to a text, and allocates nothing while that has room.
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

void add_norms(Line& line, std::string_view key, const std::vector<ParameterNorms>& norms,
               double ParameterNorms::*norm) {
  if (norms.empty()) return;
  line.open(key);
  for (const ParameterNorms& each : norms) line.add(each.name, each.*norm);
  line.close();
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string json;
  append_quoted(json, text);
  return json;
}

MetricsLog::MetricsLog(std::string path, std::int64_t step)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  if (!file_ || ::ftruncate(::fileno(file_.get()), bytes_through(path_, step)) != 0) {
    refuse("cannot write {}: {}; check run.dir", path_, std::strerror(errno));
  }
  line_.reserve(4096);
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
  if (result.passed_over) line.add("passed_over", true);
  if (result.validation_loss) line.add("validation_loss", *result.validation_loss);
  add_norms(line, "weight_norms", result.norms, &ParameterNorms::weight);
  add_norms(line, "gradient_norms", result.norms, &ParameterNorms::gradient);
  line_ += "}\n";
  if (std::fputs(line_.c_str(), file_.get()) == EOF || std::fflush(file_.get()) != 0) {
    fail("cannot write {}: {}", path_, std::strerror(errno));
  }
}

void MetricsLog::sync() {
  if (::fsync(::fileno(file_.get())) != 0) fail("cannot write {}: {}", path_, std::strerror(errno));
}

}  // namespace sennit

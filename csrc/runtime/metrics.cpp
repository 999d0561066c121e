#include "runtime/metrics.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <fstream>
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

/// Formats without allocating.
class Line {
 public:
  template <class T>
  void add(std::string_view key, T value) {
    const std::string_view lead = end_ == text_.data() ? "{" : ", ";
    if constexpr (std::is_floating_point_v<T>) {
      if (!std::isfinite(value)) return add(key, "null");
    }
    end_ = fmt::format_to(end_, R"({}"{}": {})", lead, key, value);
  }

  std::string_view finish() { return {text_.data(), fmt::format_to(end_, "}}\n")}; }

 private:
  std::array<char, 1024> text_{};
  char* end_ = text_.data();
};

}  // namespace

MetricsLog::MetricsLog(std::string path, std::int64_t step)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  if (!file_ || ::ftruncate(::fileno(file_.get()), bytes_through(path_, step)) != 0) {
    refuse("cannot write {}: {}; check run.dir", path_, std::strerror(errno));
  }
}

void MetricsLog::append(const StepResult& result) {
  Line line;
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
  }
  for (const auto& [name, value] : result.metrics) line.add("model/" + name, value);
  if (result.passed_over) line.add("passed_over", true);
  if (result.validation_loss) line.add("validation_loss", *result.validation_loss);
  const std::string_view text = line.finish();
  if (std::fwrite(text.data(), text.size(), 1, file_.get()) != 1 || std::fflush(file_.get()) != 0) {
    fail("cannot write {}: {}", path_, std::strerror(errno));
  }
}

void MetricsLog::sync() {
  if (::fsync(::fileno(file_.get())) != 0) fail("cannot write {}: {}", path_, std::strerror(errno));
}

}  // namespace sennit

#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/box.h"
#include "runtime/execution/routers.h"
#include "storage/file.h"

namespace sennit {

struct ParameterNorms {
  std::string name;
  double weight = 0, gradient = 0;
};

/// How a round of islands ended, for this one.
struct RoundResult {
  std::int64_t number = 0;
  std::vector<int> members;
  std::int64_t bytes = 0;   ///< that it wrote, and read of the others' changes
  double idle_seconds = 0;  ///< for which training stood still
};

/// A line of metrics.jsonl.
struct StepResult {
  std::int64_t step = 0;
  double loss = 0, grad_norm = 0, lr = 0;
  std::map<std::string, double> metrics;  ///< the model's own
  std::vector<ExpertLoad> loads;          ///< of each router
  bool skipped = false;
  bool passed_over = false;  ///< skipped because of `data.skip_steps`
  /// The step's positions in the order of `data.train`; none for a batch of the caller's.
  std::int64_t first_sample = 0, samples = 0;
  /// Of each source, in a run that has had several. They last until the next step.
  std::span<const Range> draws;
  double epochs = 0;        ///< of `data.train`, so far
  std::int64_t tokens = 0;  ///< trained on so far
  double step_seconds = 0, tokens_per_second = 0, checkpoint_stall_seconds = 0;
  double flops_per_second = 0;  ///< of the model, on each rank
  std::optional<double> mfu;
  std::optional<double> validation_loss, validation_loss_ema;
  std::optional<double> initial_validation_loss;  ///< before a fine-tune's first step
  std::map<std::string, double> validation_metrics;
  std::map<std::string, double> validation_losses;  ///< of the sets that have names
  std::vector<ParameterNorms> norms;                ///< on rank 0, in the steps that measure them
  std::optional<Guess> guess;                       ///< under `offload.early_share`
  std::optional<double> attention_peak;             ///< under QK-clip
  int clipped_heads = 0;
  std::optional<RoundResult> round;
};

/// In quotes, as JSON has it.
std::string json_string(std::string_view text);

/// Lines that cannot be written for a cause that may pass are kept, and go with a later one.
class MetricsLog {
 public:
  /// Keeps the lines up to `step`, and drops the rest. They move to a new file, since a frozen job
  /// may still have the old one open.
  MetricsLog(const std::string& path, std::int64_t step);

  /// A number that is not finite is written as null, since JSON has no other way.
  void append(const StepResult& result);
  const std::string& last_line() const { return line_; }
  /// Throws unless every line is written.
  void flush();
  /// Before a checkpoint, so that a resume finds the lines of its steps. Any thread may call it.
  void sync();

 private:
  void write_unwritten();

  std::string line_;
  std::mutex mutex_;  ///< guards the next two
  std::int64_t size_;
  std::string unwritten_;
  File file_;
};

}  // namespace sennit

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/samples.h"
#include "runtime/engine.h"

namespace sennit {

/// A target that does not count.
inline constexpr std::int32_t kIgnored = -100;

/// The samples of `data.train`, in the run's order.
Samples training_samples(const Config& config);

/// Whether `data.skip_steps` names the step.
bool passes_over(const DataConfig& data, std::int64_t step);

/// Puts batches where the engine takes them. Each function is called by every rank, refuses bad
/// tokens on all of them, and returns the number of targets that count in the global batch.
class BatchLoader {
 public:
  explicit BatchLoader(Engine& engine);

  /// The global batch of the samples from `positions.begin`. Those from its end on do not count.
  std::int64_t load(const Samples& samples, Range positions);
  /// This data rank's share, from the caller.
  std::int64_t load(std::span<const std::int64_t> tokens, std::span<const std::int64_t> targets);

  /// Whether any rank had been signalled to stop by the latest load. All ranks agree.
  bool stop_is_asked() const { return stop_is_asked_; }

 private:
  template <class Fill>
  std::int64_t fill_and_count(const Fill& fill);

  Engine& engine_;
  Coordinates at_;
  std::int64_t vocabulary_;
  std::vector<std::int32_t> sample_;
  bool stop_is_asked_ = false;
};

}  // namespace sennit

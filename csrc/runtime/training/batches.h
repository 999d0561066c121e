#pragma once

#include <cstdint>
#include <span>

#include "data/blend.h"
#include "runtime/execution/engine.h"

namespace sennit {

/// Puts batches where the engine takes them. Each function is called by every rank, refuses bad
/// tokens on all of them, and returns the number of targets that count in the global batch.
class BatchLoader {
 public:
  explicit BatchLoader(Engine& engine);

  /// The global batch of these draws, an ingredient's after another's. Rows left over do not count.
  std::int64_t load(const Blend& blend, std::span<const Range> draws);
  /// This data rank's share, from the caller. Each row is one document.
  std::int64_t load(std::span<const std::int64_t> tokens, std::span<const std::int64_t> targets);

  /// Whether any rank had been signalled to stop by the latest load. All ranks agree.
  bool stop_is_asked() const { return stop_is_asked_; }

 private:
  template <class Fill>
  std::int64_t fill_and_count(const Fill& fill);

  Engine& engine_;
  Coordinates at_;
  std::int64_t vocabulary_;
  bool stop_is_asked_ = false;
};

}  // namespace sennit

#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/world.h"
#include "program/mesh.h"

namespace sennit {

/// Finds the ranks that steadily compute for longer than their peers, which are the ranks at the
/// same place in the pipeline.
class Stragglers {
 public:
  /// Timing a step interrupts its stream, so few are timed.
  static constexpr int kStepsPerSample = 10;
  static constexpr int kSamplesInARow = 5;

  struct Finding {
    int rank = 0;
    std::chrono::nanoseconds own{}, usual{};
  };

  explicit Stragglers(Mesh mesh);

  bool samples(std::int64_t step) const { return peers_ > 1 && step % kStepsPerSample == 0; }

  /// Called by every rank, with its compute time in a sampled step. Rank 0 logs the findings.
  void compare(World& world, std::int64_t step, std::chrono::nanoseconds compute);

  /// Takes each rank's nanoseconds. A rank is found once, and again only after it has recovered.
  std::vector<Finding> find(std::span<const std::int64_t> times);

 private:
  int peers_;
  std::vector<std::int64_t> times_, sorted_;
  std::vector<int> streaks_;
};

}  // namespace sennit

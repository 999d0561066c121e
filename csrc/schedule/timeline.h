#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/box.h"
#include "schedule/schedule.h"

namespace sennit {

/// Nominal durations, each at least 1. Where backward is not split, B takes `backward + weight`.
struct StageCost {
  std::int64_t forward = 1, backward = 1, weight = 1;
};

/// When each action runs, indexed as `Schedule::ranks` is, if transfers take no time.
using Timeline = std::vector<std::vector<Range>>;

/// Refuses a schedule that deadlocks, naming the entry at which each rank stands.
Timeline simulate(const Schedule& schedule, std::span<const StageCost> costs);

/// An entry that its rank never gets past.
struct Stall {
  int rank = 0;
  std::size_t entry = 0;
  Action awaited;
};

/// One for each rank that does not finish: none, unless the schedule deadlocks.
std::vector<Stall> stalls_of(const Schedule& schedule);

}  // namespace sennit

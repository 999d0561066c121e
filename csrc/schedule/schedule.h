#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/phase.h"

namespace sennit {

struct Action {
  Phase phase = Phase::forward;
  int stage = 0, micro_batch = 0;

  friend bool operator==(const Action&, const Action&) = default;
};

/// As a table's file spells it: stage, phase, micro-batch, such as "2B0".
std::string to_string(const Action& action);

/// A pipeline order. It knows nothing of communication.
struct Schedule {
  std::vector<std::vector<Action>> ranks;  ///< each pipeline rank's actions, in order
  std::vector<int> owners;                 ///< the rank of each stage
  int micro_batches = 0;
  bool splits_backward = false;  ///< otherwise there is no W, and B does its work

  int stages() const { return static_cast<int>(owners.size()); }
};

struct ScheduleSize {
  int ranks = 1, virtual_stages = 1, micro_batches = 1;
};

/// The limit on stages times micro-batches.
inline constexpr int kMostForwardActions = 1 << 24;

/// A built-in schedule, for any number of micro-batches. Refuses a size that it does not have.
Schedule make_schedule(std::string_view name, ScheduleSize size);

inline constexpr std::int64_t kMostTableBytes = 64 << 20;

/// The user's table, checked. `file` is for messages, which name the line and the entry.
Schedule parse_schedule(std::string_view csv, std::string_view file, ScheduleSize size);

/// For evaluation: the same stages on the same ranks, with forward actions alone.
Schedule forward_schedule(const Schedule& training, int micro_batches);

}  // namespace sennit

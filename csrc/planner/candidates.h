#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/estimate.h"
#include "planner/overrides.h"

namespace sennit::planner {

inline constexpr std::int64_t kEffortABlock = 20;

/// The settings that change how a step is run, but not what it computes.
struct Settings {
  int tensor = 1, pipeline = 1, virtual_stages = 1;
  std::string_view schedule;  ///< a literal, or the job's own
  int micro_batch = 1;
  Recompute recompute = Recompute::none;
  Residency residency;
  int context = 1, expert = 1;

  int data(const Job& job) const { return job.ranks / tensor / pipeline / context; }
  /// Whether any weights are held by several ranks, so that ZeRO has something to shard.
  bool may_shard(const Job& job) const;
};

struct Candidate {
  Settings settings;
  Estimate::Seconds seconds;

  /// Some of the traffic always shows.
  double likely_seconds() const { return seconds.least + seconds.traffic / 4; }
};

/// Whether to list the layouts of a mesh, a schedule and a micro-batch. Empty takes them all.
using Filter = std::function<bool(const Settings&)>;

/// The layouts that the job can take, that leave the `fixed` keys as it has them, and that may fit.
/// The likeliest to be fast come first.
std::vector<Candidate> list_candidates(const Job& job, const Cluster& cluster, const Target& target,
                                       const MemoryBudget& budget, const KeyNames& fixed,
                                       const Filter& wanted = {});

Job with(const Job& job, const Settings& settings);

/// Effort is counted in instructions, not in seconds, so that a search always ends the same. This
/// is what a layout costs before its first instruction.
std::int64_t effort_to_compile(const Job& job);

}  // namespace sennit::planner

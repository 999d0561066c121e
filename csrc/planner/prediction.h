#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "planner/prices.h"
#include "program/budget.h"

namespace sennit::planner {

/// What is to be trained, and on how many ranks. The model is frozen as the config says.
struct Job {
  const Model& model;
  Config config;
  int ranks = 1;
  std::string table;  ///< the text of a schedule that is a file
};

/// Refuses a layout whose program no machine could hold, as a program grows with its state.
void check_size(const Model& model, const Layout& layout);

Target target_on(const Cluster& cluster, const RunConfig& run);
MemoryBudget budget_on(const Cluster& cluster, const Job& job);

/// With the micro-batch that a run would take where so much fits.
Layout layout_of(const Job& job, const Target& target, const MemoryBudget& budget);

/// One tier's arena, on the rank where it is largest.
struct Arena {
  std::int64_t bytes = 0;
  std::map<Role, std::int64_t> by_role;
};

struct Prediction {
  Layout layout;
  std::array<Arena, kTiers> arenas;
  TierBytes available{};  ///< for each arena; on the CPU, the first two share theirs
  bool fits = true;
  std::int64_t node_bytes = 0;  ///< of the host's memory, for all that a node's ranks need
  std::int64_t checkpoint_bytes = 0;

  double step_seconds = 0;
  /// Parts of the step, on the average rank: what it would idle if transfers and offload were free,
  /// and what they add.
  double bubble_seconds = 0, exposed_seconds = 0;
  /// By axis: how long the collectives within the blocks take on that rank, hidden or not.
  std::map<std::string_view, double> transfer_seconds;
  /// The model's own arithmetic, over what the devices could do in a step.
  double utilization = 0;

  std::set<std::string> attention;  ///< on a GPU, the kernels that run it, and why
  std::vector<std::string> advice;
  std::string trace;  ///< if one was asked for
};

Prediction predict(const Job& job, const Cluster& cluster, bool with_trace = false);

struct Trial {
  std::optional<double> step_seconds;  ///< none for a layout that is refused or does not fit
  std::int64_t instructions = 0;       ///< those that were compiled to find that out
  double slow_seconds = 0;             ///< of a step over slow links, if that was asked for
};

struct TrialOptions {
  bool needs_headroom = false;  ///< a layout fits only if it leaves a twentieth of the memory free
  bool times_slow_links = false;
};

Trial try_layout(const Job& job, const Cluster& cluster, const Target& target,
                 const MemoryBudget& budget, TrialOptions options = {});

}  // namespace sennit::planner

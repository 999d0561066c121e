#pragma once

#include <optional>
#include <vector>

#include "planner/candidates.h"

// Layouts by how few settings they change of the job's own.
namespace sennit::planner {

void put_own_layout_first(const Job& job, const Target& target, const MemoryBudget& budget,
                          std::vector<Candidate>& candidates);

/// The fewest changes that make the job fit on its ranks, and of those the likeliest to be fast.
std::optional<Overrides> nearest_fit(const Job& job, const Cluster& cluster,
                                     const MemoryBudget& budget);

/// The same where nothing is known of the machine but its back end and its memory budget.
std::optional<Overrides> nearest_fit(const Job& job, const Target& target, int ranks_a_node,
                                     const MemoryBudget& budget);

}  // namespace sennit::planner

#include "schedule/partition.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "core/error.h"

namespace sennit {
namespace {

/// The cost of the first i blocks, for each i.
using Prefix = std::vector<std::int64_t>;
using Counts = std::vector<int>;

/// The least cost that the costliest of `stages` can have.
std::int64_t bottleneck(const Prefix& prefix, int stages) {
  std::int64_t low = 0, high = prefix.back();
  while (low < high) {
    const std::int64_t limit = std::midpoint(low, high);
    auto reached = prefix.begin();
    for (int stage = 0; stage < stages; ++stage) {
      reached = std::upper_bound(reached, prefix.end(), *reached + limit) - 1;
    }
    if (reached + 1 == prefix.end()) {
      high = limit;
    } else {
      low = limit + 1;
    }
  }
  return low;
}

/// Of the splits with the least bottleneck and no empty stage, the one whose costs vary least.
Counts even_split(const Prefix& prefix, int stages) {
  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  const int blocks = static_cast<int>(prefix.size()) - 1;
  const std::int64_t limit = bottleneck(prefix, stages);

  // After each round, squares[end] is the least sum of squared costs for the blocks before `end`.
  std::vector<double> squares(prefix.size(), kImpossible);
  squares[0] = 0;
  std::vector<Counts> taken(stages, Counts(prefix.size()));
  for (int stage = 0; stage < stages; ++stage) {
    for (int end = blocks - (stages - 1 - stage); end > stage; --end) {
      squares[end] = kImpossible;
      for (int begin = end - 1; begin >= stage && prefix[end] - prefix[begin] <= limit; --begin) {
        const auto cost = static_cast<double>(prefix[end] - prefix[begin]);
        // A tie leaves the spare block to the later stage, which holds fewer activations.
        if (squares[begin] + cost * cost <= squares[end]) {
          squares[end] = squares[begin] + cost * cost;
          taken[stage][end] = end - begin;
        }
      }
    }
  }

  Counts counts(stages);
  for (int stage = stages - 1, end = blocks; stage >= 0; end -= counts[stage--]) {
    counts[stage] = taken[stage][end];
  }
  return counts;
}

/// One block to a stage, from the first stage on, and the last block to the last stage.
Counts sparse_split(int blocks, int stages) {
  Counts counts(stages);
  std::fill_n(counts.begin(), blocks - 1, 1);
  counts.back() = 1;
  return counts;
}

struct Load {
  std::int64_t rank_cost = 0, stage_cost = 0;  ///< the greatest of each
  int rank = 0, tied_ranks = 0;                ///< one rank of that cost, and how many there are

  auto objective() const { return std::tuple(rank_cost, stage_cost); }
  /// Counting ties lets the search relieve equally costly ranks one at a time.
  auto search_order() const { return std::tuple(rank_cost, tied_ranks, stage_cost); }
};

Load load_of(const Counts& counts, const Prefix& prefix, std::span<const int> owners, int ranks) {
  Load load;
  std::vector<std::int64_t> rank_costs(ranks);
  for (int stage = 0, begin = 0; stage < std::ssize(counts); begin += counts[stage++]) {
    const std::int64_t cost = prefix[begin + counts[stage]] - prefix[begin];
    rank_costs[owners[stage]] += cost;
    load.stage_cost = std::max(load.stage_cost, cost);
  }
  const auto costliest = std::ranges::max_element(rank_costs);
  load.rank_cost = *costliest;
  load.rank = static_cast<int>(costliest - rank_costs.begin());
  load.tied_ranks = static_cast<int>(std::ranges::count(rank_costs, *costliest));
  return load;
}

/// Gives a stage of the costliest rank one block less and another stage one more, while that helps.
Counts relieve_ranks(Counts counts, const Prefix& prefix, std::span<const int> owners, int ranks) {
  const int stages = static_cast<int>(counts.size());
  Load load = load_of(counts, prefix, owners, ranks), best_load = load;
  Counts best = counts;
  while (true) {
    Counts next;
    const int costliest = load.rank;
    for (int from = 0; from < stages; ++from) {
      const int least = from == 0 || from == stages - 1 ? 1 : 0;
      if (owners[from] != costliest || counts[from] == least) continue;
      --counts[from];
      for (int& count : counts) {
        ++count;
        const Load moved = load_of(counts, prefix, owners, ranks);
        if (moved.search_order() < load.search_order()) {
          next = counts;
          load = moved;
        }
        --count;
      }
      ++counts[from];
    }
    if (next.empty()) return best;
    counts = std::move(next);
    if (load.objective() < best_load.objective()) {
      best = counts;
      best_load = load;
    }
  }
}

}  // namespace

std::vector<int> balance_stages(std::span<const std::int64_t> block_costs,
                                std::span<const int> owners) {
  const int blocks = static_cast<int>(block_costs.size()), stages = static_cast<int>(owners.size());
  expect(blocks > 0 && stages > 0, "there are blocks and stages to balance");
  expect(std::ranges::min(block_costs) >= 0, "no block's cost is negative");
  if (stages == 1) return {blocks};
  if (blocks == 1) {
    refuse(
        "a model of one block cannot fill {} pipeline stages; split the model into blocks, or set "
        "parallel.pipeline and parallel.virtual_stages to 1 and parallel.schedule to 1f1b",
        stages);
  }

  Prefix prefix{0};
  for (const std::int64_t cost : block_costs) prefix.push_back(prefix.back() + cost);
  const Counts counts = blocks < stages ? sparse_split(blocks, stages) : even_split(prefix, stages);
  const int ranks = std::ranges::max(owners) + 1;
  return ranks == stages ? counts : relieve_ranks(counts, prefix, owners, ranks);
}

}  // namespace sennit

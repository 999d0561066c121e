#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sennit {

/// How many consecutive blocks each stage takes, so that the costliest rank, and then the costliest
/// stage, costs as little as it can. `owners` is each stage's rank. The first stage takes the first
/// block and the last stage the last; where blocks are few, stages between them are empty.
/// The result is exact for one stage a rank. With several it is a local search, which may also
/// empty a stage to relieve its rank.
std::vector<int> balance_stages(std::span<const std::int64_t> block_costs,
                                std::span<const int> owners);

}  // namespace sennit

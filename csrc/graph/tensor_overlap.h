#pragma once

#include <cstdint>

#include "graph/phases.h"
#include "graph/placement.h"

namespace sennit {

/// Cuts each tensor collective that no other compute hides, together with its matmul, into pieces
/// of rows. One whose pieces would have fewer than `least_rows` rows stays whole.
/// Returns whether any was cut.
bool overlap_tensor_collectives(Differentiated& block, Phases& phases, const AxisPlace& tensor,
                                std::int64_t least_rows);

}  // namespace sennit

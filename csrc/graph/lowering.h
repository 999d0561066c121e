#pragma once

#include <cstdint>

#include "graph/aliasing.h"
#include "graph/routine.h"

namespace sennit {

/// Lays each storage out in a slot. What outlives its routine goes to the `saved` slot of its first
/// and last phase, and the rest is packed into the routine's scratch slot.
Routines lower(const Aliased& block, std::int64_t row_padding);

}  // namespace sennit

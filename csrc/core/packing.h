#pragma once

#include <cstdint>
#include <span>

#include "core/box.h"

namespace sennit {

/// Every buffer starts on such a boundary, which is what the GPU libraries assume.
inline constexpr std::int64_t kAlignment = 256;

struct Allocation {
  Range lifetime;
  std::int64_t bytes = 0;
  std::int64_t offset = 0;
};

/// Gives each allocation an offset, apart from all that live at the same time as it.
/// Returns the bytes that hold them all.
std::int64_t pack(std::span<Allocation> allocations);

}  // namespace sennit

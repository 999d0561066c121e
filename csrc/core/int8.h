#pragma once

#include <cstdint>

#include "core/fp8.h"

// What `parallel.compress: int8` sends. A block is the codes of 128 neighbouring elements, and then
// their scale in fp32. Transfers take it as 33 words of int32.
namespace sennit {

struct Int8Block {
  static constexpr std::int64_t kElements = 128, kWords = kElements / 4 + 1;

  /// The scale for a largest magnitude, as `magnitude_bits` gives it. It is NaN if that is not
  /// finite, so that the step is skipped, as it would be without compression.
  SENNIT_PORTABLE static float scale_for(std::uint32_t largest) {
    if (largest >= 0x7f800000U) return float_of(0x7fc00000U);
    const float scale = float_of(largest) / 127;
    return scale >= 0x1p-126F ? scale : 1;
  }

  std::int8_t codes[kElements];
  float scale;
};

static_assert(sizeof(Int8Block) == 4 * Int8Block::kWords);

}  // namespace sennit

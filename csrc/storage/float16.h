#pragma once

#include <bit>
#include <cstdint>

namespace sennit {

/// IEEE 754's binary16. It is only ever a format of files.
struct Float16 {
  std::uint16_t bits;
};

inline float widen(Float16 x) {
  const std::uint32_t sign = (x.bits & 0x8000U) << 16, rest = x.bits & 0x7fffU;
  std::uint32_t bits = (rest << 13) + ((127U - 15U) << 23);
  if (rest >= 0x7c00U) bits |= 0x7f800000U;
  if (rest < 0x400U) bits = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

/// Rounds to nearest, ties to even. A NaN stays a NaN.
inline Float16 narrow_to_float16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t sign = bits >> 16 & 0x8000U, rest = bits & 0x7fffffffU;
  const auto magnitude = std::bit_cast<float>(rest);
  std::uint32_t narrow = 0;
  if (rest > 0x7f800000U) {
    narrow = 0x7e00U;
  } else if (magnitude >= 0x1p16F) {
    narrow = 0x7c00U;
  } else if (magnitude < 0x1p-14F) {
    // Floats just above one half are as far apart as the subnormals, so the addition rounds.
    narrow = std::bit_cast<std::uint32_t>(magnitude + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  } else {
    narrow = (rest - ((127U - 15U) << 23) + 0xfffU + (rest >> 13 & 1U)) >> 13;
  }
  return {static_cast<std::uint16_t>(sign | narrow)};
}

}  // namespace sennit

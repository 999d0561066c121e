#pragma once

#include <cstdint>

#include "core/error.h"

namespace sennit {

constexpr std::int64_t kKiB = 1024, kMiB = 1024 * kKiB, kGiB = 1024 * kMiB;

/// What direct I/O needs of addresses, offsets and lengths.
inline constexpr std::int64_t kDirectAlignment = 4096;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// For sizes that come from users' files and settings.
inline std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) refuse("the size {} x {} is beyond 2^63", a, b);
  return product;
}

inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) refuse("the size {} + {} is beyond 2^63", a, b);
  return sum;
}

}  // namespace sennit

#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "core/random.h"

namespace sennit {

/// The image of `index` under the permutation of [0, size) that `key` chooses. A resumed run relies
/// on meeting the same order, so this function cannot change.
constexpr std::int64_t shuffled(random::Key key, std::int64_t size, std::int64_t index) {
  constexpr std::uint64_t kRounds = 8;
  const auto last = static_cast<std::uint64_t>(size - 1);
  // A Feistel network on fewer than 8 bits mixes poorly.
  const auto half = (std::bit_width(last | 0xffU) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;

  // The network permutes a power of four. Following its cycle back into range keeps it a bijection.
  auto x = static_cast<std::uint64_t>(index);
  do {
    std::uint64_t left = x >> half, right = x & mask;
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      left ^= random::fold(random::fold(key, round), right) & mask;
      std::swap(left, right);
    }
    x = left << half | right;
  } while (x > last);
  return static_cast<std::int64_t>(x);
}

}  // namespace sennit

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>

#include "core/dtype.h"

namespace sennit {

/// The type in which values of `T` are summed.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return narrow(value);
  } else {
    return widen(value);
  }
}

/// A fixed length and a local total let the compiler vectorise though the operands may overlap.
template <int kLength, class First, class Term, class To>
void sum_tile(const First* first, std::span<const Term* const> terms, To* to, std::int64_t at) {
  using Total = Wide<Term>;
  std::array<Total, kLength> total;
  for (int i = 0; i < kLength; ++i) total[i] = convert<Total>(first[at + i]);
  for (const Term* term : terms) {
    for (int i = 0; i < kLength; ++i) total[i] += convert<Total>(term[at + i]);
  }
  for (int i = 0; i < kLength; ++i) to[at + i] = convert<To>(total[i]);
}

/// to = first + terms[0] + terms[1] + ..., in that order and in the wide type. `to` may be any
/// operand of its own type.
template <class Term, class First, class To>
void sum_arrays(const First* first, std::span<const Term* const> terms, To* to,
                std::int64_t count) {
  constexpr int kTile = 64;
  std::int64_t at = 0;
  for (; at + kTile <= count; at += kTile) sum_tile<kTile>(first, terms, to, at);
  for (; at < count; ++at) sum_tile<1>(first, terms, to, at);
}

}  // namespace sennit

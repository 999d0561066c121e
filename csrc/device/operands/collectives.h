#pragma once

#include "core/int8.h"
#include "device/call_reader.h"

// The kernels that do part of a collective's work.
namespace sennit::operands {

template <class T>
struct SumSegments {
  explicit SumSegments(CallReader& call)
      : first(call.input<T>("first")),
        others(call.input<T>("others", {kAny, first.cols})),
        sum(call.output<T>("sum", like(first))),
        segments(first.rows == 0 ? 0 : others.rows / first.rows) {
    call.require(others.rows == segments * first.rows, "whole segments");
  }

  Matrix<T> first, others, sum;
  std::int64_t segments;  ///< of `others`
};

/// The operands of `encode_int8` and of `decode_int8`, which sums the rows of its codes.
template <class T>
struct Int8Codes {
  static Int8Codes to_encode(CallReader& call) {
    const auto values = call.input<T>("x", {1, kAny});
    return {call, values, call.output<std::int32_t>("codes", {1, kAny})};
  }

  static Int8Codes to_decode(CallReader& call) {
    const auto words = call.input<std::int32_t>("codes");
    return {call, call.output<T>("y", {1, kAny}), words};
  }

  SENNIT_PORTABLE Int8Block& block(std::int64_t row, std::int64_t index) const {
    return reinterpret_cast<Int8Block*>(words[row])[index];
  }
  SENNIT_PORTABLE T* values_of(std::int64_t index) const {
    return values[0] + index * Int8Block::kElements;
  }

  Matrix<T> values;
  Matrix<std::int32_t> words;
  std::int64_t blocks;  ///< of a row

 private:
  Int8Codes(const CallReader& call, Matrix<T> values, Matrix<std::int32_t> words)
      : values(values), words(words), blocks(values.cols / Int8Block::kElements) {
    call.require(
        values.cols == blocks * Int8Block::kElements && words.cols == blocks * Int8Block::kWords,
        "whole blocks, and the codes of each");
  }
};

}  // namespace sennit::operands

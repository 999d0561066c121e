#pragma once

#include <cstdint>

#include "device/call_reader.h"

namespace sennit {

/// Takes each head of each row of a matrix as a row of its own. One head may be the whole row.
struct HeadRows {
  HeadRows(const CallReader& call, Extent matrix, std::int64_t head_size) {
    call.require(head_size > 0 && matrix.cols > 0 && matrix.cols % head_size == 0, "whole heads");
    in_row = matrix.cols / head_size;
    extent = {matrix.rows * in_row, head_size};
  }

  /// A matrix that is left out stays so.
  template <class T>
  SENNIT_PORTABLE Matrix<T> at(const Matrix<T>& matrix, std::int64_t head) const {
    if (!matrix) return matrix;
    return matrix.block(head / in_row, head % in_row * extent.cols, 1, extent.cols);
  }

  /// In a matrix that has two numbers for each head.
  SENNIT_PORTABLE float* pair_at(const Matrix<float>& pairs, std::int64_t head) const {
    return pairs[head / in_row] + head % in_row * 2;
  }

  std::int64_t in_row;
  Extent extent;
};

}  // namespace sennit

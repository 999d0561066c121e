#pragma once

#include <cstdint>

#include "device/call_reader.h"

namespace sennit::operands {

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

template <class T>
struct ColumnSum {
  explicit ColumnSum(CallReader& call)
      : x(call.input<T>("x")), y(call.output<float>("y", {1, x.cols})) {}

  Matrix<T> x;
  Matrix<float> y;
};

template <class T>
struct Norm {
  explicit Norm(CallReader& call)
      : x(call.input<T>("x")),
        gain(call.input<T>("gain", {1, kAny})),
        bias(call.optional_input<T>("bias", like(gain))),
        residual(call.optional_input<T>("residual", like(x))),
        y(call.output<T>("y", like(x))),
        heads(call, like(x), gain.cols),
        statistics(call.output<float>("statistics", {x.rows, 2 * heads.in_row})),
        sum(call.optional_output<T>("sum", like(x))),
        eps(call.attribute<float>("eps")),
        centered(call.attribute<bool>("centered")) {
    call.require(residual || !sum, "a 'residual' to give a 'sum'");
    if (!sum) sum = y;
  }

  Matrix<T> x, gain, bias, residual, y;
  HeadRows heads;
  Matrix<float> statistics;
  Matrix<T> sum;  ///< where it is not wanted, `y` holds it for the moment
  float eps;
  bool centered;
};

template <class T>
struct NormBackward {
  explicit NormBackward(CallReader& call)
      : dy(call.input<T>("dy")),
        x(call.input<T>("x", like(dy))),
        gain(call.input<T>("gain", {1, kAny})),
        heads(call, like(x), gain.cols),
        statistics(call.input<float>("statistics", {x.rows, 2 * heads.in_row})),
        addend(call.optional_input<T>("addend", like(x))),
        dx(call.output<T>("dx", like(x))),
        dgain(call.optional_output<float>("dgain", like(gain))),
        dbias(call.optional_output<float>("dbias", like(gain))),
        centered(call.attribute<bool>("centered")) {}

  Matrix<T> dy, x, gain;
  HeadRows heads;
  Matrix<float> statistics;
  Matrix<T> addend, dx;
  Matrix<float> dgain, dbias;
  bool centered;
};

}  // namespace sennit::operands

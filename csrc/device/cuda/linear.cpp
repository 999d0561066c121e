// A linear layer's three products.
#include "device/cuda/blas.h"

namespace sennit::cuda {
namespace {

template <class T>
Tensor untyped(const Matrix<T>& matrix) {
  return {{kTypeOf<T>, matrix.rows, matrix.cols}, matrix.stride, matrix.data};
}

template <class T>
Factor plain(const Matrix<T>& matrix) {
  return {untyped(matrix), false};
}

template <class T>
Factor transposed(const Matrix<T>& matrix) {
  return {untyped(matrix), true};
}

template <class T>
Work bind_product(Binding& call, const Factor& left, const Factor& right, const Matrix<T>& result,
                  const Matrix<T>& bias, bool accumulate) {
  const bool empty = left.matrix.size() == 0 || right.matrix.size() == 0;
  if (!empty) {
    Work work = call.blas.bind(call, {left, right, untyped(result), bias.data, accumulate});
    if (work) return work;
  }
  if (bias) {
    // Not every alignment has a fused bias. Adding to copies of it also rounds only once.
    return [start = convert(Matrix<T>{bias.data, result.rows, result.cols, 0}, result),
            add = bind_product(call, left, right, result, {}, true)](const Queue& queue) {
      start(queue);
      add(queue);
    };
  }
  if (!empty) {
    fail("cuBLASLt has no algorithm for a {} product of [{}, {}] and [{}, {}]",
         name_of(left.matrix.dtype), left.matrix.rows, left.matrix.cols, right.matrix.rows,
         right.matrix.cols);
  }
  return accumulate ? [](const Queue&) {} : fill(result, 0);
}

template <class T>
Work linear(Binding& call) {
  const auto x = call.input<T>("x");
  const auto w = call.input<T>("w", {kAny, x.cols});
  const auto bias = call.optional_input<T>("bias", {1, w.rows});
  const auto y = call.output<T>("y", {x.rows, w.rows});
  return bind_product(call, plain(x), transposed(w), y, bias, false);
}

template <class T>
Work linear_input_gradient(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto w = call.input<T>("w", {dy.cols, kAny});
  const auto dx = call.output<T>("dx", {dy.rows, w.cols});
  return bind_product(call, plain(dy), plain(w), dx, {}, false);
}

template <class T>
Work linear_weight_gradient(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto x = call.input<T>("x", {dy.rows, kAny});
  const auto dw = call.output<float>("dw", {dy.cols, x.cols});
  return bind_product(call, transposed(dy), plain(x), dw, {}, true);
}

constexpr Kernel kKernels[] = {
    {"linear", linear<float>, linear<BFloat16>},
    {"linear_input_gradient", linear_input_gradient<float>, linear_input_gradient<BFloat16>},
    {"linear_weight_gradient", linear_weight_gradient<float>, linear_weight_gradient<BFloat16>},
};

}  // namespace

std::span<const Kernel> linear_kernels() { return kKernels; }

}  // namespace sennit::cuda

// A linear layer's three products.
#include "device/operands/linear.h"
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
  const operands::Linear<T> op(call);
  return bind_product(call, plain(op.x), transposed(op.w), op.y, op.bias, false);
}

template <class T>
Work linear_input_gradient(Binding& call) {
  const operands::LinearInputGradient<T> op(call);
  return bind_product(call, plain(op.dy), plain(op.w), op.dx, {}, false);
}

template <class T>
Work linear_weight_gradient(Binding& call) {
  const operands::LinearWeightGradient<T> op(call);
  return bind_product(call, transposed(op.dy), plain(op.x), op.dw, {}, true);
}

constexpr Kernel kKernels[] = {
    {"linear", linear<float>, linear<BFloat16>},
    {"linear_input_gradient", linear_input_gradient<float>, linear_input_gradient<BFloat16>},
    {"linear_weight_gradient", linear_weight_gradient<float>, linear_weight_gradient<BFloat16>},
};

}  // namespace

std::span<const Kernel> linear_kernels() { return kKernels; }

}  // namespace sennit::cuda

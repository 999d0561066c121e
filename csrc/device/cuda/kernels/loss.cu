// Cross-entropy over one slice of the vocabulary.
#include "device/cuda/kernels/common.cuh"
#include "device/operands/loss.h"

namespace sennit::cuda {
namespace {

/// A block reads its row once: each thread rescales its sum as its maximum rises.
template <class T>
__global__ void __launch_bounds__(kThreads) logsumexp_rows(Matrix<T> logits, Matrix<float> y) {
  constexpr int N = kPack<T>;
  float peak = kLowest, sum = 0;
  for (int64_t col = threadIdx.x * N; col < logits.cols; col += kThreads * N) {
    const Pack<N> at = pack_at<N>(blockIdx.x, col, logits.cols);
    const Floats<N> xs = at.get(logits);
    const float before = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = i < at.count ? fmaxf(peak, xs[i]) : peak;
    sum = sum * expf(before - peak) + at.sum([&](int i) { return expf(xs[i] - peak); });
  }
  const float highest = join_block(peak, Larger{});
  sum = join_block(sum * expf(peak - highest), Plus{});
  if (threadIdx.x == 0) *y[blockIdx.x] = highest + logf(sum);
}

template <class T>
Work logsumexp(Binding& call) {
  const operands::Logsumexp<T> op(call);
  return [=](const Queue& queue) {
    launch(queue, op.logits.rows, logsumexp_rows<T>, op.logits, op.y);
  };
}

template <class T>
Work cross_entropy(Binding& call) {
  const operands::CrossEntropy<T> op(call);
  const int64_t rows = op.logits.rows;
  return for_packs(Packs<1>(op.loss), [=] __device__(Pack<1> at) {
    float peak = kLowest, sum = 0;
    for (int64_t i = at.row; i < op.parts.rows; i += rows) peak = fmaxf(peak, *op.parts[i]);
    for (int64_t i = at.row; i < op.parts.rows; i += rows) sum += expf(*op.parts[i] - peak);
    const float joined = peak + logf(sum);
    const int64_t column = *op.targets[at.row] - op.first_id;
    const bool held = column >= 0 && column < op.logits.cols;
    *op.loss[at.row] = held ? joined - to_float(op.logits[at.row][column]) : 0;
    *op.lse[at.row] = joined;
  });
}

template <class T>
Work cross_entropy_backward(Binding& call) {
  const operands::CrossEntropyBackward<T> op(call);
  return for_packs(Packs<kPack<T>>(op.logits), [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(op.logits);
    const float weight = *op.dloss[at.row], offset = *op.lse[at.row];
    const int64_t hot = op.hot_column(at.row) - at.col;
    at.set(op.dlogits,
           at.map([&](int i) { return weight * (expf(xs[i] - offset) - (i == hot ? 1 : 0)); }));
  });
}

constexpr Kernel kKernels[] = {
    {"logsumexp", logsumexp<float>, logsumexp<BFloat16>},
    {"cross_entropy", cross_entropy<float>, cross_entropy<BFloat16>},
    {"cross_entropy_backward", cross_entropy_backward<float>, cross_entropy_backward<BFloat16>},
};

}  // namespace

std::span<const Kernel> loss_kernels() { return kKernels; }

}  // namespace sennit::cuda

// Cross-entropy over one slice of the vocabulary.
#include "device/cuda/kernels/common.cuh"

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
  const auto logits = call.input<T>("logits");
  const auto y = call.output<float>("y", {logits.rows, 1});
  return [=](const Queue& queue) { launch(queue, logits.rows, logsumexp_rows<T>, logits, y); };
}

template <class T>
Work cross_entropy(Binding& call) {
  const auto logits = call.input<T>("logits");
  const int64_t rows = logits.rows;
  const auto targets = call.input<std::int32_t>("targets", {rows, 1});
  const auto parts = call.input<float>("parts", {kAny, 1});
  const auto loss = call.output<float>("loss", {rows, 1});
  const auto lse = call.output<float>("lse", {rows, 1});
  call.require(rows == 0 || (parts.rows >= rows && parts.rows % rows == 0),
               "'parts' to stack whole slices");
  const int64_t first_id = call.attribute("first_id");
  return for_packs(Packs<1>(loss), [=] __device__(Pack<1> at) {
    float peak = kLowest, sum = 0;
    for (int64_t i = at.row; i < parts.rows; i += rows) peak = fmaxf(peak, *parts[i]);
    for (int64_t i = at.row; i < parts.rows; i += rows) sum += expf(*parts[i] - peak);
    const float joined = peak + logf(sum);
    const int64_t column = *targets[at.row] - first_id;
    const bool held = column >= 0 && column < logits.cols;
    *loss[at.row] = held ? joined - to_float(logits[at.row][column]) : 0;
    *lse[at.row] = joined;
  });
}

template <class T>
Work cross_entropy_backward(Binding& call) {
  const auto dloss = call.input<float>("dloss", {kAny, 1});
  const auto logits = call.input<T>("logits", {dloss.rows, kAny});
  const auto targets = call.optional_input<std::int32_t>("targets", like(dloss));
  const auto lse = call.input<float>("lse", like(dloss));
  const auto dlogits = call.output<T>("dlogits", like(logits));
  const int64_t first_id = call.attribute("first_id");
  return for_packs(Packs<kPack<T>>(logits), [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(logits);
    const float weight = *dloss[at.row], offset = *lse[at.row];
    const int64_t hot = targets ? *targets[at.row] - first_id - at.col : -1;
    at.set(dlogits,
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

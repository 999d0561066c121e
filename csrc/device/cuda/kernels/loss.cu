// Cross-entropy over one slice of the vocabulary, and its sum over each document.
#include "device/cuda/kernels/common.cuh"
#include "device/operands/loss.h"

namespace sennit::cuda {
namespace {

constexpr int kMostRowThreads = kWarp * kWarp;
constexpr float kLog2E = 1.44269504F;

/// A block takes a row. A long row gets a large block, so that few rows are under way at once, and
/// much of each is still in L2 when it is read again.
template <class T>
Grid grid_for(const Matrix<T>& logits) {
  constexpr int64_t kPacksEach = 8;
  const int64_t warps = ceil_div(logits.cols, kWarp * kPacksEach * kPack<T>);
  return {logits.rows,
          static_cast<int>(std::clamp<int64_t>(warps * kWarp, kWarp, kMostRowThreads))};
}

/// Takes fewer instructions than `expf`, which would hold these kernels below the memory's rate.
__device__ float quick_exp(float x) { return exp2f(x * kLog2E); }

/// A sum of exponentials, as `exp(peak) * sum`.
struct Exponentials {
  __device__ Exponentials of_warp() const {
    const float highest = join_lanes(peak, Larger{});
    return {highest, join_lanes(sum * quick_exp(peak - highest), Plus{})};
  }

  float peak, sum;
};

/// Of the block's row, for all its threads. It reads the row once: each thread rescales its sum as
/// its maximum rises.
template <class T>
__device__ float row_logsumexp(const Matrix<T>& logits) {
  constexpr int N = kPack<T>;
  __shared__ Exponentials of_warp[kWarp];
  Exponentials own{kLowest, 0};
  for (int64_t col = threadIdx.x * N; col < logits.cols; col += blockDim.x * N) {
    const Pack<N> at = pack_at<N>(blockIdx.x, col, logits.cols);
    const Floats<N> xs = at.get(logits);
    float peak = own.peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = i < at.count ? fmaxf(peak, xs[i]) : peak;
    own = {peak, own.sum * quick_exp(own.peak - peak) +
                     at.sum([&](int i) { return quick_exp(xs[i] - peak); })};
  }
  own = own.of_warp();
  if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  own = lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : Exponentials{kLowest, 0};
  own = own.of_warp();
  return own.peak + logf(own.sum);
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    logsumexp_rows(Matrix<T> logits, Matrix<float> y) {
  const float lse = row_logsumexp(logits);
  if (threadIdx.x == 0) *y[blockIdx.x] = lse;
}

template <class T>
Work logsumexp(Binding& call) {
  const operands::Logsumexp<T> op(call);
  return [=](const Queue& queue) {
    launch(queue, grid_for(op.logits), logsumexp_rows<T>, op.logits, op.y);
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
__device__ void set_gradients(const operands::CrossEntropyBackward<T>& op, Pack<kPack<T>> at,
                              float weight, float lse, int64_t target) {
  const auto xs = at.get(op.logits);
  const int hot =
      target >= at.col && target < at.col + at.count ? static_cast<int>(target - at.col) : -1;
  at.set(op.dlogits,
         at.map([&](int i) { return weight * (quick_exp(xs[i] - lse) - (i == hot ? 1 : 0)); }));
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    loss_and_gradients(operands::CrossEntropyBackward<T> op) {
  constexpr int N = kPack<T>;
  const int64_t row = blockIdx.x, target = op.hot_column(row);
  const bool held = target >= 0 && target < op.logits.cols;
  // Read ahead of the barrier, after which its gradient may take its place.
  const float logit = held ? to_float(op.logits[row][target]) : 0;
  const float weight = op.weight(row), lse = row_logsumexp(op.logits);
  if (threadIdx.x == 0) *op.loss[row] = held ? lse - logit : 0;
  // From the row's end, which was read last, and so is the most likely to be in the cache.
  for (int64_t pack = (op.logits.cols + N - 1) / N - 1 - threadIdx.x; pack >= 0;
       pack -= blockDim.x) {
    set_gradients(op, pack_at<N>(row, pack * N, op.logits.cols), weight, lse, target);
  }
}

template <class T>
Work cross_entropy_backward(Binding& call) {
  const operands::CrossEntropyBackward<T> op(call);
  if (!op.lse) {
    return
        [=](const Queue& queue) { launch(queue, grid_for(op.logits), loss_and_gradients<T>, op); };
  }
  return for_packs(Packs<kPack<T>>(op.logits), [=] __device__(Pack<kPack<T>> at) {
    set_gradients(op, at, op.weight(at.row), *op.lse[at.row], op.hot_column(at.row));
  });
}

Work document_sum(Binding& call) {
  const operands::DocumentSum op(call);
  return for_packs(Packs<1>(op.y), [=] __device__(Pack<1> at) { op.sum_from(at.row); });
}

constexpr Kernel kKernels[] = {
    {"document_sum", document_sum, document_sum},
    {"logsumexp", logsumexp<float>, logsumexp<BFloat16>},
    {"cross_entropy", cross_entropy<float>, cross_entropy<BFloat16>},
    {"cross_entropy_backward", cross_entropy_backward<float>, cross_entropy_backward<BFloat16>},
};

}  // namespace

std::span<const Kernel> loss_kernels() { return kKernels; }

}  // namespace sennit::cuda

// Layer and RMS norm, and the sums over rows that give the gradients of gains and biases.
#include "device/cuda/kernels/common.cuh"
#include "device/operands/norm.h"

namespace sennit::cuda {
namespace {

/// A block sums `term` over a share of the rows, for one pack in each lane.
template <int N, class Term>
__global__ void __launch_bounds__(kThreads) sum_rows(int64_t rows, Term term, Matrix<float> parts) {
  __shared__ Floats<N> of_warp[kWarps][kWarp];
  const int64_t part = blockIdx.x % parts.rows;
  const int64_t col = (blockIdx.x / parts.rows * kWarp + lane_index()) * N;
  const int warp = threadIdx.x / kWarp;
  Pack<N> at = pack_at<N>(0, col, parts.cols);
  Floats<N> sums{};
  for (at.row = part * kWarps + warp; at.row < rows && at.count > 0;
       at.row += parts.rows * kWarps) {
    const Floats<N> terms = term(at);
    sums = at.map([&](int i) { return sums[i] + terms[i]; });
  }
  of_warp[warp][lane_index()] = sums;
  __syncthreads();
  if (warp > 0 || at.count <= 0) return;
  for (int other = 1; other < kWarps; ++other) {
    sums = at.map([&](int i) { return sums[i] + of_warp[other][lane_index()][i]; });
  }
  at.set(parts[part], sums);
}

__global__ void __launch_bounds__(kThreads) add_parts(Matrix<float> parts, float* total) {
  const int64_t col = thread_index();
  if (col >= parts.cols) return;
  float sum = 0;
#pragma unroll 8
  for (int64_t part = 0; part < parts.rows; ++part) sum += parts[part][col];
  total[col] += sum;
}

/// Adds each column's sum of `term(pack)` to `total`, unless that is left out.
template <int N, class Term>
Work add_column_sums(Binding& call, int64_t rows, Matrix<float> total, Term term) {
  const int64_t count = std::clamp<int64_t>(rows / (4 * kWarps), 1, 64);
  const int64_t stride = round_up(total.cols, N);
  call.reserve(count * stride * sizeof(float));
  return [=](const Queue& queue) {
    const Matrix<float> parts{reinterpret_cast<float*>(queue.workspace), count, total.cols, stride};
    launch(queue, ceil_div(total.cols, kWarp * N) * count, sum_rows<N, Term>, rows, term, parts);
    launch(queue, ceil_div(total.cols, kThreads), add_parts, parts, total.data);
  };
}

template <class T>
Work add_heads(Binding& call, operands::HeadRows heads, Matrix<T> x, Matrix<float> total) {
  return add_column_sums<kPack<T>>(
      call, heads.extent.rows, total,
      [=] __device__(Pack<kPack<T>> at) { return at.get(heads.at(x, at.row).data); });
}

template <class T>
Work column_sum(Binding& call) {
  const operands::ColumnSum<T> op(call);
  return add_column_sums<kPack<T>>(call, op.x.rows, op.y,
                                   [=] __device__(Pack<kPack<T>> at) { return at.get(op.x); });
}

/// A norm gives each head to a warp, as the one row of `x`, and its lanes take the same packs in
/// every pass. Passes after the first find the row in the cache.
template <class T, class Body>
__device__ void for_own_packs(const Matrix<T>& x, Body body) {
  for (int64_t col = lane_index() * kPack<T>; col < x.cols; col += kWarp * kPack<T>) {
    body(pack_at<kPack<T>>(0, col, x.cols));
  }
}

/// The mean over the warp's row, of which `term(pack)` gives one pack's sum.
template <class T, class Term>
__device__ float row_mean(const Matrix<T>& x, Term term) {
  float sum = 0;
  for_own_packs(x, [&](Pack<kPack<T>> at) { sum += term(at); });
  return join_lanes(sum, Plus{}) / static_cast<float>(x.cols);
}

template <class T>
__global__ void __launch_bounds__(kThreads) normalize(operands::Norm<T> op) {
  using At = Pack<kPack<T>>;
  const int64_t head = warp_index();
  if (head >= op.heads.extent.rows) return;
  Matrix<T> x = op.heads.at(op.x, head);
  const Matrix<T> y = op.heads.at(op.y, head);
  if (op.residual) {
    const Matrix<T> residual = op.heads.at(op.residual, head), sum = op.heads.at(op.sum, head);
    for_own_packs(x, [&](At at) {
      const auto xs = at.get(x), residuals = at.get(residual);
      at.set(sum, at.map([&](int i) { return xs[i] + residuals[i]; }));
    });
    x = sum;
  }
  const float mean = !op.centered ? 0 : row_mean(x, [&](At at) {
    const auto xs = at.get(x);
    return at.sum([&](int i) { return xs[i]; });
  });
  const float variance = row_mean(x, [&](At at) {
    const auto xs = at.get(x);
    return at.sum([&](int i) { return (xs[i] - mean) * (xs[i] - mean); });
  });
  const float scale = 1 / sqrtf(variance + op.eps);
  for_own_packs(x, [&](At at) {
    const auto xs = at.get(x), gains = at.get(op.gain), biases = at.get_or(op.bias, 0);
    at.set(y, at.map([&](int i) { return fmaf((xs[i] - mean) * scale, gains[i], biases[i]); }));
  });
  float* kept = op.heads.pair_at(op.statistics, head);
  if (lane_index() < 2) kept[lane_index()] = lane_index() == 0 ? mean : scale;
}

template <class T>
Work norm(Binding& call) {
  const operands::Norm<T> op(call);
  return [=](const Queue& queue) {
    launch(queue, ceil_div(op.heads.extent.rows, kWarps), normalize<T>, op);
  };
}

template <class T>
__global__ void __launch_bounds__(kThreads) normalize_backward(operands::NormBackward<T> op) {
  using At = Pack<kPack<T>>;
  const int64_t head = warp_index();
  if (head >= op.heads.extent.rows) return;
  const Matrix<T> dy = op.heads.at(op.dy, head), x = op.heads.at(op.x, head), gain = op.gain;
  const Matrix<T> addend = op.heads.at(op.addend, head), dx = op.heads.at(op.dx, head);
  const float* pair = op.heads.pair_at(op.statistics, head);
  const float mean = pair[0], scale = pair[1];
  // The gradient loses its components along the directions that the norm removes.
  const float along_ones = !op.centered ? 0 : row_mean(x, [&](At at) {
    const auto dys = at.get(dy), gains = at.get(gain);
    return at.sum([&](int i) { return dys[i] * gains[i]; });
  });
  const float along_unit = row_mean(x, [&](At at) {
    const auto dys = at.get(dy), xs = at.get(x), gains = at.get(gain);
    return at.sum([&](int i) { return dys[i] * gains[i] * ((xs[i] - mean) * scale); });
  });
  for_own_packs(x, [&](At at) {
    const auto dys = at.get(dy), xs = at.get(x), gains = at.get(gain), more = at.get_or(addend, 0);
    at.set(dx, at.map([&](int i) {
      const float unit = (xs[i] - mean) * scale;
      return (dys[i] * gains[i] - along_ones - unit * along_unit) * scale + more[i];
    }));
  });
}

template <class T>
Work norm_backward(Binding& call) {
  const operands::NormBackward<T> op(call);
  const Work add_dbias = add_heads(call, op.heads, op.dy, op.dbias);
  const Work add_dgain = add_column_sums<kPack<T>>(
      call, op.heads.extent.rows, op.dgain, [=] __device__(Pack<kPack<T>> at) {
        const float* pair = op.heads.pair_at(op.statistics, at.row);
        const float mean = pair[0], scale = pair[1];
        const auto dys = at.get(op.heads.at(op.dy, at.row).data);
        const auto xs = at.get(op.heads.at(op.x, at.row).data);
        return at.map([&](int i) { return dys[i] * ((xs[i] - mean) * scale); });
      });
  return [=](const Queue& queue) {
    add_dgain(queue);  // first, since `dx` may overwrite `dy`
    add_dbias(queue);
    launch(queue, ceil_div(op.heads.extent.rows, kWarps), normalize_backward<T>, op);
  };
}

constexpr Kernel kKernels[] = {
    {"column_sum", column_sum<float>, column_sum<BFloat16>},
    {"norm", norm<float>, norm<BFloat16>},
    {"norm_backward", norm_backward<float>, norm_backward<BFloat16>},
};

}  // namespace

std::span<const Kernel> norm_kernels() { return kKernels; }

}  // namespace sennit::cuda

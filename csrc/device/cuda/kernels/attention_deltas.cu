// The deltas that attention's backward passes start from, and the sinks' gradient, which is a
// weighted sum of them.
#include "device/cuda/kernels/attention.cuh"

namespace sennit::cuda {
namespace {

/// The lanes that share a head. Together they read a line of the cache at a time.
constexpr int kLanes = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    find_deltas(Matrix<T> dout, Matrix<T> o, Matrix<float> deltas) {
  const int64_t index = thread_index() / kLanes, row = index / deltas.cols;
  const int head = index % deltas.cols, lane = threadIdx.x % kLanes;
  const int width = static_cast<int>(o.cols) / static_cast<int>(deltas.cols);
  const int end = row < o.rows ? (head + 1) * width : 0;
  float sum = 0;
  for (int col = head * width + lane * kPack<T>; col < end; col += kLanes * kPack<T>) {
    const auto pack = pack_at<kPack<T>>(row, col, end);
    const auto values = pack.get(o), gradients = pack.get(dout);
    sum += pack.sum([&](int i) { return values[i] * gradients[i]; });
  }
  sum = join_lanes<kLanes>(sum, Plus{});
  if (lane == 0 && row < o.rows) deltas[row][head] = sum;
}

/// A block for each head. A sink is a score without a value, so its ds is p (0 - delta).
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_sink_gradients(operands::AttentionSinkGradient<T> op, Matrix<float> deltas) {
  const int head = blockIdx.x;
  const float sink = to_float(op.sinks[0][head]);
  float sum = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < deltas.rows; row += kThreads) {
    sum += expf(sink - op.statistics[row][head]) * deltas[row][head];
  }
  sum = join_block(sum, Plus{});
  if (threadIdx.x == 0) op.dsinks[0][head] -= sum;
}

}  // namespace

template <class T>
Matrix<float> Deltas<T>::find(const Queue& queue) const {
  const Matrix<float> deltas{reinterpret_cast<float*>(queue.workspace), o_.rows, heads_, heads_};
  launch(queue, ceil_div(deltas.size() * kLanes, kThreads), find_deltas<T>, dout_, o_, deltas);
  return deltas;
}

template <class T>
Work attention_sink_gradient(Binding& call) {
  const operands::AttentionSinkGradient<T> op(call);
  const Deltas<T> deltas(call, op.dout, op.o, op.sinks.cols);
  return [=](const Queue& queue) {
    launch(queue, op.sinks.cols, sum_sink_gradients<T>, op, deltas.find(queue));
  };
}

template class Deltas<float>;
template class Deltas<BFloat16>;
template Work attention_sink_gradient<float>(Binding&);
template Work attention_sink_gradient<BFloat16>(Binding&);

}  // namespace sennit::cuda

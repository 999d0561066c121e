// The forward pass of the gated delta rule. delta_rule.cuh has the scheme.
#include "device/cuda/kernels/delta_rule.cuh"

namespace sennit::cuda {
namespace {

/// Finds T by forward substitution, in fp32. A thread takes a column, and a row of T replaces that
/// row of L.
template <class T>
__global__ void __launch_bounds__(kMmaThreads, 1) invert_chunks(operands::DeltaRule<T> op) {
  auto& shared = shared_memory<ScoreMemory<T>>();
  const DeltaChunk at = op.chunk(blockIdx.x / op.heads, blockIdx.x % op.heads);
  shared.read_gates(op, at);
  Square lower = shared.dots(op.keys_in(op.k, at), op.keys_in(op.k, at));
  each_of(lower, [&](float& x, int, int row, int col) {
    x = col < row ? x * shared.beta[row] * shared.between(row, col) : 0;
  });
  SquareFactor<float>& matrix = shared.between;
  matrix.set(lower);

  const int col = threadIdx.x;
  const Matrix<T> inverse = op.inverse_in(op.inverses, at);
#pragma unroll 1
  for (int row = 0; row < at.rows; ++row) {
    float element = row == col ? 1 : 0;
    for (int i = col; i < row; ++i) element -= matrix(row, i) * matrix(i, col);
    __syncthreads();  // all have read this row of L
    if (col >= kChunk) continue;
    matrix.values[row][col] = element;
    assign(inverse[row][col], element);
  }
}

/// Finds each chunk's S and U.
template <class T>
__global__ void __launch_bounds__(kMmaThreads, 1) walk_forward(operands::DeltaRule<T> op) {
  auto& shared = shared_memory<StateMemory<T>>();
  const StateColumns own(op);
#pragma unroll 1
  for (int row = 0; row < op.dim; row += kChunk) {
    Square first{};
    if (op.first_state) {
      shared.right.load(corner(op.head_in(op.first_state, own.head), row, own.col));
      each_of(first, [&](float& x, int, int i, int j) { x = shared.right(i, j); });
    }
    shared.set_state(row, first);
  }
#pragma unroll 1
  for (int64_t i = 0; i < op.chunks; ++i) {
    const DeltaChunk at = op.chunk(own.first_chunk + i, own.head);
    const Matrix<T> keys = op.keys_in(op.k, at);
    shared.read_gates(op, at);
    Square errors = shared.recall(keys, corner(op.state_in(op.states, at), 0, own.col));
    shared.right.load(corner(op.values_in(op.v, at), 0, own.col));
    each_of(errors, [&](float& x, int, int row, int col) {
      x = shared.beta[row] * (shared.right(row, col) - shared.up_to[row] * x);
    });
    shared.right.set(errors);
    shared.left.load(op.inverse_in(op.inverses, at));
    Square deltas{};
    add_matmul<Transposed::neither>(deltas, shared.left, shared.right);
    shared.right.set(deltas);
    shared.right.store(corner(op.values_in(op.deltas, at), 0, own.col));
    each_of(deltas, [&](float& x, int, int row, int) { x *= shared.after[row]; });
    shared.right.set(deltas);
    shared.write(shared.up_to[kChunk - 1], keys);
  }
#pragma unroll 1
  for (int row = 0; op.last_state && row < op.dim; row += kChunk) {
    Square last = shared.state(row);
    shared.right.set(last);
    shared.right.store(corner(op.head_in(op.last_state, own.head), row, own.col));
  }
}

template <class T>
struct OutputMemory : ScoreMemory<T> {
  SquareFactor<T> weighed;
};

template <class T>
__global__ void __launch_bounds__(kMmaThreads, 1) read_chunks(operands::DeltaRule<T> op) {
  auto& shared = shared_memory<OutputMemory<T>>();
  const DeltaChunk at = op.chunk(blockIdx.x / op.heads, blockIdx.x % op.heads);
  shared.read_gates(op, at);
  Square weights = shared.weights(op, at);
  shared.weighed.set(weights);
#pragma unroll 1
  for (int col = 0; col < op.value_dim; col += kChunk) {
    Square o{};
#pragma unroll 1
    for (int row = 0; row < op.dim; row += kChunk) {
      shared.left.load(corner(op.keys_in(op.q, at), 0, row));
      shared.right.load(corner(op.state_in(op.states, at), row, col));
      add_matmul<Transposed::neither>(o, shared.left, shared.right);
    }
    each_of(o, [&](float& x, int, int row, int) { x *= shared.up_to[row]; });
    shared.right.load(corner(op.values_in(op.deltas, at), 0, col));
    add_matmul<Transposed::neither>(o, shared.weighed, shared.right);
    each_of(o, [&](float& x, int, int, int) { x *= op.scale; });
    shared.right.set(o);
    shared.right.store(corner(op.values_in(op.o, at), 0, col));
  }
}

template <class T>
Work forward_pass(Binding& call) {
  const operands::DeltaRule<T> op(call);
  const int64_t chunks = op.sequences * op.chunks * op.heads;
  return in_turn({chunk_launcher<ScoreMemory<T>>(invert_chunks<T>, op, chunks),
                  chunk_launcher<StateMemory<T>>(walk_forward<T>, op, StateColumns::count(op),
                                                 StateMemory<T>::bytes_for(op.dim)),
                  chunk_launcher<OutputMemory<T>>(read_chunks<T>, op, chunks)});
}

constexpr Kernel kKernels[] = {{"delta_rule", forward_pass<float>, forward_pass<BFloat16>}};

}  // namespace

std::span<const Kernel> delta_rule_kernels() { return kKernels; }

}  // namespace sennit::cuda

#pragma once

#include "device/cuda/attention_kernels.h"
#include "device/cuda/kernels/common.cuh"

// What all of our attention kernels share.
namespace sennit::cuda {

/// One head of one sequence, from a position on. Among keys, `head` counts the KV heads.
struct BlockPlace {
  int sequence, head, first;
};

/// An operand, as sequences of heads. Its sizes have 32 bits, which makes addresses cheap to find.
template <class T>
class Heads {
 public:
  Heads(const Matrix<T>& all, int length, int width)
      : data_(all.data), stride_(static_cast<int>(all.stride)), length_(length), width_(width) {
    expect(all.rows < 1 << 30 && all.stride < 1 << 24,
           "attention has fewer than 2^30 rows, which are under 2^24 elements apart");
    const auto start = reinterpret_cast<std::uintptr_t>(all.data) / sizeof(T);
    has_whole_packs_ = (start | stride_ | width) % kPack<T> == 0;
  }

  /// The rows from `place` to the end of its sequence.
  __device__ Slice<T> operator[](BlockPlace place) const {
    const int row = place.sequence * length_ + place.first;
    T* start = data_ + int64_t{row} * stride_ + place.head * width_;
    return {{start, length_ - place.first, width_, stride_}, has_whole_packs_};
  }

 private:
  T* data_;
  int stride_, length_, width_;
  bool has_whole_packs_;
};

/// What a kernel gets of either pass.
template <class T>
struct PassOperands {
  template <class Operands>
  explicit PassOperands(const Operands& op)
      : settings(op.settings),
        q(op.q, settings.length, settings.dim),
        k(op.k, settings.key_length, settings.dim),
        v(op.v, settings.key_length, settings.value_dim),
        statistics(op.statistics, settings.length, 1) {}

  operands::AttentionSettings settings;
  Heads<T> q, k, v;
  Heads<float> statistics;
};

template <class T>
struct ForwardOperands : PassOperands<T> {
  explicit ForwardOperands(const operands::Attention<T>& op)
      : PassOperands<T>(op), o(op.o, op.settings.length, op.settings.value_dim), sinks_(op.sinks) {}

  /// A sink is a score that has no value, so having none is having one of -infinity.
  __device__ float sink(int head) const { return sinks_ ? to_float(sinks_[0][head]) : -INFINITY; }

  Heads<T> o;

 private:
  Matrix<T> sinks_;
};

template <class T>
struct BackwardOperands : PassOperands<T> {
  BackwardOperands(const operands::AttentionBackward<T>& op, const Matrix<float>& all_deltas)
      : PassOperands<T>(op),
        dout(op.dout, op.settings.length, op.settings.value_dim),
        dq(op.dq, op.settings.length, op.settings.dim),
        dk(op.dk, op.settings.key_length, op.settings.dim),
        dv(op.dv, op.settings.key_length, op.settings.value_dim),
        deltas(all_deltas, op.settings.length, 1) {}

  Heads<T> dout, dq, dk, dv;
  Heads<float> deltas;
};

/// The positions from `first` to `last`, which are none if `last` is the smaller.
struct Positions {
  __device__ bool has(int position) const { return first <= position && position <= last; }

  int first, last;
};

/// The keys that a query sees. Neither bound falls as the query rises, even past the sequence's
/// end, where it sees none.
__device__ inline Positions keys_seen_by(const operands::AttentionSettings& settings, int sequence,
                                         int query) {
  const int last = settings.mask.last_key(query);
  return {query < settings.length ? settings.mask.first_key(sequence, query) : last + 1, last};
}

/// The queries that see a key. Neither bound falls as the key rises.
__device__ inline Positions queries_seeing(const operands::AttentionSettings& settings,
                                           int sequence, int key) {
  int last = -1, beyond = settings.length;
  while (beyond - last > 1) {
    const int query = last + (beyond - last) / 2;
    (settings.mask.first_key(sequence, query) <= key ? last : beyond) = query;
  }
  const int own = key - settings.mask.query_offset;
  return {own > 0 ? own : 0, last};
}

/// For each row and head, the dot product of `o` and its gradient. It equals the mean of the
/// probabilities' gradients, weighted by the probabilities, which the softmax's gradient needs.
template <class T>
class Deltas {
 public:
  Deltas(Binding& call, const Matrix<T>& dout, const Matrix<T>& o, int64_t heads)
      : dout_(dout), o_(o), heads_(heads) {
    call.reserve(o.rows * heads * sizeof(float));
  }

  /// Queues the kernel that writes them into the workspace.
  Matrix<float> find(const Queue& queue) const;

 private:
  Matrix<T> dout_, o_;
  int64_t heads_;
};

}  // namespace sennit::cuda

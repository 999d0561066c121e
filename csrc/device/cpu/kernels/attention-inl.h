// Causal attention, a block of queries against a block of keys at a time. Exponentials and
// logarithms have base 2, and a row's statistic is the log-sum-exp of its scores.
#if defined(SENNIT_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SENNIT_ATTENTION_INL_H
#undef SENNIT_ATTENTION_INL_H
#else
#define SENNIT_ATTENTION_INL_H
#endif

#include <utility>

#include "device/cpu/kernels/tile-inl.h"
#include "device/operands/attention.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {

constexpr int64_t kBlock = 64;
static_assert(kBlock % kStrip == 0);

/// Deals out one thread's part of the workspace.
class Scratch {
 public:
  explicit Scratch(float* start) : next_(start) {}

  Matrix<float> take(int64_t rows, int64_t cols) {
    return {std::exchange(next_, next_ + rows * cols), rows, cols, cols};
  }

 private:
  float* next_;
};

/// What the forward and the backward pass share.
template <class T>
struct Problem : operands::AttentionSettings {
  template <class Operands>
  explicit Problem(const Operands& op)
      : AttentionSettings(op.settings), q(op.q), k(op.k), v(op.v) {}

  /// In elements of streaming work.
  int64_t cost() const { return q.size() * length / 16; }

  Range block(int64_t index) const {
    return {index * kBlock, std::min<int64_t>((index + 1) * kBlock, length)};
  }

  /// Some positions of one head of a sequence.
  Matrix<T> slice(const Matrix<T>& m, int64_t sequence, int64_t head, Range positions) const {
    return m.block(sequence * length + positions.begin, head * dim, positions.size(), dim);
  }

  /// Prefetches a strip of positions, as far as they exist.
  HWY_INLINE void fetch(const Matrix<T>& m, int64_t sequence, int64_t head, int64_t first) const {
    if (first < 0 || first >= length) return;
    prefetch(slice(m, sequence, head, {first, std::min<int64_t>(first + kStrip, length)}));
  }

  Matrix<T> q, k, v;
  int64_t blocks = ceil_div(length, kBlock);
  int64_t width = round_up(dim, kStrip);  ///< of a head in a tile: whole strips
};

template <class T>
HWY_INLINE void store_scaled(T* to, const float* from, int64_t count, float scale) {
  for_vectors({0, count},
              [=](auto at) SENNIT_INLINE { at.set(to, load(from + at.first) * splat(scale)); });
}

}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

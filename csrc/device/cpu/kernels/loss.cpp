// Cross-entropy over one slice of the vocabulary, and its sum over each document.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/loss.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"
#include "device/operands/loss.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
float logsumexp_of(const Matrix<T>& logits, int64_t row) {
  const Range all{0, logits.cols};
  const T *from = logits[row], *next = from + logits.stride;
  // A finite floor, so that a row of -infinity gives -infinity. A NaN shows in the sum.
  const auto step = [=](Floats peaks, auto at)
                        SENNIT_INLINE { return hn::Max(peaks, at.pad(at.get(from), kLowest)); };
  const auto join = [](Floats a, Floats b) SENNIT_INLINE { return hn::Max(a, b); };
  const Floats peak = hn::MaxOfLanes(kFloats, reduce(all, splat(kLowest), step, join));
  const float sum = sum_of(all, [=](auto at) SENNIT_INLINE {
    at.prefetch(next);  // this pass leaves the memory idle
    return exp2_bounded((at.get(from) - peak) * splat(kLog2E));
  });
  return hn::GetLane(peak) + std::log(sum);
}

/// 0 unless the logits hold the target's column.
template <class T>
float loss_of(const Matrix<T>& logits, int64_t row, int64_t column, float lse) {
  return column >= 0 && column < logits.cols ? lse - to_float(logits[row][column]) : 0;
}

template <class T>
Work logsumexp(Binding& call) {
  const operands::Logsumexp<T> op(call);
  return [=](const Context& context) {
    for_rows(context.pool, like(op.logits),
             [&](int64_t row) { *op.y[row] = logsumexp_of(op.logits, row); });
  };
}

template <class T>
Work cross_entropy(Binding& call) {
  const operands::CrossEntropy<T> op(call);
  const int64_t rows = op.logits.rows;
  return [=](const Context& /*context*/) {
    for (int64_t row = 0; row < rows; ++row) {
      float peak = kLowest, sum = 0;
      for (int64_t i = row; i < op.parts.rows; i += rows) peak = std::max(peak, *op.parts[i]);
      for (int64_t i = row; i < op.parts.rows; i += rows) sum += std::exp(*op.parts[i] - peak);
      const float joined = peak + std::log(sum);
      *op.loss[row] = loss_of(op.logits, row, *op.targets[row] - op.first_id, joined);
      *op.lse[row] = joined;
    }
  };
}

template <class T>
void set_gradients(const operands::CrossEntropyBackward<T>& op, int64_t row, Range range,
                   float lse) {
  const Floats weight = splat(op.weight(row)), offset = splat(lse);
  const int64_t target = op.hot_column(row);
  for_vectors(range, [=, from = op.logits[row], to = op.dlogits[row]](auto at) SENNIT_INLINE {
    Floats error = exp(at.get(from) - offset);
    if (const int64_t lane = target - at.first; HWY_UNLIKELY(lane >= 0 && lane < kLanes)) {
      const auto hot = hn::Iota(kFloats, 0) == splat(static_cast<float>(lane));
      error -= hn::IfThenElseZero(hot, splat(1));
    }
    at.set(to, weight * error);
  });
}

template <class T>
Work cross_entropy_backward(Binding& call) {
  const operands::CrossEntropyBackward<T> op(call);
  if (op.lse) {
    return [=](const Context& context) {
      for_spans(context.pool, like(op.logits), [&](int64_t row, Range range, int /*part*/) {
        set_gradients(op, row, range, *op.lse[row]);
      });
    };
  }
  // A row stays in the cache from the first pass over it to the last.
  return [=](const Context& context) {
    for_rows(context.pool, like(op.logits), [&](int64_t row) {
      const float lse = logsumexp_of(op.logits, row);
      *op.loss[row] = loss_of(op.logits, row, op.hot_column(row), lse);
      set_gradients(op, row, {0, op.logits.cols}, lse);
    });
  };
}

Work document_sum(Binding& call) {
  const operands::DocumentSum op(call);
  return [=](const Context& /*context*/) {
    for (int64_t row = 0; row < op.x.rows; ++row) op.sum_from(row);
  };
}

constexpr Kernel kKernels[] = {
    {"document_sum", document_sum, document_sum},
    {"logsumexp", logsumexp<float>, logsumexp<BFloat16>},
    {"cross_entropy", cross_entropy<float>, cross_entropy<BFloat16>},
    {"cross_entropy_backward", cross_entropy_backward<float>, cross_entropy_backward<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> loss_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

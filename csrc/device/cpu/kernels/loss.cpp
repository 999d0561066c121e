// Cross-entropy over one slice of the vocabulary.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/loss.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
Work logsumexp(Binding& call) {
  const auto logits = call.input<T>("logits");
  const auto y = call.output<float>("y", {logits.rows, 1});
  return [=](const Context& context) {
    for_rows(context.team, like(logits), [&](int64_t row) {
      const Range all{0, logits.cols};
      const T* from = logits[row];
      // A finite floor, so that a row of -infinity gives -infinity. A NaN shows in the sum.
      const auto step = [=](Floats peaks, auto at)
                            SENNIT_INLINE { return hn::Max(peaks, at.pad(at.get(from), kLowest)); };
      const auto join = [](Floats a, Floats b) SENNIT_INLINE { return hn::Max(a, b); };
      const Floats peak = hn::MaxOfLanes(kFloats, reduce(all, splat(kLowest), step, join));
      const float sum = sum_of(all, [=](auto at) SENNIT_INLINE {
        at.prefetch(from + logits.stride);  // this pass leaves the memory idle
        return exp2_bounded((at.get(from) - peak) * splat(kLog2E));
      });
      *y[row] = hn::GetLane(peak) + std::log(sum);
    });
  };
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
  return [=](const Context& /*context*/) {
    for (int64_t row = 0; row < rows; ++row) {
      float peak = kLowest, sum = 0;
      for (int64_t i = row; i < parts.rows; i += rows) peak = std::max(peak, *parts[i]);
      for (int64_t i = row; i < parts.rows; i += rows) sum += std::exp(*parts[i] - peak);
      const float joined = peak + std::log(sum);
      const int64_t column = *targets[row] - first_id;
      const bool held = column >= 0 && column < logits.cols;
      *loss[row] = held ? joined - to_float(logits[row][column]) : 0;
      *lse[row] = joined;
    }
  };
}

template <class T>
Work cross_entropy_backward(Binding& call) {
  const auto dloss = call.input<float>("dloss", {kAny, 1});
  const auto logits = call.input<T>("logits", {dloss.rows, kAny});
  const auto targets = call.optional_input<std::int32_t>("targets", like(dloss));
  const auto lse = call.input<float>("lse", like(dloss));
  const auto dlogits = call.output<T>("dlogits", like(logits));
  const int64_t first_id = call.attribute("first_id");
  return [=](const Context& context) {
    for_spans(context.team, like(logits), [&](int64_t row, Range range, int /*part*/) {
      const Floats weight = splat(*dloss[row]), offset = splat(*lse[row]);
      const int64_t target = targets ? *targets[row] - first_id : -1;
      for_vectors(range, [=, from = logits[row], to = dlogits[row]](auto at) SENNIT_INLINE {
        Floats error = exp(at.get(from) - offset);
        if (const int64_t lane = target - at.first; HWY_UNLIKELY(lane >= 0 && lane < kLanes)) {
          const auto hot = hn::Iota(kFloats, 0) == splat(static_cast<float>(lane));
          error -= hn::IfThenElseZero(hot, splat(1));
        }
        at.set(to, weight * error);
      });
    });
  };
}

constexpr Kernel kKernels[] = {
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

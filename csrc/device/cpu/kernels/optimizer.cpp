// The gradient norm and the update, both over flat state.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

Work sum(Binding& call) {
  const auto x = call.input<float>("x");
  const auto y = call.output<double>("y", {1, 1});
  const auto squared = call.attribute<bool>("squared");
  const int parts = call.team().parts_for(x.size());
  constexpr int64_t kSpacing = kCacheLine / 2;  // a line of doubles for each thread
  call.reserve<double>(parts * kSpacing);
  return [=](const Context& context) {
    auto* partial = context.workspace<double>();
    std::fill_n(partial, parts * kSpacing, 0.0);
    for_spans(context.team, like(x), [&](int64_t row, Range range, int part) {
      // Runs are short enough for fp32 to lose nothing that matters.
      constexpr int64_t kRun = 64 * kLanes;
      for (int64_t first = range.begin; first < range.end; first += kRun) {
        partial[part * kSpacing] += sum_of({first, std::min(first + kRun, range.end)},
                                           [=, from = x[row]](auto at) SENNIT_INLINE {
                                             const Floats value = at.get(from);
                                             return squared ? value * value : value;
                                           });
      }
    });
    for (int part = 0; part < parts; ++part) *y.data += partial[part * kSpacing];
  };
}

/// As `for_elements`, in pieces that go to whichever thread is free. An update is bound by memory,
/// which cores seldom get at one rate, and offload's other threads take time from some.
template <class Body>
void share_elements(const Team& team, Extent extent, const Body& body) {
  constexpr int64_t kPiece = 32768;
  const int64_t pieces = ceil_div(extent.cols, kPiece);
  team.share(extent.rows * pieces, extent.rows * extent.cols, [&](int64_t task, int /*thread*/) {
    const Body local = body;
    const int64_t row = task / pieces, begin = task % pieces * kPiece;
    for_vectors({begin, std::min(begin + kPiece, extent.cols)},
                [&](auto at) SENNIT_INLINE { local(row, at); });
  });
}

template <class T>
Work adamw_from(Binding& call) {
  const auto gradient = call.input<T>("gradient");
  const auto rates = call.input<float>("rates", {1, 3});
  const auto sum_squares = call.input<double>("sum_squares", {1, 1});
  const auto master = call.output<float>("master", like(gradient));
  const auto mean = call.output<float>("mean", like(gradient));
  const auto variance = call.output<float>("variance", like(gradient));
  const auto weights = call.optional_output<BFloat16>("weights", like(gradient));
  const auto beta1 = call.attribute<double>("beta1"), beta2 = call.attribute<double>("beta2");
  const auto eps = call.attribute<float>("eps");
  const auto weight_decay = call.attribute<double>("weight_decay");
  const auto lr_scale = call.attribute<double>("lr_scale"), clip = call.attribute<double>("clip");
  return [=](const Context& context) {
    if (!std::isfinite(*sum_squares.data)) {
      // The step is skipped, but `weights` may be a staging buffer that has yet to be filled.
      if (!weights) return;
      return for_elements(context.team, like(master), [=](int64_t row, auto at) SENNIT_INLINE {
        at.set(weights[row], at.get(master[row]));
      });
    }
    const double norm = std::sqrt(*sum_squares.data), rate = rates.data[0] * lr_scale;
    const auto scale = static_cast<float>(clip == 0 ? 1 : std::min(1.0, clip / (norm + 1e-6)));
    const auto decay = static_cast<float>(1 - rate * weight_decay);
    const auto step = static_cast<float>(rate / rates.data[1]);
    const float correction = 1 / std::sqrt(rates.data[2]);
    const auto fresh1 = static_cast<float>(1 - beta1), fresh2 = static_cast<float>(1 - beta2);
    const auto kept2 = static_cast<float>(beta2);
    share_elements(context.team, like(master), [=](int64_t row, auto at) SENNIT_INLINE {
      const Floats g = at.get(gradient[row]) * splat(scale);
      const Floats old_mean = at.get(mean[row]);
      const Floats m = hn::MulAdd(g - old_mean, splat(fresh1), old_mean);
      const Floats v = hn::MulAdd(g * splat(fresh2), g, at.get(variance[row]) * splat(kept2));
      const Floats direction = m / hn::MulAdd(hn::Sqrt(v), splat(correction), splat(eps));
      const Floats w = hn::NegMulAdd(splat(step), direction, at.get(master[row]) * splat(decay));
      at.set(mean[row], m);
      at.set(variance[row], v);
      at.set(master[row], w);
      if (weights) at.set(weights[row], w);
    });
  };
}

Work adamw(Binding& call) {
  return call.next_input_type() == DType::bf16 ? adamw_from<BFloat16>(call)
                                               : adamw_from<float>(call);
}

constexpr Kernel kKernels[] = {
    {"sum", sum, sum},
    {"adamw", adamw, adamw},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> optimizer_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

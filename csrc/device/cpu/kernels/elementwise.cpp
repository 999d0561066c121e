// Kernels whose every output element depends on the same element of their inputs.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
Work fill_with(Binding& call, T value) {
  const auto y = call.output<T>("y");
  return [=](const Context& context) {
    for_spans(context.team, like(y), [&](int64_t row, Range range, int /*part*/) {
      if constexpr (std::is_same_v<T, double>) {
        std::fill_n(y[row] + range.begin, range.size(), value);
      } else {
        for_vectors(range, [to = y[row], values = splat(to_float(value))](auto at)
                               SENNIT_INLINE { at.set(to, values); });
      }
    });
  };
}

Work fill(Binding& call) {
  const auto value = call.attribute<double>("value");
  switch (call.next_output_type()) {
    case DType::f64: return fill_with(call, value);
    case DType::bf16: return fill_with(call, narrow(static_cast<float>(value)));
    default: return fill_with(call, static_cast<float>(value));
  }
}

template <class From, class To>
Work copy_as(Binding& call) {
  const auto x = call.input<From>("x");
  const auto y = call.output<To>("y", like(x));
  return [=](const Context& context) { convert(context.team, x, y); };
}

Work copy_bf16(Binding& call) {
  if (call.next_input_type() != DType::bf16) return copy_as<float, BFloat16>(call);
  if (call.next_output_type() != DType::bf16) return copy_as<BFloat16, float>(call);
  return copy_as<BFloat16, BFloat16>(call);
}

template <class T, class Combine>
Work binary(Binding& call, Combine combine) {
  const auto a = call.input<T>("a");
  auto b = call.input<T>("b", {kAny, a.cols});
  const auto y = call.output<T>("y", like(a));
  call.require(b.rows == a.rows || b.rows == 1, "'b' to have one row, or as many as 'a'");
  if (b.rows == 1) b.stride = 0;
  return [=](const Context& context) {
    for_elements(context.team, like(y), [=](int64_t row, auto at) SENNIT_INLINE {
      at.set(y[row], combine(at.get(a[row]), at.get(b[row])));
    });
  };
}

template <class T>
Work add(Binding& call) {
  return binary<T>(call, [](Floats a, Floats b) SENNIT_INLINE { return a + b; });
}

template <class T>
Work multiply(Binding& call) {
  return binary<T>(call, [](Floats a, Floats b) SENNIT_INLINE { return a * b; });
}

template <class T, class Function>
Work unary(Binding& call, Function function) {
  const auto x = call.input<T>("x");
  const auto y = call.output<T>("y", like(x));
  return [=](const Context& context) {
    for_elements(context.team, like(y), [=](int64_t row, auto at) SENNIT_INLINE {
      at.set(y[row], function(at.get(x[row])));
    });
  };
}

template <class T>
Work affine(Binding& call) {
  const auto scale = call.attribute<float>("scale"), shift = call.attribute<float>("shift");
  return unary<T>(
      call, [=](Floats x) SENNIT_INLINE { return hn::MulAdd(splat(scale), x, splat(shift)); });
}

template <class T>
Work exponential(Binding& call) {
  return unary<T>(call, [](Floats x) SENNIT_INLINE { return exp(x); });
}

/// For functions that models apply to a few numbers a token, where the C library is fast enough.
template <class T, class Function>
Work lane_by_lane(Binding& call, Function function) {
  return unary<T>(call, [=](Floats x) SENNIT_INLINE {
    float lanes[kLanes];
    store(lanes, x);
    for (float& lane : lanes) lane = function(lane);
    return load(lanes);
  });
}

template <class T>
Work logarithm(Binding& call) {
  return lane_by_lane<T>(call, [](float x) { return std::log(x); });
}

template <class T>
Work power(Binding& call) {
  const auto exponent = call.attribute<float>("exponent");
  return lane_by_lane<T>(call, [=](float x) { return std::pow(x, exponent); });
}

template <class T>
Work dropout(Binding& call) {
  const auto x = call.input<T>("x");
  const Dropout mask(call, call.input<std::int32_t>("key", {1, 2}));
  const auto y = call.output<T>("y", like(x));
  const int64_t first_row = call.attribute("first_row");
  const int64_t first_column = call.attribute("first_column");
  return [=](const Context& context) {
    const random::Key key = mask.site_key();
    for_spans(context.team, like(y), [&](int64_t row, Range range, int /*part*/) {
      const random::Key row_key = random::fold(key, first_row + row);
      for_vectors(range, [=](auto at) SENNIT_INLINE {
        at.set(y[row], at.get(x[row]) * mask.factors(row_key, first_column + at.first));
      });
    });
  };
}

/// A function and its derivative at one point. The forward pass's compiler drops the second.
struct Tangent {
  Floats value, slope;
};

HWY_INLINE Floats sigmoid(Floats x) { return splat(1) / (splat(1) + exp(hn::Neg(x))); }

/// x sigmoid(u), where `u_slope` is du/dx.
HWY_INLINE Tangent self_gated(Floats x, Floats u, Floats u_slope) {
  const Floats gate = sigmoid(u);
  const Floats value = x * gate;
  return {value, hn::MulAdd(value * (splat(1) - gate), u_slope, gate)};
}

template <Activation kFunction>
HWY_INLINE Tangent activate(Floats x) {
  const Floats square = x * x;
  if constexpr (kFunction == Activation::gelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float kLinear = 2 * 0.79788456F, kCubic = kLinear * 0.044715F;
    return self_gated(x, x * hn::MulAdd(splat(kCubic), square, splat(kLinear)),
                      hn::MulAdd(splat(3 * kCubic), square, splat(kLinear)));
  } else if constexpr (kFunction == Activation::silu) {
    return self_gated(x, x, splat(1));
  } else if constexpr (kFunction == Activation::relu) {
    const Floats value = hn::IfThenZeroElse(x <= zeros(), x);  // keeps a NaN, as Max may not
    return {value, hn::IfThenElse(x > zeros(), splat(1), value)};
  } else {
    // The closed form cancels near 0, where the Taylor series is exact.
    Floats series = hn::MulAdd(splat(62.0F / 2835), square, splat(-17.0F / 315));
    series = hn::MulAdd(series, square, splat(2.0F / 15));
    series = hn::MulAdd(series, square, splat(-1.0F / 3));
    const Floats value = hn::IfThenElse(square < splat(0.09F), hn::MulAdd(series * square, x, x),
                                        hn::MulSub(splat(2), sigmoid(x + x), splat(1)));
    return {value, hn::NegMulAdd(value, value, splat(1))};
  }
}

/// A value and its gate are usually the two halves of one row, and a processor's own prefetcher
/// loses track of two streams in one page.
template <class At, class T>
HWY_INLINE void prefetch_halves(At at, const Matrix<T>& a, const Matrix<T>& b, int64_t row) {
  at.prefetch(a[row]);
  at.prefetch(b[row]);
}

/// Calls `bind<function>()` for the call's `function`.
template <class Bind>
Work for_function(const Binding& call, const Bind& bind) {
  switch (call.attribute<Activation>("function")) {
    case Activation::gelu: return bind.template operator()<Activation::gelu>();
    case Activation::silu: return bind.template operator()<Activation::silu>();
    case Activation::relu: return bind.template operator()<Activation::relu>();
    case Activation::tanh: return bind.template operator()<Activation::tanh>();
  }
  fail("internal error: there is no activation function {}", call.attribute("function"));
}

template <class T>
Work activation(Binding& call) {
  const auto x = call.input<T>("x");
  const auto gate = call.optional_input<T>("gate", like(x));
  const auto y = call.output<T>("y", like(x));
  return for_function(call, [&]<Activation kFunction>() -> Work {
    return [=](const Context& context) {
      for_elements(context.team, like(y), [=](int64_t row, auto at) SENNIT_INLINE {
        if (gate) prefetch_halves(at, x, gate, row + 1);
        const Floats value = activate<kFunction>(at.get(x[row])).value;
        at.set(y[row], gate ? value * at.get(gate[row]) : value);
      });
    };
  });
}

template <class T>
Work activation_backward(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto x = call.input<T>("x", like(dy));
  const auto gate = call.optional_input<T>("gate", like(dy));
  const auto dx = call.output<T>("dx", like(dy));
  const auto dgate = call.optional_output<T>("dgate", like(dy));
  return for_function(call, [&]<Activation kFunction>() -> Work {
    return [=](const Context& context) {
      for_elements(context.team, like(dx), [=](int64_t row, auto at) SENNIT_INLINE {
        if (gate) prefetch_halves(at, x, gate, row + 1);
        if (dgate) prefetch_halves(at, dx, dgate, row + 1);
        const Tangent f = activate<kFunction>(at.get(x[row]));
        const Floats gradient = at.get(dy[row]);
        at.set(dx[row], (gate ? gradient * at.get(gate[row]) : gradient) * f.slope);
        if (dgate) at.set(dgate[row], gradient * f.value);
      });
    };
  });
}

constexpr Kernel kKernels[] = {
    {"fill", fill, fill},
    {"copy", copy_as<float, float>, copy_bf16},
    {"add", add<float>, add<BFloat16>},
    {"multiply", multiply<float>, multiply<BFloat16>},
    {"affine", affine<float>, affine<BFloat16>},
    {"exp", exponential<float>, exponential<BFloat16>},
    {"log", logarithm<float>, logarithm<BFloat16>},
    {"power", power<float>, power<BFloat16>},
    {"dropout", dropout<float>, dropout<BFloat16>},
    {"activation", activation<float>, activation<BFloat16>},
    {"activation_backward", activation_backward<float>, activation_backward<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> elementwise_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

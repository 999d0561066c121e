// Kernels whose every output element depends on the same element of their inputs.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"
#include "device/operands/elementwise.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
Work fill_with(Binding& call, T value) {
  const auto y = call.output<T>("y");
  return [=](const Context& context) {
    for_spans(context.pool, like(y), [&](int64_t row, Range range, int /*part*/) {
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
  const operands::Unary<From, To> op(call);
  return [=](const Context& context) {
    convert(context.pool, op.x, op.y.block(0, 0, op.live.of(op.y).rows, op.y.cols));
  };
}

Work copy_fp32(Binding& call) {
  if (call.next_input_type() != DType::i32) return copy_as<float, float>(call);
  const operands::Unary<std::int32_t, float> op(call);
  return [=](const Context& context) {
    for_rows(context.pool, op.live.of(op.y), [&](int64_t row) {
      for (int64_t i = 0; i < op.y.cols; ++i) op.y[row][i] = static_cast<float>(op.x[row][i]);
    });
  };
}

Work copy_bf16(Binding& call) {
  if (call.next_input_type() != DType::bf16) return copy_as<float, BFloat16>(call);
  if (call.next_output_type() != DType::bf16) return copy_as<BFloat16, float>(call);
  return copy_as<BFloat16, BFloat16>(call);
}

template <class T, class Combine>
Work binary(Binding& call, Combine combine) {
  const operands::Binary<T> op(call);
  return [=](const Context& context) {
    for_elements(context.pool, op.live.of(op.y), [=](int64_t row, auto at) SENNIT_INLINE {
      at.set(op.y[row], combine(at.get(op.a[row]), at.get(op.b[row])));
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

template <class T>
Work select(Binding& call) {
  const auto otherwise = call.attribute<float>("otherwise");
  return binary<T>(call, [=](Floats x, Floats condition) SENNIT_INLINE {
    return hn::IfThenElse(condition == zeros(), splat(otherwise), x);
  });
}

template <class T>
Work compare(Binding& call) {
  const operands::Compare<T> op(call);
  return [=](const Context& context) {
    for_elements(context.pool, op.live.of(op.y), [=](int64_t row, auto at) SENNIT_INLINE {
      const Floats a = at.get(op.a[row]), b = op.b ? at.get(op.b[row]) : splat(op.value);
      Floats result = hn::IfThenElse(a == b, splat(op.if_equal), splat(op.if_unordered));
      result = hn::IfThenElse(a < b, splat(op.if_less), result);
      at.set(op.y[row], hn::IfThenElse(a > b, splat(op.if_greater), result));
    });
  };
}

template <class T, class Function>
Work unary(Binding& call, Function function) {
  const operands::Unary<T> op(call);
  return [=](const Context& context) {
    for_elements(context.pool, op.live.of(op.y), [=](int64_t row, auto at) SENNIT_INLINE {
      at.set(op.y[row], function(at.get(op.x[row])));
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
Work clamp(Binding& call) {
  const auto low = call.attribute<float>("low"), high = call.attribute<float>("high");
  return unary<T>(call, [=](Floats x) SENNIT_INLINE {
    return hn::IfThenElse(x > splat(high), splat(high), at_least(splat(low), x));
  });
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
  const operands::Dropout<T> op(call);
  return [=](const Context& context) {
    for_spans(context.pool, like(op.y), [&](int64_t row, Range range, int /*part*/) {
      const random::Key key = op.row_key(row);
      for_vectors(range, [=](auto at) SENNIT_INLINE {
        at.set(op.y[row],
               at.get(op.x[row]) * drop_factors(op.site, key, op.first_column + at.first));
      });
    });
  };
}

/// A function and its derivative at one point. The forward pass's compiler drops the second.
struct Tangent {
  Floats value, derivative;
};

/// x sigmoid(u), and its derivative.
HWY_INLINE Tangent self_gated(Floats x, Floats u, Floats du_dx) {
  const Floats gate = sigmoid(u);
  const Floats value = x * gate;
  return {value, hn::MulAdd(value * (splat(1) - gate), du_dx, gate)};
}

/// log(1 + x) for x from 0 to 1, by the series of 2 atanh(x / (2 + x)), which does not cancel.
HWY_INLINE Floats log1p_small(Floats x) {
  const Floats z = x / (splat(2) + x), square = z * z;
  Floats series = zeros();
  for (const float odd : {15.0F, 13.0F, 11.0F, 9.0F, 7.0F, 5.0F, 3.0F, 1.0F}) {
    series = hn::MulAdd(series, square, splat(2 / odd));
  }
  return z * series;
}

template <Activation kFunction>
HWY_INLINE Tangent activate(Floats x) {
  if constexpr (kFunction == Activation::gelu) {
    const Floats square = x * x;
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float kLinear = 2 * 0.79788456F, kCubic = kLinear * 0.044715F;
    return self_gated(x, x * hn::MulAdd(splat(kCubic), square, splat(kLinear)),
                      hn::MulAdd(splat(3 * kCubic), square, splat(kLinear)));
  } else if constexpr (kFunction == Activation::silu) {
    return self_gated(x, x, splat(1));
  } else if constexpr (kFunction == Activation::relu) {
    const Floats value = hn::IfThenZeroElse(x <= zeros(), x);  // keeps a NaN, as Max may not
    return {value, hn::IfThenElse(x > zeros(), splat(1), value)};
  } else if constexpr (kFunction == Activation::sigmoid) {
    const Floats value = sigmoid(x);
    return {value, value * (splat(1) - value)};
  } else if constexpr (kFunction == Activation::softplus) {
    return {at_least(zeros(), x) + log1p_small(exp(hn::Neg(hn::Abs(x)))), sigmoid(x)};
  } else {
    const Floats value = tanh(x);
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

template <class T>
Work activation(Binding& call) {
  const operands::Activate<T> op(call);
  return operands::with_function(call, [&]<Activation kFunction>() -> Work {
    return [=](const Context& context) {
      for_elements(context.pool, op.live.of(op.y), [=](int64_t row, auto at) SENNIT_INLINE {
        if (op.gate) prefetch_halves(at, op.x, op.gate, row + 1);
        const Floats value = activate<kFunction>(at.get(op.x[row])).value;
        at.set(op.y[row], op.gate ? value * at.get(op.gate[row]) : value);
      });
    };
  });
}

template <class T>
Work activation_backward(Binding& call) {
  const operands::ActivateBackward<T> op(call);
  return operands::with_function(call, [&]<Activation kFunction>() -> Work {
    return [=](const Context& context) {
      for_elements(context.pool, op.live.of(op.dx), [=](int64_t row, auto at) SENNIT_INLINE {
        if (op.gate) prefetch_halves(at, op.x, op.gate, row + 1);
        if (op.dgate) prefetch_halves(at, op.dx, op.dgate, row + 1);
        const Tangent f = activate<kFunction>(at.get(op.x[row]));
        const Floats gradient = at.get(op.dy[row]);
        at.set(op.dx[row], (op.gate ? gradient * at.get(op.gate[row]) : gradient) * f.derivative);
        if (op.dgate) at.set(op.dgate[row], gradient * f.value);
      });
    };
  });
}

constexpr Kernel kKernels[] = {
    {"fill", fill, fill},
    {"copy", copy_fp32, copy_bf16},
    {"add", add<float>, add<BFloat16>},
    {"multiply", multiply<float>, multiply<BFloat16>},
    {"select", select<float>, select<BFloat16>},
    {"compare", compare<float>, compare<BFloat16>},
    {"clamp", clamp<float>, clamp<BFloat16>},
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

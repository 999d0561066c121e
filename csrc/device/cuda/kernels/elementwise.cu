// Kernels whose every output element depends on the same element of their inputs.
#include "device/cuda/kernels/common.cuh"

namespace sennit::cuda {

template <class From, class To>
Work convert(Matrix<From> x, Matrix<To> y) {
  constexpr int N = std::max(kPack<From>, kPack<To>);
  return for_packs(Packs<N>(y), [=] __device__(Pack<N> at) { at.set(y, at.get(x)); });
}
template Work convert(Matrix<float>, Matrix<float>);
template Work convert(Matrix<float>, Matrix<BFloat16>);
template Work convert(Matrix<BFloat16>, Matrix<float>);
template Work convert(Matrix<BFloat16>, Matrix<BFloat16>);

template <class T>
Work fill(Matrix<T> y, double value) {
  const auto rounded = static_cast<float>(value);
  return for_packs(Packs<kPack<T>>(y), [=] __device__(Pack<kPack<T>> at) {
    at.set(y, at.map([=](int) { return rounded; }));
  });
}
template Work fill(Matrix<float>, double);
template Work fill(Matrix<BFloat16>, double);

namespace {

template <class T>
Work fill_any(Binding& call) {
  const auto value = call.attribute<double>("value");
  if (call.next_output_type() != DType::f64) return fill(call.output<T>("y"), value);
  const auto y = call.output<double>("y");
  return for_packs(Packs<1>(y), [=] __device__(Pack<1> at) { y[at.row][at.col] = value; });
}

template <class From, class To>
Work copy_as(Binding& call) {
  const auto x = call.input<From>("x");
  return convert(x, call.output<To>("y", like(x)));
}

Work copy_bf16(Binding& call) {
  if (call.next_input_type() != DType::bf16) return copy_as<float, BFloat16>(call);
  if (call.next_output_type() != DType::bf16) return copy_as<BFloat16, float>(call);
  return copy_as<BFloat16, BFloat16>(call);
}

template <class T, bool kAdd>
Work binary(Binding& call) {
  const auto a = call.input<T>("a");
  auto b = call.input<T>("b", {kAny, a.cols});
  const auto y = call.output<T>("y", like(a));
  call.require(b.rows == a.rows || b.rows == 1, "'b' to have one row, or as many as 'a'");
  if (b.rows == 1) b.stride = 0;
  return for_packs(Packs<kPack<T>>(y), [=] __device__(Pack<kPack<T>> at) {
    const auto as = at.get(a), bs = at.get(b);
    at.set(y, at.map([&](int i) { return kAdd ? as[i] + bs[i] : as[i] * bs[i]; }));
  });
}

struct Affine {
  explicit Affine(const Binding& call)
      : scale(call.attribute<float>("scale")), shift(call.attribute<float>("shift")) {}
  __device__ float operator()(float x) const { return fmaf(scale, x, shift); }

  float scale, shift;
};

struct Exponential {
  explicit Exponential(const Binding& /*call*/) {}
  __device__ float operator()(float x) const { return expf(x); }
};

struct Logarithm {
  explicit Logarithm(const Binding& /*call*/) {}
  __device__ float operator()(float x) const { return logf(x); }
};

struct Power {
  explicit Power(const Binding& call) : exponent(call.attribute<float>("exponent")) {}
  __device__ float operator()(float x) const { return powf(x, exponent); }

  float exponent;
};

template <class T, class Function>
Work unary(Binding& call) {
  const auto x = call.input<T>("x");
  const auto y = call.output<T>("y", like(x));
  const Function function(call);
  return for_packs(Packs<kPack<T>>(y), [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(x);
    at.set(y, at.map([&](int i) { return function(xs[i]); }));
  });
}

template <class T>
Work dropout(Binding& call) {
  const auto x = call.input<T>("x");
  const Dropout mask(call, call.input<std::int32_t>("key", {1, 2}));
  const auto y = call.output<T>("y", like(x));
  const int64_t first_row = call.attribute("first_row");
  const int64_t first_column = call.attribute("first_column");
  return for_packs(Packs<kPack<T>>(y), [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(x);
    const random::Key key = random::fold(mask.site_key(), first_row + at.row);
    at.set(y, at.map([&](int i) { return xs[i] * mask.factor(key, first_column + at.col + i); }));
  });
}

/// A function and its derivative at one point. The forward pass's compiler drops the second.
struct Tangent {
  float value, slope;
};

/// x sigmoid(u), where `u_slope` is du/dx.
__device__ Tangent self_gated(float x, float u, float u_slope) {
  const float gate = __fdividef(1, 1 + expf(-u));
  const float value = x * gate;
  return {value, value * (1 - gate) * u_slope + gate};
}

template <Activation kFunction>
__device__ Tangent activate(float x) {
  if constexpr (kFunction == Activation::gelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float kLinear = 2 * 0.79788456F, kCubic = kLinear * 0.044715F;
    return self_gated(x, x * (kCubic * x * x + kLinear), 3 * kCubic * x * x + kLinear);
  } else if constexpr (kFunction == Activation::silu) {
    return self_gated(x, x, 1);
  } else if constexpr (kFunction == Activation::relu) {
    const float value = x <= 0 ? 0 : x;  // keeps a NaN, as fmaxf does not
    return {value, x > 0 ? 1 : value};
  } else {
    const float value = tanhf(x);
    return {value, 1 - value * value};
  }
}

template <class T, Activation kFunction>
struct Forward {
  __device__ void operator()(Pack<kPack<T>> at) const {
    const auto xs = at.get(x), gates = at.get_or(gate, 1);
    at.set(y, at.map([&](int i) { return activate<kFunction>(xs[i]).value * gates[i]; }));
  }

  Matrix<T> x, gate, y;
};

template <class T, Activation kFunction>
struct Backward {
  __device__ void operator()(Pack<kPack<T>> at) const {
    const auto dys = at.get(dy), xs = at.get(x), gates = at.get_or(gate, 1);
    Floats<kPack<T>> dgates;
    at.set(dx, at.map([&](int i) {
      const Tangent f = activate<kFunction>(xs[i]);
      dgates[i] = dys[i] * f.value;
      return dys[i] * gates[i] * f.slope;
    }));
    if (dgate) at.set(dgate, dgates);
  }

  Matrix<T> x, gate, dy, dx, dgate;
};

/// Runs `Body`, made of `x` and `others`, with the call's `function`.
template <template <class, Activation> class Body, class T, class... Others>
Work for_function(const Binding& call, Matrix<T> x, Others... others) {
  const Packs<kPack<T>> packs(x);
  switch (call.attribute<Activation>("function")) {
    case Activation::gelu: return for_packs(packs, Body<T, Activation::gelu>{x, others...});
    case Activation::silu: return for_packs(packs, Body<T, Activation::silu>{x, others...});
    case Activation::relu: return for_packs(packs, Body<T, Activation::relu>{x, others...});
    case Activation::tanh: return for_packs(packs, Body<T, Activation::tanh>{x, others...});
  }
  call.require(false, "a known 'function'");
  return {};
}

template <class T>
Work activation(Binding& call) {
  const auto x = call.input<T>("x");
  const auto gate = call.optional_input<T>("gate", like(x));
  return for_function<Forward>(call, x, gate, call.output<T>("y", like(x)));
}

template <class T>
Work activation_backward(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto x = call.input<T>("x", like(dy));
  const auto gate = call.optional_input<T>("gate", like(dy));
  const auto dx = call.output<T>("dx", like(dy));
  return for_function<Backward>(call, x, gate, dy, dx, call.optional_output<T>("dgate", like(dy)));
}

constexpr Kernel kKernels[] = {
    {"fill", fill_any<float>, fill_any<BFloat16>},
    {"copy", copy_as<float, float>, copy_bf16},
    {"add", binary<float, true>, binary<BFloat16, true>},
    {"multiply", binary<float, false>, binary<BFloat16, false>},
    {"affine", unary<float, Affine>, unary<BFloat16, Affine>},
    {"exp", unary<float, Exponential>, unary<BFloat16, Exponential>},
    {"log", unary<float, Logarithm>, unary<BFloat16, Logarithm>},
    {"power", unary<float, Power>, unary<BFloat16, Power>},
    {"dropout", dropout<float>, dropout<BFloat16>},
    {"activation", activation<float>, activation<BFloat16>},
    {"activation_backward", activation_backward<float>, activation_backward<BFloat16>},
};

}  // namespace

std::span<const Kernel> elementwise_kernels() { return kKernels; }

}  // namespace sennit::cuda

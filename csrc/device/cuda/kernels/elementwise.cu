// Kernels whose every output element depends on the same element of their inputs.
#include "device/cuda/kernels/activations.cuh"
#include "device/cuda/multiprocessors.h"
#include "device/operands/collectives.h"
#include "device/operands/elementwise.h"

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

template <class T, int N, class Body>
__global__ void __launch_bounds__(kThreads)
    visit_live_packs(Matrix<T> y, operands::LiveRows live, Packs<N> packs, int64_t in_row,
                     Body body) {
  const int64_t count = live.of(y).rows * in_row, threads = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t index = thread_index(); index < count; index += threads) body(packs[index]);
}

/// Calls `body(pack)` for each pack in the live rows of `y`.
template <class T, int N = kPack<T>, class Body>
Work for_live_packs(const Matrix<T>& y, const operands::LiveRows& live, Body body) {
  const Packs<N> packs(y);
  const int64_t in_row = packs.size() / std::max<int64_t>(y.rows, 1);
  const int64_t needed = ceil_div(packs.size(), kThreads);
  const int64_t blocks = live.is_counted() ? striding_blocks(needed) : needed;
  return [=](const Queue& queue) {
    launch(queue, blocks, visit_live_packs<T, N, Body>, y, live, packs, in_row, body);
  };
}

template <class T>
Work fill_any(Binding& call) {
  const auto value = call.attribute<double>("value");
  if (call.next_output_type() != DType::f64) return fill(call.output<T>("y"), value);
  const auto y = call.output<double>("y");
  return for_packs(Packs<1>(y), [=] __device__(Pack<1> at) { y[at.row][at.col] = value; });
}

template <class From, class To>
Work copy_as(Binding& call) {
  const operands::Unary<From, To> op(call);
  constexpr int N = std::max(kPack<From>, kPack<To>);
  return for_live_packs<To, N>(op.y, op.live,
                               [=] __device__(Pack<N> at) { at.set(op.y, at.get(op.x)); });
}

template <class Id>
Work copy_ids(Binding& call) {
  const operands::Unary<Id, float> op(call);
  return for_live_packs<float, 1>(op.y, op.live, [=] __device__(Pack<1> at) {
    op.y[at.row][at.col] = static_cast<float>(op.x[at.row][at.col]);
  });
}

Work copy_fp32(Binding& call) {
  const bool takes_ids = call.next_input_type() == DType::i32;
  return takes_ids ? copy_ids<std::int32_t>(call) : copy_as<float, float>(call);
}

Work copy_bf16(Binding& call) {
  if (call.next_input_type() != DType::bf16) return copy_as<float, BFloat16>(call);
  if (call.next_output_type() != DType::bf16) return copy_as<BFloat16, float>(call);
  return copy_as<BFloat16, BFloat16>(call);
}

template <class T, bool kAdd>
Work binary(Binding& call) {
  const operands::Binary<T> op(call);
  return for_live_packs(op.y, op.live, [=] __device__(Pack<kPack<T>> at) {
    const auto as = at.get(op.a), bs = at.get(op.b);
    at.set(op.y, at.map([&](int i) { return kAdd ? as[i] + bs[i] : as[i] * bs[i]; }));
  });
}

template <class T>
Work select(Binding& call) {
  const operands::Binary<T> op(call);
  const auto otherwise = call.attribute<float>("otherwise");
  return for_live_packs(op.y, op.live, [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(op.a), conditions = at.get(op.b);
    at.set(op.y, at.map([&](int i) { return conditions[i] == 0 ? otherwise : xs[i]; }));
  });
}

template <class T>
Work compare(Binding& call) {
  const operands::Compare<T> op(call);
  return for_live_packs(op.y, op.live, [=] __device__(Pack<kPack<T>> at) {
    const auto as = at.get(op.a), bs = at.get_or(op.b, op.value);
    at.set(op.y, at.map([&](int i) {
      if (as[i] == bs[i]) return op.if_equal;
      return as[i] < bs[i] ? op.if_less : as[i] > bs[i] ? op.if_greater : op.if_unordered;
    }));
  });
}

struct Clamp {
  explicit Clamp(const Binding& call)
      : low(call.attribute<float>("low")), high(call.attribute<float>("high")) {}
  __device__ float operator()(float x) const { return x > high ? high : x < low ? low : x; }

  float low, high;
};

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
  const operands::Unary<T> op(call);
  const Function function(call);
  return for_live_packs(op.y, op.live, [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(op.x);
    at.set(op.y, at.map([&](int i) { return function(xs[i]); }));
  });
}

template <class T>
Work dropout(Binding& call) {
  const operands::Dropout<T> op(call);
  return for_packs(Packs<kPack<T>>(op.y), [=] __device__(Pack<kPack<T>> at) {
    const auto xs = at.get(op.x);
    const random::Key key = op.row_key(at.row);
    at.set(op.y, at.map([&](int i) {
      return xs[i] * op.site.factor(key, op.first_column + at.col + i);
    }));
  });
}

template <class T, Activation kFunction>
struct ActivationForward {
  __device__ void operator()(Pack<kPack<T>> at) const {
    const auto xs = at.get(op.x), gates = at.get_or(op.gate, 1);
    at.set(op.y, at.map([&](int i) { return activate<kFunction>(xs[i]).value * gates[i]; }));
  }

  operands::Activate<T> op;
};

template <class T, Activation kFunction>
struct ActivationBackward {
  __device__ void operator()(Pack<kPack<T>> at) const {
    const auto dys = at.get(op.dy), xs = at.get(op.x), gates = at.get_or(op.gate, 1);
    Floats<kPack<T>> dgates;
    at.set(op.dx, at.map([&](int i) {
      const Tangent f = activate<kFunction>(xs[i]);
      dgates[i] = dys[i] * f.value;
      return dys[i] * gates[i] * f.derivative;
    }));
    if (op.dgate) at.set(op.dgate, dgates);
  }

  operands::ActivateBackward<T> op;
};

/// Runs `Body` with the call's `function`.
template <template <class, Activation> class Body, class T, class Operands>
Work for_function(const Binding& call, const Operands& op) {
  return operands::with_function(call, [&]<Activation kFunction>() {
    return for_live_packs(op.x, op.live, Body<T, kFunction>{op});
  });
}

template <class T>
Work activation(Binding& call) {
  return for_function<ActivationForward, T>(call, operands::Activate<T>(call));
}

template <class T>
Work activation_backward(Binding& call) {
  return for_function<ActivationBackward, T>(call, operands::ActivateBackward<T>(call));
}

template <class T>
Work sum_segments(Binding& call) {
  const operands::SumSegments<T> op(call);
  return for_packs(Packs<kPack<T>>(like(op.sum)), [=] __device__(Pack<kPack<T>> at) {
    auto sums = at.get(op.first);
    for (int64_t segment = 0; segment < op.segments; ++segment) {
      const auto terms = at.get(op.others[segment * op.sum.rows + at.row]);
      sums = at.map([&](int i) { return sums[i] + terms[i]; });
    }
    at.set(op.sum, sums);
  });
}

constexpr Kernel kKernels[] = {
    {"fill", fill_any<float>, fill_any<BFloat16>},
    {"copy", copy_fp32, copy_bf16},
    {"add", binary<float, true>, binary<BFloat16, true>},
    {"sum_segments", sum_segments<float>, sum_segments<BFloat16>},
    {"multiply", binary<float, false>, binary<BFloat16, false>},
    {"select", select<float>, select<BFloat16>},
    {"compare", compare<float>, compare<BFloat16>},
    {"clamp", unary<float, Clamp>, unary<BFloat16, Clamp>},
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

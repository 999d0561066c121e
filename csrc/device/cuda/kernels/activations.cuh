#pragma once

#include "device/cuda/kernels/common.cuh"
#include "device/operands/elementwise.h"

namespace sennit::cuda {

/// A function and its derivative at one point. The forward pass's compiler drops the second.
struct Tangent {
  float value, derivative;
};

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

/// x sigmoid(u), and its derivative.
__device__ inline Tangent self_gated(float x, float u, float du_dx) {
  const float gate = sigmoid(u);
  const float value = x * gate;
  return {value, value * (1 - gate) * du_dx + gate};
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
  } else if constexpr (kFunction == Activation::sigmoid) {
    const float value = sigmoid(x);
    return {value, value * (1 - value)};
  } else if constexpr (kFunction == Activation::softplus) {
    return {fmaxf(x, 0) + log1pf(expf(-fabsf(x))), sigmoid(x)};
  } else {
    const float value = tanhf(x);
    return {value, 1 - value * value};
  }
}

}  // namespace sennit::cuda

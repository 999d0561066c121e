// The gradient norm and the update, both over flat state.
#include "device/cuda/kernels/common.cuh"

namespace sennit::cuda {
namespace {

constexpr int N = kPack<float>;

__global__ void __launch_bounds__(kThreads)
    sum_packs(Matrix<float> x, Packs<N> packs, bool squared, double* parts) {
  double sum = 0;
  for (int64_t index = thread_index(); index < packs.size(); index += gridDim.x * kThreads) {
    const Pack<N> at = packs[index];
    const Floats<N> xs = at.get(x);
    sum += at.sum([&](int i) { return squared ? xs[i] * xs[i] : xs[i]; });
  }
  sum = join_block(sum, Plus{});
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    add_parts(const double* parts, int64_t count, double* total) {
  double sum = 0;
  for (int64_t part = threadIdx.x; part < count; part += kThreads) sum += parts[part];
  sum = join_block(sum, Plus{});
  if (threadIdx.x == 0) *total += sum;
}

Work sum(Binding& call) {
  const auto x = call.input<float>("x");
  const auto y = call.output<double>("y", {1, 1});
  const auto squared = call.attribute<bool>("squared");
  const Packs<N> packs(x);
  const int64_t blocks = std::min<int64_t>(ceil_div(packs.size(), 4 * kThreads), 2048);
  call.reserve(blocks * sizeof(double));
  return [=](const Queue& queue) {
    auto* parts = reinterpret_cast<double*>(queue.workspace);
    launch(queue, blocks, sum_packs, x, packs, squared, parts);
    launch(queue, 1, add_parts, parts, blocks, y.data);
  };
}

template <class T>
Work adamw_from(Binding& call) {
  const auto gradient = call.input<T>("gradient");
  const float* rates = call.input<float>("rates", {1, 3}).data;
  const double* sum_squares = call.input<double>("sum_squares", {1, 1}).data;
  const auto master = call.output<float>("master", like(gradient));
  const auto mean = call.output<float>("mean", like(gradient));
  const auto variance = call.output<float>("variance", like(gradient));
  const auto weights = call.optional_output<BFloat16>("weights", like(gradient));
  const auto fresh1 = static_cast<float>(1 - call.attribute<double>("beta1"));
  const auto fresh2 = static_cast<float>(1 - call.attribute<double>("beta2"));
  const auto kept2 = call.attribute<float>("beta2"), eps = call.attribute<float>("eps");
  const auto weight_decay = call.attribute<float>("weight_decay");
  const auto lr_scale = call.attribute<float>("lr_scale"), clip = call.attribute<float>("clip");
  return for_packs(Packs<N>(master), [=] __device__(Pack<N> at) {
    if (!std::isfinite(*sum_squares)) {
      // The step is skipped, but `weights` may be a staging buffer that has yet to be filled.
      if (weights) at.set(weights, at.get(master));
      return;
    }
    // Many GPUs are slow in fp64, so the root is taken in fp32, in a range that it cannot leave.
    const bool huge = *sum_squares > 0x1p100;
    const float norm = huge ? sqrtf(static_cast<float>(*sum_squares * 0x1p-100)) * 0x1p50F
                            : sqrtf(static_cast<float>(*sum_squares));
    const float scale = clip == 0 ? 1 : fminf(1, clip / (norm + 1e-6F));
    const float rate = rates[0] * lr_scale, decay = 1 - rate * weight_decay;
    const float step = rate / rates[1], correction = 1 / sqrtf(rates[2]);
    const Floats<N> gradients = at.get(gradient);
    Floats<N> m = at.get(mean), v = at.get(variance), w = at.get(master);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = gradients[i] * scale;
      m[i] += (g - m[i]) * fresh1;
      v[i] = g * fresh2 * g + v[i] * kept2;
      w[i] = w[i] * decay - step * (m[i] / (sqrtf(v[i]) * correction + eps));
    }
    at.set(mean, m);
    at.set(variance, v);
    at.set(master, w);
    if (weights) at.set(weights, w);
  });
}

Work adamw(Binding& call) {
  return call.next_input_type() == DType::bf16 ? adamw_from<BFloat16>(call)
                                               : adamw_from<float>(call);
}

constexpr Kernel kKernels[] = {
    {"sum", sum, sum},
    {"adamw", adamw, adamw},
};

}  // namespace

std::span<const Kernel> optimizer_kernels() { return kKernels; }

}  // namespace sennit::cuda

#include "device/cpu/peak.h"

#include <algorithm>
#include <array>
#include <chrono>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/peak.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/seconds.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

/// Of this thread, in the quickest of a few tries, since the system may interrupt any one.
double flops_of_thread() {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int kTries = 8, kRounds = 40'000;
  constexpr int kChains = 12;  // enough to hide the latency of each of a core's units
  const hn::ScalableTag<float> floats;
  volatile float opaque = 0.5F;
  const auto half = hn::Set(floats, opaque);
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::array<hn::Vec<decltype(floats)>, kChains> sums;
    for (auto& sum : sums) sum = hn::Set(floats, opaque);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll kChains
      for (auto& sum : sums) sum = hn::MulAdd(sum, half, half);
    }
    for (const auto& sum : sums) opaque = hn::GetLane(sum) / 2;
    const double seconds = to_seconds(std::chrono::steady_clock::now() - began);
    best = std::max(best, 2.0 * kRounds * kChains * hn::Lanes(floats) / seconds);
  }
  return best;
}

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(flops_of_thread);
double measure_peak_flops(int threads) { return threads * HWY_DYNAMIC_DISPATCH(flops_of_thread)(); }
}  // namespace sennit::cpu
#endif

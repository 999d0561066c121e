#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/target.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/kernel.h"

namespace sennit::cpu::HWY_NAMESPACE {
namespace {

std::string_view name() {
  if (HWY_TARGET == HWY_AVX3) return "AVX-512";
  if (HWY_TARGET == HWY_AVX2) return "AVX2";
  return HWY_TARGET == HWY_NEON ? "Neon" : "baseline";
}

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(name);
std::string_view simd_target() { return HWY_DYNAMIC_DISPATCH(name)(); }
}  // namespace sennit::cpu
#endif

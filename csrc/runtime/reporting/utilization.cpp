#include "runtime/reporting/utilization.h"

#include <string_view>
#include <utility>

#include "device/cpu/host.h"
#include "device/cpu/peak.h"

namespace sennit {
namespace {

/// From NVIDIA's data sheets. The first entry that is part of a GPU's name applies.
constexpr std::pair<std::string_view, double> kTeraflops[] = {
    {"GB200", 2500}, {"B200", 2250}, {"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835},
    {"H100", 989},   {"H200", 989},  {"A100", 312},      {"L40S", 362},
};

}  // namespace

std::optional<double> peak_flops(const Engine& engine, const RunConfig& run) {
  const Target& target = engine.layout().target;
  if (target.dtype != (target.is_host ? DType::f32 : DType::bf16)) return std::nullopt;
  if (target.is_host) {
    const cpu::Options options{run.threads.value_or(0), engine.world.local_size()};
    return cpu::measure_peak_flops(cpu::plan_threads(options, cpu::find_cpus()).threads);
  }
  const std::string description = engine.device().description();
  if (description.find("MIG") != std::string::npos) return std::nullopt;
  for (const auto& [name, teraflops] : kTeraflops) {
    if (description.find(name) != std::string::npos) return teraflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace sennit

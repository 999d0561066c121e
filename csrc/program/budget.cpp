#include "program/budget.h"

namespace sennit {
namespace {

constexpr int kDevice = static_cast<int>(Tier::device), kHost = static_cast<int>(Tier::host),
              kNvme = static_cast<int>(Tier::nvme);

}  // namespace

std::int64_t MemoryBudget::host_bytes_of(const TierBytes& total) const {
  return checked_add(total[kHost], device_is_host ? total[kDevice] : 0);
}

std::optional<Tier> MemoryBudget::lacking(const TierBytes& total) const {
  if (!device_is_host && total[kDevice] > bytes[kDevice]) return Tier::device;
  if (host_bytes_of(total) > bytes[kHost]) return Tier::host;
  if (total[kNvme] > bytes[kNvme]) return Tier::nvme;
  return std::nullopt;
}

bool may_spill(const OffloadConfig& offload) {
  return offload.optimizer != Offload::none && !offload.dir.empty();
}

std::optional<Layout> spill_gradients(const Compiler& compiler, int pipeline_rank,
                                      const Demand& demand, const Config& config,
                                      const MemoryBudget& budget) {
  const auto overflows_host = [&](const Demand& tried) {
    return budget.lacking(tried.total()) == Tier::host;
  };
  if (!may_spill(config.offload) || budget.bytes[kNvme] == 0 || !overflows_host(demand)) {
    return std::nullopt;
  }
  // On the CPU the device's arena may be what overflows, and no spill would mend that.
  if (!budget.fits({demand.total()[kDevice], 0, 0})) return std::nullopt;
  Layout layout = compiler.layout;
  int kept = 0, too_many = static_cast<int>(compiler.groups.all.size());
  while (too_many - kept > 1) {
    const int middle = layout.tiers.first_spilled = (kept + too_many) / 2;
    const Compiler trial(compiler.model, layout, compiler.optimizer, compiler.purpose,
                         compiler.rank_at(pipeline_rank));
    const Demand tried = demand_of(trial, trial.outline(pipeline_rank), config);
    (overflows_host(tried) ? too_many : kept) = middle;
  }
  layout.tiers.first_spilled = kept;
  return layout;
}

}  // namespace sennit

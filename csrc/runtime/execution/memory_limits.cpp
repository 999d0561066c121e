#include "runtime/execution/memory_limits.h"

#include <algorithm>
#include <map>

#include "checkpoint/levels.h"
#include "comm/exchange.h"
#include "core/text.h"
#include "device/cpu/host.h"
#include "planner/nearest_fit.h"

namespace sennit {
namespace {

/// For what compiling and other processes take between a choice and the check that follows it.
constexpr std::int64_t kMarginBytes = kHostSlackBytes / 4;

std::int64_t of(const TierBytes& bytes, Tier tier) { return bytes[static_cast<int>(tier)]; }

std::string shrink_arenas(Known known) {
  return fmt::format(
      "try {}a higher parallel.zero, more ranks, or offload",
      known == Known::all ? "a smaller train.micro_batch, train.recompute=full, " : "");
}

/// For the largest of what a rank wants of the host. `arenas` are the bytes of those that lie
/// there.
std::string relieve_host(const Demand& demand, std::int64_t arenas, Known known) {
  if (demand.checkpoints > std::max(arenas, demand.program)) {
    return fmt::format("drop checkpoint.memory, which takes {}", format_bytes(demand.checkpoints));
  }
  if (demand.program > arenas) {
    return fmt::format("raise train.micro_batch, as the program of so many micro-batches takes {}",
                       format_bytes(demand.program));
  }
  return shrink_arenas(known) + " to nvme";
}

/// Over the ranks of this host.
std::int64_t sum_on_host(World& world, std::int64_t own) {
  const std::vector<std::int64_t> all = all_gather_values(world, own);
  const std::string here = world.host(world.rank());
  std::int64_t sum = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (world.host(rank) == here) sum = checked_add(sum, all[rank]);
  }
  return sum;
}

std::string ranks_here(const World& world) {
  if (world.local_size() == 1) return fmt::format("rank {} needs", world.rank());
  return fmt::format("the {} ranks on {} need", world.local_size(), world.host(world.rank()));
}

std::string describe_libraries(const Demand& demand) {
  const std::int64_t bytes = of(demand.beside_arenas(), Tier::device);
  return bytes == 0 ? "" : fmt::format(" ({} of it for NCCL and workspaces)", format_bytes(bytes));
}

std::int64_t find_leftover_bytes(World& world, const Config& config) {
  if (!config.checkpoint.memory) return 0;
  Places places = locate_run(world, config.job_dir());
  places.memory_dir = kSharedMemory;
  std::int64_t bytes = 0;
  together(world, [&] { bytes = bytes_held(places, Level::memory); });
  return bytes / world.local_size();
}

}  // namespace

MemoryLimits::MemoryLimits(World& world, const Config& config, const Model& model,
                           const Backend& backend)
    : world_(world),
      config_(config),
      model_(model),
      backend_(backend),
      leftover_bytes_(find_leftover_bytes(world, config)) {}

/// This rank's equal share of them.
std::int64_t MemoryLimits::free_host_bytes() const {
  return backend_.device->available(Tier::host) + leftover_bytes_;
}

MemoryLimits::TightestDrive MemoryLimits::tightest_drive() const {
  std::map<std::uint64_t, std::int64_t> directories;  // by volume
  TightestDrive tightest;
  for (const std::string& directory : config_.offload.dir) {
    const Volume volume = volume_of(directory);
    const std::int64_t count = ++directories[volume.id];
    if (tightest.directory.empty() ||
        volume.free_bytes / count < tightest.free_bytes / tightest.directories) {
      tightest = {directory, volume.free_bytes, count};
    }
  }
  return tightest;
}

/// For a rank that may take so much of the host, and so much in each directory of `offload.dir`.
MemoryBudget MemoryLimits::budget(std::int64_t host_bytes, std::int64_t file_bytes) const {
  if (const std::optional<std::int64_t> cap = config_.offload.host_memory) {
    host_bytes = std::min(host_bytes, *cap - cpu::resident_memory());
  }
  return {{backend_.device->available(Tier::device), host_bytes - kHostSlackBytes,
           file_bytes * std::ssize(config_.offload.dir)},
          backend_.target.is_host};
}

MemoryBudget MemoryLimits::equal_share() const {
  const TightestDrive drive = tightest_drive();
  MemoryBudget share =
      budget(free_host_bytes(), drive.free_bytes / drive.directories / world_.local_size());
  share.bytes[static_cast<int>(Tier::host)] -= kMarginBytes;
  return share;
}

void MemoryLimits::refuse_unless_fits(const Demand& demand, Known known) const {
  const MemoryBudget counting{.device_is_host = backend_.target.is_host};
  const std::int64_t directories = std::ssize(config_.offload.dir);
  TierBytes total = demand.total();
  const std::int64_t host_need = checked_add(counting.host_bytes_of(total), kHostSlackBytes);
  const std::int64_t file_need =
      directories == 0 ? 0 : Swap::file_bytes(of(total, Tier::nvme), directories);
  total[static_cast<int>(Tier::nvme)] = file_need * directories;
  const std::int64_t all_host_need = sum_on_host(world_, host_need);
  const std::int64_t all_file_need = sum_on_host(world_, file_need);

  together(world_, [&] {
    // The ranks of a host may differ, so each has what the others leave.
    const std::int64_t host_free = free_host_bytes() * world_.local_size();
    const TightestDrive drive = tightest_drive();
    const std::int64_t file_free =
        drive.free_bytes / drive.directories - (all_file_need - file_need);
    const MemoryBudget left =
        budget(host_free - (all_host_need - host_need), std::max<std::int64_t>(file_free, 0));
    const std::optional<Tier> lacking = left.lacking(total);
    if (!lacking) return;

    const std::string_view what = known == Known::state ? " for its state alone" : "";
    if (lacking == Tier::device) {
      refuse("rank {} needs {} of device memory{}{}, and has {}; {}", world_.rank(),
             format_bytes(of(total, Tier::device)), what, describe_libraries(demand),
             format_bytes(of(left.bytes, Tier::device)), shrink_arenas(known));
    }
    if (lacking == Tier::nvme) {
      refuse("{} {} of disk{} in {}, which has {} free; list more drives in offload.dir",
             ranks_here(world_), format_bytes(all_file_need * drive.directories), what,
             drive.directory, format_bytes(drive.free_bytes));
    }
    const std::string_view on_host =
        known == Known::state ? " for its state and program alone" : "";
    const std::string remedy = relieve_host(demand, counting.host_bytes_of(demand.arenas), known);
    const std::int64_t peak = cpu::resident_memory() + host_need;
    if (const auto cap = config_.offload.host_memory;
        cap && (peak > *cap || all_host_need <= host_free)) {
      refuse("offload.host_memory is {}, but rank {} needs {}{}; raise it, or {}",
             format_bytes(*cap), world_.rank(), format_bytes(peak), on_host, remedy);
    }
    refuse("{} {} of host memory{}, and {} is free; {}", ranks_here(world_),
           format_bytes(all_host_need), on_host, format_bytes(host_free), remedy);
  });
}

/// The end of a refusal, if the job trains and another layout would fit on its ranks.
std::string MemoryLimits::suggest_layout() const {
  if (std::ranges::all_of(model_.parameters, &Parameter::frozen)) return {};
  const std::optional<planner::Overrides> nearest = planner::nearest_fit(
      {model_, config_, world_.size()}, backend_.target, world_.local_size(), equal_share());
  if (!nearest) return {};
  std::string text = "\nThe nearest layout that fits:";
  for (const std::string& setting : *nearest) text += ' ' + setting;
  return text;
}

bool MemoryLimits::admit(const Demand& demand) const {
  try {
    refuse_unless_fits(demand, Known::all);
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

void MemoryLimits::require(const Demand& demand, Known known) const {
  try {
    refuse_unless_fits(demand, known);
  } catch (const Refusal& refusal) {
    together(world_, [&] {
      if (world_.rank() == 0) refuse("{}{}", refusal.what(), suggest_layout());
    });
  }
}

Communicators MemoryLimits::connect(const Demand& demand, const ProcessGroups& groups) const {
  if (demand.nccl == 0) return sennit::connect(backend_, groups);
  const Device& device = *backend_.device;
  const std::int64_t before = device.available(Tier::device);
  Communicators communicators = sennit::connect(backend_, groups);
  together(world_, [&] {
    const std::int64_t has = device.available(Tier::device),
                       needs = of(demand.total(), Tier::device) - demand.nccl;
    if (needs <= has) return;
    refuse(
        "rank {} needs {} of device memory, and NCCL has left {}: it took {}, where {} was "
        "planned; lower NCCL_MAX_NCHANNELS or NCCL_BUFFSIZE, or {}",
        world_.rank(), format_bytes(needs), format_bytes(has), format_bytes(before - has),
        format_bytes(demand.nccl), shrink_arenas(Known::all));
  });
  return communicators;
}

}  // namespace sennit

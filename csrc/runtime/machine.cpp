#include "runtime/machine.h"

#include <algorithm>

#include "core/progress.h"
#include "core/text.h"

namespace sennit {

Machine::Machine(World& world, Backend& backend, std::span<const Program> programs)
    : device_(*backend.device) {
  // Every rank measures before any allocates, as ranks of one host draw on the same memory.
  std::array<std::int64_t, 2> bytes{};
  together(world, [&] {
    for (const Tier tier : {Tier::device, Tier::host}) {
      std::int64_t& needed = bytes[static_cast<int>(tier)];
      for (const Program& program : programs) {
        needed = std::max(needed, program.arena_bytes[static_cast<int>(tier)]);
      }
      if (const std::int64_t room = device_.available(tier); needed > room) {
        refuse(
            "rank {} needs {} of {} memory and has {}; try a smaller train.micro_batch, "
            "train.recompute=full, a higher parallel.zero, or more ranks",
            world.rank(), format_bytes(needed), tier == Tier::device ? "device" : "host",
            format_bytes(room));
      }
    }
  });
  together(world, [&] {
    for (const Tier tier : {Tier::device, Tier::host}) {
      arenas_[static_cast<int>(tier)] = device_.allocate(tier, bytes[static_cast<int>(tier)]);
    }
  });

  for (const Program& program : programs) {
    for (const Channel& channel : program.streams) lanes_[channel];
  }
  // The map's order is one that all ranks share, so no two wait for each other in different teams.
  for (auto& [channel, lane] : lanes_) {
    lane.stream = device_.make_stream();
    if (!channel.ranks.empty()) lane.communicator = backend.connect(channel.ranks);
  }
  compute_ = lane(programs.front().streams[kComputeStream]).stream.get();
}

void Machine::upload(const Buffer& to, std::int64_t offset,
                     std::span<const std::byte> bytes) const {
  compute_->copy(address(to) + offset, bytes.data(), std::ssize(bytes));
  compute_->synchronize();
  ++host_progress;
}

void Machine::download(const Buffer& from, std::int64_t offset, std::span<std::byte> bytes) const {
  compute_->copy(bytes.data(), address(from) + offset, std::ssize(bytes));
  compute_->synchronize();
  ++host_progress;
}

}  // namespace sennit

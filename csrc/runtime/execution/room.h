#pragma once

#include "runtime/execution/machine.h"

namespace sennit {

/// What decides how much memory and disk a job may take.
struct Room {
  World& world;
  const Config& config;
  const Model& model;
  const Backend& backend;
};

/// Whether arenas of these sizes, on each rank of this host, would stay within its memory and
/// `offload.host_memory`. `saved_bytes` is the rank's part of a checkpoint.
bool fits_host(const Room& room, const Footprint& arenas, std::int64_t saved_bytes);

/// Refuses, with both numbers, arenas that the device, the cap, the host or the drives cannot hold,
/// and names the nearest layout that they can.
/// Called by every rank, before any of them allocates. `what` is "" for all that a rank needs.
void check_room(const Room& room, const Footprint& arenas, std::int64_t saved_bytes,
                std::string_view what);

}  // namespace sennit

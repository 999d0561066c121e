#pragma once

#include "program/demand.h"
#include "runtime/execution/machine.h"

namespace sennit {

/// What decides how much memory and disk a job may take.
struct Room {
  World& world;
  const Config& config;
  const Model& model;
  const Backend& backend;
};

/// Whether such a demand, of each rank on this host, would stay within its memory and
/// `offload.host_memory`.
bool fits_host(const Room& room, const Demand& demand);

/// How much of a rank's needs is known.
enum class Part : std::uint8_t { state, all };

/// Refuses, with both numbers, a demand that the device, the cap, the host or the drives cannot
/// meet, and names the nearest layout that they can. Called by every rank, before any allocates.
void check_room(const Room& room, const Demand& demand, Part part);

}  // namespace sennit

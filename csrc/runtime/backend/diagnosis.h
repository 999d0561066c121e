#pragma once

#include <string>
#include <vector>

#include "comm/world.h"
#include "device/cpu/host.h"

namespace sennit {

struct Seat {
  std::string host;
  cpu::Cpus cpus;
};

/// What is wrong with how the launcher bound the ranks, whose seats these are; empty if nothing.
std::string judge_binding(const std::vector<Seat>& seats);
/// The same for this job. Called by every rank.
std::string check_binding(World& world);

/// The core's part of `sennit doctor`: the MPI library, each rank's device and CPUs, and an
/// all-reduce of device memory. Called by every rank, and whole on rank 0.
std::string diagnose(World& world);

}  // namespace sennit

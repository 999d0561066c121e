#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "device/cpu/cpu_device.h"

// What the operating system grants this process. `root` is where /proc and /sys lie.
namespace sennit::cpu {

/// Zeroed pages, huge where the system has them.
Memory map_pages(std::int64_t bytes);

/// MemAvailable, or what the tightest control group above this process has left if that is less.
std::int64_t available_memory(const std::string& root = "");

/// What this process has in memory now.
std::int64_t resident_memory();

/// The CPUs that the control groups' quotas pay for, rounded up, and at most `cpus`.
int cpus_within_quota(int cpus, const std::string& root = "");

struct Cpus {
  std::vector<int> mask;  ///< those that this rank may run on
  int host = 0;           ///< how many the ranks of this host have between them
};

Cpus find_cpus();

struct ThreadPlan {
  int threads = 1;
  std::string warning;  ///< empty unless threads outnumber the CPUs that they run on
};

ThreadPlan plan_threads(const Options& options, const Cpus& cpus);

}  // namespace sennit::cpu

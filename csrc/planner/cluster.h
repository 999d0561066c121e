#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.h"
#include "core/attention_route.h"

// A cluster file, as plain values. docs/planning.md has the keys. Bandwidths are bytes a second.
namespace sennit::planner {

/// Of the kernels whose names match. What is left at 0 is the device's own.
struct KernelSpeed {
  std::string match;
  double tflops = 0;
  std::int64_t bandwidth = 0;
  /// For each side of the work, the length at which it takes as long again as it would if long.
  std::array<double, 3> half{};
  int tile = 1;                       ///< each side is rounded up to a multiple
  std::optional<std::int64_t> up_to;  ///< only for launches of at most so many bytes
};

/// One rank's speed in one precision and, on a CPU, with so many threads while all cores are busy.
struct Speed {
  Precision precision = Precision::automatic;
  int threads = 1;
  double peak_tflops = 0;
  std::int64_t bandwidth = 0;
  double launch_us = 0;
  std::vector<KernelSpeed> kernels;
};

enum class Processor : std::uint8_t { cpu, cuda };

struct DeviceSpec {
  Processor kind = Processor::cpu;
  std::int64_t memory = 0;  ///< free before a rank connects; a CPU has the node's instead
  std::vector<Speed> speeds;
  double spread = 0;  ///< the standard deviation of the devices' times, as a share of the mean
  int architecture = kPlannedArchitecture;
};

struct NodeSpec {
  std::int64_t memory = 0;
  int cores = 0;
  std::optional<int> ranks;    ///< without it, all ranks share one node
  std::int64_t bandwidth = 0;  ///< of the host's memory, for kernels that are offloaded to it
};

struct Link {
  std::int64_t bandwidth = 0;
  std::optional<std::int64_t> sum_bandwidth;  ///< for reductions, where that is less
  double latency_us = 0;
};

struct Links {
  Link host;                    ///< each rank's, between its device and the host's memory
  std::optional<Link> node;     ///< each rank's, to the others of its node
  std::optional<Link> network;  ///< each node's, which its ranks share
  std::optional<Link> storage;  ///< each node's, to the file system in which islands meet
};

/// Each node's, which its ranks share.
struct Drives {
  std::int64_t capacity = 0, read = 0, write = 0;
};

struct Cluster {
  std::string source;  ///< for messages
  DeviceSpec device;
  NodeSpec node;
  Links links;
  std::optional<Drives> nvme;

  bool is_cpu() const { return device.kind == Processor::cpu; }
  /// Of a job of `ranks`, how many share a node.
  int ranks_a_node(int ranks) const { return std::min(ranks, node.ranks.value_or(ranks)); }
};

/// One Refusal names every problem.
Cluster parse_cluster(std::string_view yaml, const std::string& source);

/// The same machine with every link and drive half as fast, as a shared or badly set up one may be.
Cluster with_slow_links(Cluster cluster);

}  // namespace sennit::planner

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sennit {

class World;

/// The fastest first. The first two are node levels: each node has its own part of a step.
enum class Level : std::uint8_t { memory, local, shared };

inline constexpr std::array kLevels = {Level::memory, Level::local, Level::shared};
inline constexpr std::array kNodeLevels = {Level::memory, Level::local};

constexpr std::string_view name_of(Level level) {
  constexpr std::string_view kNames[] = {"memory", "local", "shared"};
  return kNames[static_cast<int>(level)];
}

/// SENNIT_NODE, or else the host's name.
std::string node_name();

/// Where one node finds a run's checkpoints. A level that has no directory is not looked at.
struct Places {
  std::string run_dir;
  std::optional<std::string> memory_dir, local_dir;  ///< in which {node} stands for `node`
  std::string node = node_name();

  /// The directory that is this user's, run's and node's alone. Each job that saves to the level
  /// has a directory within it, which is laid out like a run's.
  std::optional<std::string> root(Level level) const;
  /// The names in the root, if there is one and it is this user's.
  std::vector<std::string> jobs(Level level) const;
};

inline constexpr const char* kSharedMemory = "/dev/shm";

/// The job's ranks by node. Each node's first rank leads it, and tends its directories.
class Nodes {
 public:
  /// Called by every rank.
  Nodes(World& world, const std::string& own_name);

  int count() const { return static_cast<int>(ranks_.size()); }
  int node_of(int rank) const { return node_of_[rank]; }
  const std::vector<int>& ranks_of(int node) const { return ranks_[node]; }
  int leader_of(int node) const { return ranks_[node].front(); }
  bool leads(int rank) const { return leader_of(node_of(rank)) == rank; }

 private:
  std::vector<int> node_of_;
  std::vector<std::vector<int>> ranks_;
};

/// Gives back this node's shared memory.
void release_memory(const Places& places);

}  // namespace sennit

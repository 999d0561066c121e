#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/resume.h"

namespace sennit {

/// Runs `work` on every rank, and tells all of them of the damage that the lowest met, if any did.
std::string damage_met(World& world, const std::function<void()>& work);

/// Loads a step of a node level, of which each node may hold any part, or none. Each node puts
/// together the files that its ranks need, in a directory that lasts as long as the load: links to
/// those it has, and copies of the others from nodes that have them.
class Assembly {
 public:
  /// `root` is this node's, and `job` is the directory within it that may have the step.
  Assembly(World& world, const Nodes& nodes, const std::string& root, const std::string& job,
           std::int64_t step);

  /// Called by every rank. Returns the damage that kept the step from loading, if any did.
  std::string load(const Reader& reader);
  /// The files that came from other nodes.
  int fetched() const { return fetched_; }

 private:
  using Names = std::vector<std::string>;

  std::string attempt(const Reader& reader);
  Names own_metadata();
  Names own_shards(const Checkpoint& checkpoint);
  bool passes(const std::function<void()>& check);
  std::vector<Names> by_node(const Names& own);
  std::string provide(const std::vector<Names>& held, const std::vector<Names>& wanted);

  World& world_;
  const Nodes& nodes_;
  const bool leads_;
  const std::int64_t step_;
  const std::string root_, job_, view_;
  bool careful_ = false;  ///< whether files are verified before they are offered
  Names faults_;          ///< what that found on this node
  int fetched_ = 0;
};

}  // namespace sennit

#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/levels.h"

// What one node can see of a run's checkpoints.
namespace sennit {

class Lineage;

struct StoredStep {
  std::int64_t step = 0;
  Level level = Level::shared;
  std::string job;  ///< of a node level

  /// In the order in which a resume tries them: the newest, and of those the fastest, first.
  friend bool operator<(const StoredStep& a, const StoredStep& b) {
    return std::tie(b.step, a.level, a.job) < std::tie(a.step, b.level, b.job);
  }
};

/// The committed steps of a level that belong to the run.
std::vector<StoredStep> stored_steps(const Places& places, Level level, const Lineage& lineage);

struct StepReport {
  std::int64_t step = 0;
  std::string level, path;
  std::int64_t bytes = 0;
  int shards_here = 0, shards = 0;
  bool is_milestone = false;
  std::vector<std::string> faults;
};

/// Of every level. Manifests are always checked, and with `verify` so is every other byte.
std::vector<StepReport> inspect_steps(const Places& places, bool verify);

}  // namespace sennit

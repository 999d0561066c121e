#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/levels.h"
#include "checkpoint/piece_index.h"
#include "checkpoint/shard.h"
#include "checkpoint/steps.h"

namespace sennit {

/// What is the same in every save of a job.
struct Catalog {
  /// Called by every rank. Fails unless all ranks' pieces together cover each slot once. The
  /// parameters that are `left_out` are listed too, but have no slots.
  Catalog(World& world, ParameterShapes shapes, std::span<const Piece> pieces,
          const ParameterShapes& left_out = {});

  ParameterShapes shapes;
  ShardLayout layout;
  std::vector<std::int64_t> has_shard;  ///< by rank
  PieceIndex index;                     ///< rank 0's; node levels give its contents to each leader
};

/// One level, as one rank sees it.
struct Destination {
  Level level = Level::shared;
  Places places;
  std::string run_dir;  ///< the run's, or the job's within a node level's root; through the fence
  bool leads = false;   ///< whether this rank tends that directory
  Retention retention;
  std::vector<std::pair<int, int>> replicas;  ///< this rank's pairs of `plan_replicas`
};

/// Each rank's partners, on the next `replicas` nodes, in an order that lets many send at once.
std::vector<std::pair<int, int>> plan_replicas(const Nodes& nodes, int replicas);

/// A save failed for a cause that may pass, such as an I/O error or a full disk.
class FailedSave : public Error {
 public:
  using Error::Error;
};

/// Writes and syncs this rank's shard at `path`, and returns where its table lies.
using WriteShard = std::function<FileExtent(const std::string& path)>;

/// Every rank writes its shard and runs `prepare`; the step is then committed, and older ones are
/// removed. A failure on any rank throws on all of them, and leaves the older steps whole. A
/// removal is no such failure: the rank that met it returns its message, and the next save tries
/// again.
std::string commit_step(World& world, const Destination& to, const Catalog& catalog,
                        const RunRecord& record, const WriteShard& write_shard,
                        const std::function<void()>& prepare);

}  // namespace sennit

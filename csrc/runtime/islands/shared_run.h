#pragma once

#include <optional>
#include <string>

#include "runtime/islands/anchor.h"
#include "runtime/islands/terms.h"

namespace sennit {

/// One island's view of what all share: the log of rounds, and the anchor, which is stored every
/// few rounds and otherwise follows from the changes since. Members are called by every rank.
class SharedRun {
 public:
  /// Begins the run at the engine's weights, unless an island has begun it, and comes to the newest
  /// anchor. `record` is the island's own, which outlives it. Files are drafted in `scratch`.
  SharedRun(Engine& engine, const Config& config, Terms terms, const RunRecord& record,
            std::string scratch);

  const MeetingPlace& place() const { return place_; }
  const Anchor& anchor() const { return anchor_; }
  /// The one that made the anchor. Round 0 has all islands.
  const Membership& last_round() const { return last_round_; }
  /// The round after it, if that ends at `step`, without its members.
  Membership next_round(std::int64_t step) const { return {anchor_.round() + 1, step, checksum_}; }

  /// Takes the next round's outer step. If its changes could not be read, a stored anchor has to
  /// stand in, which may be a later one.
  void advance(const DecidedRound& next);
  /// Through all rounds that are decided.
  void catch_up();

  /// A round's first member stores its anchor every few rounds.
  void store_if_due();
  /// Unless this anchor or a later one is stored.
  void store();

 private:
  std::optional<std::int64_t> newest_stored_step() const;
  /// The newest that is stored, if it is of a later step than `after`.
  bool load(std::int64_t after);
  std::int64_t round_of(const Checkpoint& stored) const;
  void tidy_up() const;

  World& world_;
  const Engine& engine_;
  const Config& config_;
  const Terms terms_;
  const RunRecord& record_;
  const std::string scratch_;
  MeetingPlace place_;
  Anchor anchor_;
  std::uint64_t checksum_ = 0;
  Membership last_round_;
};

}  // namespace sennit

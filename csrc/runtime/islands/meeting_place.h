#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "runtime/islands/membership.h"

// The directory in which islands meet; docs/checkpoint-format.md has its files. All that appears
// there is made elsewhere, and is then linked or renamed into place, which only one island can win.
// So an island may die or freeze at any point.
namespace sennit {

class World;

/// One rank of an island alone calls what looks into the directory, or changes it.
class MeetingPlace {
 public:
  explicit MeetingPlace(std::string directory) : directory_(std::move(directory)) {}

  const std::string& directory() const { return directory_; }

  /// The number of the last round that is decided, or 0.
  std::int64_t newest_round() const;
  std::string round_path(std::int64_t number) const;
  /// Unless another island has decided it. The file is drafted in `scratch`.
  void decide(const Membership& round, const std::string& scratch) const;

  /// Asks the others to wait for the island in that round.
  void announce(std::int64_t number, int island) const;
  struct Attendance {
    std::set<int> announced, finished;
  };
  /// A change from another anchor, or to another step, does not count.
  Attendance attendance(const Membership& round) const;

  std::string change_path(const Membership& round, int island) const;
  /// Moves a whole change into place, unless an earlier job of the island has, or it is too late.
  void publish_change(const std::string& draft, const Membership& round, int island) const;
  void remove_changes_before(std::int64_t number) const;

  std::optional<std::int64_t> newest_anchor_step() const;
  /// Moves a committed step into place, unless another island has.
  void publish_anchor(const std::string& draft, std::int64_t step) const;

 private:
  std::string changes_of(std::int64_t number) const;

  std::string directory_;
};

/// Called by every rank of an island, and each gets what rank 0 finds.
std::int64_t newest_round(World& world, const MeetingPlace& place);
Membership read_round(World& world, const MeetingPlace& place, std::int64_t number);

}  // namespace sennit

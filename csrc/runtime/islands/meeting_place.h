#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

// The directory in which islands meet; docs/checkpoint-format.md has its files. All that appears
// there is made elsewhere, and is then linked or renamed into place, which only one island can win.
// So an island may die or freeze at any point.
namespace sennit {

/// An island's part in a round.
struct Contribution {
  int island = 0;
  std::int64_t tokens = 0;  ///< that counted in its loss
  /// The step after which it took the anchor whole and began its optimizer afresh, if it did.
  std::optional<std::int64_t> joined_at;

  friend bool operator==(const Contribution&, const Contribution&) = default;
};

struct Membership {
  std::int64_t number = 0;
  std::int64_t step = 0;              ///< its last
  std::uint64_t anchor = 0;           ///< the checksum of the one that it began from
  std::vector<Contribution> members;  ///< in the order of their indices

  const Contribution* find(int island) const;
};

std::string encode_round(const Membership& round);
/// Throws Damage, or a plain Refusal for a newer format. Either names `path`.
Membership decode_round(const std::string& text, const std::string& path);

/// One rank of an island alone calls what looks into the directory, or changes it.
class MeetingPlace {
 public:
  explicit MeetingPlace(std::string directory) : directory_(std::move(directory)) {}

  const std::string& directory() const { return directory_; }

  /// The number of the last round that is decided, or 0.
  std::int64_t newest_round() const;
  std::string round_path(std::int64_t number) const;
  std::string read_round(std::int64_t number) const;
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

}  // namespace sennit

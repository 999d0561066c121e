#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Who had which part in a round, and how that is written in a round's file and in an island's
// checkpoints. docs/checkpoint-format.md has both.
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

/// Where an island stands in the rounds.
struct IslandState {
  std::int64_t taken_up = -1;             ///< the round whose anchor the weights have taken up
  Contribution current;                   ///< to the round in training
  std::optional<Contribution> published;  ///< to the round before, until that is taken up
  std::int64_t published_at = 0;
};

std::string encode_island_state(const IslandState& state);
IslandState decode_island_state(const std::string& text, int island);

}  // namespace sennit

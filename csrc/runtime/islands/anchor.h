#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/execution/parameters.h"
#include "runtime/islands/change.h"
#include "runtime/islands/meeting_place.h"

namespace sennit {

/// Values for each of an anchor's boxes.
using BoxValues = std::vector<std::vector<float>>;

/// Over a round's members, by their tokens.
struct MeanChange {
  BoxValues weights;
  RouterBiases biases;          ///< the biases themselves, which take no outer step
  std::int64_t bytes_read = 0;  ///< of the other islands' changes, by all ranks
};

/// A round that is decided, with all that its outer step needs.
struct DecidedRound {
  Membership membership;
  std::optional<MeanChange> mean;
  std::string damage;  ///< why there is no mean
};

/// The weights that the islands share, with their outer momentum. Each rank keeps `Share::read` of
/// the trained ones on the host. Their bits follow from the changes alone, under any layout and on
/// any processor. Every member that takes no `World` is called by every rank of the engine's.
class Anchor {
 public:
  /// That of round 0: the engine's weights.
  explicit Anchor(Engine& engine);

  std::int64_t round() const { return round_; }
  std::int64_t step() const { return step_; }
  /// Of the weights and the momentum.
  std::uint64_t checksum() const;

  /// The anchor less the engine's weights. Fails if that is not finite.
  ChangeWriter change(Compression compression) const;
  /// The engine's.
  RouterBiases local_biases() const;
  /// The round after this anchor's, once it is decided. Any thread may call it, while the anchor
  /// stays as it is.
  DecidedRound read_next_round(World& world, const MeetingPlace& place, int own_island) const;
  /// SGD with Nesterov's momentum.
  void take_outer_step(const Membership& round, const MeanChange& mean,
                       const IslandsConfig& islands);
  /// The engine's weights become the anchor's, but for the share `kept` of their own.
  void hand_over(float kept) const;

  /// Commits it as an ordinary checkpoint of `directory`, with the rest of `record`.
  void store(const std::string& directory, RunRecord record) const;
  /// This rank's part alone. The engine gets the frozen weights.
  void load(const Checkpoint& stored, std::int64_t round);

 private:
  std::vector<Holding> trained(Share share) const;
  /// Of any box within this rank's.
  std::vector<float> cut(const BoxValues& values, const Piece& piece) const;
  MeanChange read_mean(World& world, const MeetingPlace& place, const Membership& round,
                       int own_island) const;

  Engine& engine_;
  std::vector<Holding> boxes_;
  std::map<std::string, std::vector<std::size_t>> boxes_of_;  // by parameter
  BoxValues weights_, momentum_;
  RouterBiases biases_;
  std::int64_t round_ = 0, step_ = 0;
};

}  // namespace sennit

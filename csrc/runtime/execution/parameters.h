#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/execution/engine.h"

// A rank's state, seen as boxes of the model's logical parameters, and by the names of the slots
// that their groups declare. Nothing here depends on the layout but which boxes a rank has.
namespace sennit {

static_assert(slot_names::weight == kWeightSlot);

/// The saved slots of any group, besides the weights.
std::vector<std::string_view> optimizer_slots(const Engine& engine);

/// Refuses a name that no group has.
void require_slot(const Engine& engine, std::string_view slot);

/// A box that lies row after row in one of this rank's stores, from the group's element `first`.
struct Holding {
  Piece piece;
  const Parameter* parameter = nullptr;
  Store store;
  Store narrowed;  ///< for master weights, the copy that routines read
  std::int64_t first = 0;
};

enum class Share : std::uint8_t {
  held,   ///< all that this rank updates
  read,   ///< a part of that: over the replicas of its shard, each element once
  owned,  ///< a part of that: over all ranks, each element once
};

/// None is larger than a few MiB. Groups without the slot have none.
std::vector<Holding> holdings(const Engine& engine, std::string_view slot, Share share);

/// Of the parameters that checkpoints keep in that way.
ParameterShapes shapes_of(const Engine& engine, Saved saved);

/// The pieces whose values a snapshot gives, in its order.
std::vector<Piece> saved_pieces(const Engine& engine);

/// The holding's values, row after row.
std::vector<float> fetch(Engine& engine, const Holding& holding);

/// The opposite.
void replace(Engine& engine, const Holding& holding, std::span<const float> values);

using PieceSource = std::function<void(const Piece&, std::span<float>)>;

/// The same, but it may have nothing for a parameter, and says whether it had.
using PartialSource = std::function<bool(const Piece&, std::span<float>)>;

/// Fills this rank's share of a slot. `source` is asked for one box at a time.
void load(Engine& engine, std::string_view slot, const PieceSource& source,
          Share share = Share::held);

/// Once every rank has loaded `Share::read` of a slot, gives each the rest of what it holds.
/// Called by every rank.
void gather_from_replicas(Engine& engine, std::string_view slot);

/// Draws initial weights, each a function of the seed, its parameter's name and its position.
PieceSource initial_weights(const Engine& engine, std::uint64_t seed);

/// Loads `Share::read` of the weights, and the routers' biases. What is not `given` is drawn.
void load_first_weights(Engine& engine, const PartialSource& given, std::uint64_t seed);

/// Replaces a parameter's weights wherever this rank holds them. Called by every rank.
void set_weights(Engine& engine, const Parameter& parameter, std::span<const float> whole);

/// A whole parameter's slot, on every rank. Called by every rank.
std::vector<float> gather(Engine& engine, const Parameter& parameter, std::string_view slot);

}  // namespace sennit

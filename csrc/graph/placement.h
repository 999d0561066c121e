#pragma once

#include <cstdint>
#include <optional>

#include "core/box.h"
#include "graph/model.h"

namespace sennit {

/// How a value lies across the tensor ranks.
struct Placement {
  enum class Kind : std::uint8_t {
    replicated,  ///< each rank has the whole value, and its whole gradient
    shared,      ///< each rank has the whole value, and a term of its gradient
    partial,     ///< each rank has a term of the value, and its whole gradient
    split,       ///< ranks have parts; those with copies of one part have terms of its gradient
  };

  Kind kind = Kind::replicated;
  Axis axis = Axis::rows;
  int parts = 1;

  static constexpr Placement split(Axis axis, int parts) { return {Kind::split, axis, parts}; }
  constexpr bool splits(Axis along) const { return kind == Kind::split && axis == along; }
  friend bool operator==(const Placement&, const Placement&) = default;
};

inline constexpr Placement kReplicated{Placement::Kind::replicated};
inline constexpr Placement kShared{Placement::Kind::shared};
inline constexpr Placement kPartial{Placement::Kind::partial};

/// One rank's place on the tensor axis of the mesh.
struct TensorAxis {
  int size = 1, rank = 0;
  bool sequence = false;  ///< sequence parallelism; never with one rank

  /// Where activations lie between the split products, and between blocks.
  Placement resting() const { return sequence ? Placement::split(Axis::rows, size) : kReplicated; }
  /// Where weights lie that are not split.
  Placement whole() const { return sequence ? kShared : kReplicated; }
  Placement place(const std::optional<Split>& split) const;

  /// This rank's part of a value.
  Box box(const Shape& logical, Placement placement) const;
  /// The neighbouring ranks that hold the same elements, this one included.
  int copies(Placement placement) const { return size / placement.parts; }
};

/// Refuses a number of tensor ranks that the model's weights cannot be cut for, listing those that
/// can.
void check_tensor_size(const Model& model, int size);

}  // namespace sennit

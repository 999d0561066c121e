#pragma once

#include <vector>

#include "core/box.h"
#include "graph/phases.h"

namespace sennit {

/// A matrix with memory of its own, or a slot's.
struct Storage {
  Shape shape;
  Slot slot;
};

struct Location {
  int storage = -1;
  Box box;
};

/// A block as kernels and collectives alone, with a place for each value.
struct Aliased {
  std::array<std::vector<Node>, 3> phases;
  std::vector<Storage> storages;
  std::vector<Location> locations;  ///< by value
};

/// Lets values share memory: a slice lies in its source, the parts of a concatenation in the whole,
/// a result over an input that is dead, a term of a weight's gradient in that gradient, and an
/// output in its slot. A copy is made only where that cannot be done.
Aliased alias_values(const Differentiated& block, const Phases& phases);

}  // namespace sennit

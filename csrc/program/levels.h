#pragma once

#include "core/box.h"
#include "core/mesh.h"

namespace sennit {

/// A process group as so many ranks within each of so many nodes. Its collectives then go in two
/// levels, and only 1 / `within` of a value crosses between nodes for each rank.
///
/// The ranks of a node divide a value among them, and each one's part is divided again among the
/// nodes. So each level is one collective, in place. For two nodes of two ranks:
///
///     the value      |0|2|1|3|     the rank that ends with each quarter
///     within nodes   |0,2|1,3|
struct Levels {
  int within = 1, across = 1;

  /// `index` is the rank's own in the whole group.
  Range node_part(Range whole, int index) const { return cut(whole, within, index % within); }
  Range own_part(Range whole, int index) const {
    return cut(node_part(whole, index), across, index / within);
  }

 private:
  static Range cut(Range whole, int parts, int index) {
    const Range part = part_of(whole.size(), parts, index);
    return {whole.begin + part.begin, whole.begin + part.end};
  }
};

/// Of the groups along some axes, where nodes have `node_ranks` neighbouring ranks, or all if that
/// is 0. Where nodes cut the groups unevenly, `within` is as many ranks as always stay together.
Levels levels_along(const Mesh& mesh, MeshAxes axes, int node_ranks);

}  // namespace sennit

#include "program/levels.h"

#include <numeric>

namespace sennit {

Levels levels_along(const Mesh& mesh, MeshAxes axes, int node_ranks) {
  if (node_ranks == 0 || mesh.size() <= node_ranks) return {mesh.size(axes)};
  int within = 1;
  for (auto axis = kMeshAxes.rbegin(); axis != kMeshAxes.rend(); ++axis) {
    const int size = mesh.size(*axis);
    if (!axes.contains(*axis) || size == 1) continue;
    const int apart = mesh.rank_at(0, *axis, 1);
    const int together = node_ranks % apart == 0 ? std::gcd(size, node_ranks / apart) : 1;
    within *= together;
    if (together < size) break;
  }
  return {within, mesh.size(axes) / within};
}

}  // namespace sennit

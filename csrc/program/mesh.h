#pragma once

#include <vector>

namespace sennit {

struct Coordinates {
  int pipeline = 0, data = 0, tensor = 0;
};

/// Tensor ranks, which talk most, are neighbours; pipeline ranks, which talk least, lie far apart.
struct Mesh {
  int pipeline = 1, data = 1, tensor = 1;

  int size() const { return pipeline * data * tensor; }
  int rank_at(Coordinates at) const { return (at.pipeline * data + at.data) * tensor + at.tensor; }
  Coordinates locate(int rank) const {
    return {rank / tensor / data, rank / tensor % data, rank % tensor};
  }

  /// The `count` ranks, `step` apart along one axis, among which `at` lies.
  std::vector<int> team(Coordinates at, int Coordinates::*axis, int count, int step = 1) const {
    std::vector<int> ranks;
    ranks.reserve(count);
    for (at.*axis -= at.*axis / step % count * step; ranks.size() < count; at.*axis += step) {
      ranks.push_back(rank_at(at));
    }
    return ranks;
  }
};

}  // namespace sennit

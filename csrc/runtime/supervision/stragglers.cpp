#include "runtime/supervision/stragglers.h"

#include <algorithm>

#include "core/notice.h"

namespace sennit {
namespace {

Laggards::Rule a_fifth_above_the_median(int peers) {
  return {.peers = peers, .usual_place = (peers - 1) / 2, .tolerance = 0.2};
}

}  // namespace

Stragglers::Stragglers(Mesh mesh)
    : laggards_(mesh.size(), a_fifth_above_the_median(mesh.size(kStageAxes))),
      times_(mesh.size()) {}

void Stragglers::compare(World& world, std::int64_t step, std::chrono::nanoseconds compute) {
  std::ranges::fill(times_, 0);
  times_[world.rank()] = compute.count();
  world.sum(times_);
  if (world.rank() != 0) return;
  for (const auto& [rank, own, usual] : laggards_.find(times_)) {
    notify(
        "warning: rank {} (host {}) is slow: it computed for {:.0f} ms in step {}, "
        "where its peers took {:.0f} ms, and has lagged since step {}",
        rank, world.host(rank), own.count(), step, usual.count(), Laggards::first_step(step));
  }
}

}  // namespace sennit

#include "runtime/supervision/slow_links.h"

#include <algorithm>
#include <set>
#include <string>

#include "core/arithmetic.h"
#include "core/notice.h"

namespace sennit {
namespace {

constexpr std::int64_t kProbeMiB = 4;

/// Empty for fewer than three hosts, which have no two links to compare.
std::vector<int> ring_of(const World& world) {
  std::vector<int> ring;
  std::set<std::string> hosts;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts.insert(world.host(rank)).second) ring.push_back(rank);
  }
  if (ring.size() < 3) ring.clear();
  return ring;
}

/// A slow host has two links, which of three are the majority, so the median will not do. Links
/// that cross more switches may well take twice as long.
Laggards::Rule four_times_the_lower_third(int links) {
  return {.peers = links, .usual_place = (links - 1) / 3, .tolerance = 3};
}

}  // namespace

SlowLinks::SlowLinks(World& world)
    : world_(world),
      ring_(ring_of(world)),
      laggards_(static_cast<int>(ring_.size()),
                four_times_the_lower_third(static_cast<int>(ring_.size()))),
      times_(ring_.size()) {}

std::int64_t SlowLinks::swap_with(int rank) {
  const std::string message(kProbeMiB * kMiB, '\0');
  world_.exchange({}, rank, rank);  // so that no wait for the other end is timed
  const auto start = std::chrono::steady_clock::now();
  world_.exchange(message, rank, rank);
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

void SlowLinks::probe(std::int64_t step) {
  if (!laggards_.samples(step)) return;
  const std::int64_t hosts = std::ssize(ring_);
  const auto member = [&](std::int64_t place) { return ring_[(place + hosts) % hosts]; };

  std::ranges::fill(times_, 0);
  if (const auto place = std::ranges::find(ring_, world_.rank()) - ring_.begin(); place < hosts) {
    // Even hosts turn to the next one first, and odd ones to the one before, so that they pair up.
    if (place % 2 == 1) swap_with(member(place - 1));
    times_[place] = swap_with(member(place + 1));
    if (place % 2 == 0) swap_with(member(place - 1));
  }
  world_.sum(times_);
  if (world_.rank() != 0) return;
  for (const auto& [place, own, usual] : laggards_.find(times_)) {
    notify(
        "warning: the link between hosts {} and {} is slow: {} MiB took {:.1f} ms "
        "after step {}, where others took {:.1f} ms, and it has lagged since step {}",
        world_.host(member(place)), world_.host(member(place + 1)), kProbeMiB, own.count(), step,
        usual.count(), Laggards::first_step(step));
  }
}

}  // namespace sennit

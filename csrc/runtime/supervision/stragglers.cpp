#include "runtime/supervision/stragglers.h"

#include <fmt/core.h>

#include <algorithm>

namespace sennit {
namespace {

using namespace std::chrono_literals;

/// Less than this, or than a fifth, may be the operating system's jitter.
constexpr std::chrono::nanoseconds kLeastExcess = 10ms;

double milliseconds(std::chrono::nanoseconds time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

}  // namespace

Stragglers::Stragglers(Mesh mesh)
    : peers_(mesh.data * mesh.tensor),
      times_(mesh.size()),
      sorted_(peers_),
      streaks_(mesh.size()) {}

void Stragglers::compare(World& world, std::int64_t step, std::chrono::nanoseconds compute) {
  std::ranges::fill(times_, 0);
  times_[world.rank()] = compute.count();
  world.sum(times_);
  if (world.rank() != 0) return;
  for (const auto& [rank, own, usual] : find(times_)) {
    fmt::print(stderr,
               "sennit: warning: rank {} (host {}) is slow: it computed for {:.0f} ms in step {}, "
               "where its peers took {:.0f} ms, and has lagged since step {}\n",
               rank, world.host(rank), milliseconds(own), step, milliseconds(usual),
               step - std::int64_t{kSamplesInARow - 1} * kStepsPerSample);
  }
}

std::vector<Stragglers::Finding> Stragglers::find(std::span<const std::int64_t> times) {
  std::vector<Finding> findings;
  for (int first = 0; first < std::ssize(times); first += peers_) {
    std::ranges::copy(times.subspan(first, peers_), sorted_.begin());
    const auto median = sorted_.begin() + (peers_ - 1) / 2;
    std::ranges::nth_element(sorted_, median);
    const std::chrono::nanoseconds usual(*median);
    for (int rank = first; rank < first + peers_; ++rank) {
      const std::chrono::nanoseconds own(times[rank]);
      streaks_[rank] = own - usual > std::max(kLeastExcess, usual / 5) ? streaks_[rank] + 1 : 0;
      if (streaks_[rank] == kSamplesInARow) findings.push_back({rank, own, usual});
    }
  }
  return findings;
}

}  // namespace sennit

#include "planner/choice.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace sennit::planner {

std::pair<int, int> complexity(const Job& job, const Settings& settings) {
  // By how much each adds that can go wrong: an axis has its own traffic, and offload also depends
  // on the host's memory, cores and drives.
  constexpr int kOption = 1, kAxis = 2, kOffload = 3;
  const Residency& residency = settings.residency;
  int features = 0;
  for (const bool is_used :
       {settings.recompute != Recompute::none, settings.schedule != "1f1b", residency.zero > 1,
        residency.zero > 0 && residency.shards != settings.data(job)}) {
    if (is_used) features += kOption;
  }
  for (const int size : {settings.tensor, settings.pipeline, settings.context, settings.expert}) {
    if (size > 1) features += kAxis;
  }
  for (const Offload tier : {residency.optimizer, residency.parameters, residency.activations}) {
    if (tier != Offload::none) features += kOffload + (tier == Offload::nvme ? kOption : 0);
  }
  return {features, settings.virtual_stages};
}

Thresholds thresholds_of(std::span<const TimedLayout> layouts) {
  const double slow =
      kRobust * std::ranges::min(layouts, {}, &TimedLayout::slow_seconds).slow_seconds;
  double fastest = std::numeric_limits<double>::infinity();
  for (const TimedLayout& layout : layouts) {
    if (layout.slow_seconds <= slow) fastest = std::min(fastest, layout.seconds);
  }
  return {kTie * fastest, slow};
}

TimedLayout choose(const Job& job, std::span<const TimedLayout> layouts) {
  const Thresholds thresholds = thresholds_of(layouts);
  return std::ranges::min(layouts, {}, [&](const TimedLayout& it) {
    return std::tuple(!thresholds.admit(it.seconds, it.slow_seconds), complexity(job, it.settings),
                      it.seconds + it.slow_seconds);
  });
}

}  // namespace sennit::planner

#include "planner/choice.h"

#include <algorithm>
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

TimedLayout choose(const Job& job, std::span<const TimedLayout> layouts) {
  const double fastest = std::ranges::min(layouts, {}, &TimedLayout::mean_seconds).mean_seconds();
  return std::ranges::min(layouts, {}, [&](const TimedLayout& it) {
    const double seconds = it.mean_seconds();
    return std::tuple(seconds > kTie * fastest, complexity(job, it.settings), seconds);
  });
}

}  // namespace sennit::planner

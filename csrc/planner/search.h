#pragma once

#include <vector>

#include "planner/overrides.h"
#include "planner/prediction.h"

namespace sennit::planner {

struct Found {
  Overrides overrides;  ///< the whole layout, wherever it is neither the job's nor the default
  Prediction prediction;
  double slow_seconds = 0;  ///< of a step, if every link were half as fast
};

/// At most `count` layouts that fit and leave the `fixed` keys alone. The first is the one to run,
/// and the others follow from the fastest. The job's own layout need not be possible.
std::vector<Found> search(const Job& job, const Cluster& cluster, int count,
                          const KeyNames& fixed = {});

}  // namespace sennit::planner

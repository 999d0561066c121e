#pragma once

#include "planner/prediction.h"

// Settings whose worth only another simulation of the whole job can tell.
namespace sennit::planner {

struct EarlyShare {
  double share = 0, step_seconds = 0;
};

/// The `offload.early_share` that fits and makes the job fastest. It is the job's own, with the
/// `seconds` that this takes, unless another is clearly better.
EarlyShare best_early_share(const Job& job, const Cluster& cluster, double seconds,
                            bool needs_headroom = false);

/// Adds advice where early updates would pay, and where FP8 does not.
void compare_alternatives(const Job& job, const Cluster& cluster, Prediction& prediction);

}  // namespace sennit::planner

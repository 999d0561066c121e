#pragma once

#include <vector>

#include "runtime/execution/engine.h"
#include "runtime/reporting/metrics.h"

namespace sennit {

/// `log.parameter_norms_every`: of each parameter that is trained, after the last step's update.
/// Called by every rank, and empty off rank 0.
std::vector<ParameterNorms> measure_norms(Engine& engine);

}  // namespace sennit

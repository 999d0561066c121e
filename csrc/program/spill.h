#pragma once

#include <functional>

#include "program/demand.h"

namespace sennit {

/// The compiler's layout, with the gradients of as few groups on NVMe as make the rank's program
/// fit, or of all if none does. Ranks may differ in this, as it changes no transfer among them.
Layout spill_gradients(const Compiler& compiler, int pipeline_rank,
                       const CheckpointConfig& checkpoint,
                       const std::function<bool(const Demand&)>& fits);

}  // namespace sennit

#pragma once

#include <cstdint>

#include "runtime/execution/engine.h"

namespace sennit {

/// `debug.check_finite`. Called by every rank after a training step, and fails on all of them if a
/// kernel gave a value that is not finite. Such values spread, so it names the earliest kernel.
void check_finite(Engine& engine, std::int64_t step);

}  // namespace sennit

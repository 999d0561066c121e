#pragma once

#include <optional>

#include "runtime/execution/engine.h"

namespace sennit {

/// The FLOP/s to which MFU holds one rank: a known GPU's published rate in dense bf16, or what a
/// CPU's cores can do in fp32. There is none for a run in another precision.
std::optional<double> peak_flops(const Engine& engine, const RunConfig& run);

}  // namespace sennit

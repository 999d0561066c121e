#pragma once

#include <vector>

#include "runtime/execution/engine.h"

namespace sennit {

/// Runs the loaded batch, and gives every rank what the last block made of it: a row for each token
/// of the global batch, in their order. Called by every rank.
std::vector<float> run_for_output(Engine& engine, Purpose purpose);

}  // namespace sennit

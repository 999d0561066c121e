#pragma once

#include <string>

#include "runtime/engine.h"

namespace sennit {

/// The start-up summary: the model, the device, the mesh, the stages, and the memory of the fullest
/// rank by category. Called by every rank; the text is rank 0's.
std::string summarize(const Engine& engine);

}  // namespace sennit

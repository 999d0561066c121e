#pragma once

#include <string>
#include <string_view>

#include "runtime/execution/engine.h"

namespace sennit {

/// A line of the summary. A title may be empty.
std::string summary_line(std::string_view title, std::string_view text);

/// The start-up summary: the model, the device, the mesh, the stages, and the memory of the fullest
/// rank by category. Called by every rank; the text is rank 0's.
std::string summarize(const Engine& engine);

}  // namespace sennit

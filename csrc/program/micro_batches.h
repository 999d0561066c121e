#pragma once

#include <string_view>

#include "program/layout.h"

// How a step's batch is cut into micro-batches. layout.h declares what others ask of that.
namespace sennit {

/// Sets the micro-batch and the schedule of a layout that has its mesh.
void resolve_micro_batches(const Model& model, const Config& config, std::string_view table,
                           Layout& layout);

}  // namespace sennit

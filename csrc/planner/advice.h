#pragma once

#include <string>
#include <vector>

#include "planner/prices.h"
#include "program/compiler.h"

namespace sennit::planner {

/// What in the model's shape or its layout wastes the hardware: a sentence each, with its remedy.
/// A remedy is always a change that this job can still make.
std::vector<std::string> advise(const Config& config, const Compiler& compiler, Prices& prices,
                                double bubble_fraction);

}  // namespace sennit::planner

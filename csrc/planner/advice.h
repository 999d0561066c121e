#pragma once

#include <string>
#include <vector>

#include "planner/prices.h"
#include "program/compiler.h"

namespace sennit::planner {

/// What in the model's shape or its layout wastes the hardware: a sentence each, with its remedy.
std::vector<std::string> advise(const Compiler& compiler, Prices& prices, double bubble_fraction);

}  // namespace sennit::planner

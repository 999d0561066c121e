#pragma once

#include "graph/graph.h"

namespace sennit {

/// Has each dispatch of a traced graph take its tokens to the experts in two halves.
Graph halve_dispatches(const Graph& traced);

}  // namespace sennit

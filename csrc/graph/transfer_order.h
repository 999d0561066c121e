#pragma once

#include <vector>

#include "graph/graph.h"

namespace sennit {

/// Reorders one phase's nodes, so that as much compute as may runs beside each collective.
/// First it numbers the collectives, by the attribute `serial`, so that ranks can compare orders.
void order_transfers(Graph& graph, std::vector<int>& phase);

}  // namespace sennit

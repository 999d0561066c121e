#pragma once

#include <vector>

#include "graph/graph.h"

namespace sennit {

/// Weight slots that have to lie end to end in memory. A graph reads them all through the first.
using WeightRun = std::vector<int>;

/// Makes one product of those that share an input (q, k and v; gate and up), and notes the weights
/// that it joins in `runs`. Weights join only others of their family, and family -1 joins none.
Graph fuse_products(const Graph& graph, const std::vector<int>& families,
                    std::vector<WeightRun>& runs);

/// Moves a gate's multiplication into its activation, and a residual add into the norm after it.
Graph fuse_neighbours(const Graph& graph);

/// Takes the last linear layer and the losses after it `rows` rows at a time, so that whole logits
/// never exist. A graph in which anything after that layer mixes rows is left as it is.
Graph chunk_loss(const Graph& graph, std::int64_t rows);

}  // namespace sennit

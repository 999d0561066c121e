#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace sennit {

/// Lets a sharded graph of one short sequence go on from up to `tokens` earlier ones. Each op that
/// mixes tokens reads a cache, whose shape is added to `caches`. The rows that are to join that
/// cache at its end become one more output of the graph.
Graph add_caches(const Graph& graph, std::int64_t tokens, Shapes& caches);

}  // namespace sennit

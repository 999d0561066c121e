#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace sennit {

/// Weight slots that have to lie end to end in memory. A graph reads them all through the first.
using WeightRun = std::vector<int>;

/// Joined weights are stored and differentiated as one, so they have to be alike in all of this.
struct FusionKey {
  bool is_split = false, is_frozen = false;
  /// An uneven part would shift what is joined to it, and copies have to lie alike on all ranks.
  bool is_uneven = false;
  std::string_view update_rule = {};
  bool is_fp8 = false;
  /// Set where gradients travel in blocks with one scale, which has to be the same for all copies.
  int parts = 0;

  friend bool operator==(const FusionKey&, const FusionKey&) = default;
};

/// By weight slot. A weight without a key joins no other.
using FusionKeys = std::vector<std::optional<FusionKey>>;

/// Makes one matmul of those that share an input (q, k and v; gate and up), and notes the weights
/// that it joins in `runs`.
Graph fuse_matmuls(const Graph& graph, const FusionKeys& keys, std::vector<WeightRun>& runs);

/// Moves a gate's multiplication into its activation, and a residual add into the norm after it.
Graph fuse_neighbours(const Graph& graph);

/// Makes one rotary of two that turn alike (q and k), where their inputs can lie side by side
/// without a copy.
Graph fuse_rotaries(const Graph& graph);

/// Moves an add that no norm has taken, such as a block's last, into the linear layer before it.
Graph fuse_residuals(const Graph& graph);

}  // namespace sennit

// Takes a rank's tokens to their experts in two halves, so that one half travels while the experts
// work on the other. `order_transfers` sees to that order, in the backward pass too.
//
//     rows = dispatch(x, ids)               first = dispatch(x, ids), of half of the tokens
//     made = grouped_linear(rows, w)   ->   second = dispatch(x, ids), of the others
//     y = combine(made, gates)              y = combine(grouped_linear(first, w), gates,
//                                                       grouped_linear(second, w))

#include "graph/expert_overlap.h"

#include <array>

#include "graph/ops.h"

namespace sennit {

Graph halve_dispatches(const Graph& traced) {
  constexpr int kPieces = 2;
  Rewrite rewrite(traced);
  std::vector<std::array<ValueId, kPieces>> halves(traced.values.size());  // of routed values
  const auto add = [&](const Node& node, int piece) {
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) {
      input = is_routed(traced.shape(input)) ? halves[input][piece] : rewrite(input);
    }
    Attributes attributes = node.attributes;
    if (node.op == &ops::dispatch) {
      attributes = attributes.with("site", kPieces * attributes.get("site") + piece)
                       .with("piece", piece)
                       .with("pieces", kPieces);
    }
    if (node.op == &ops::combine) inputs.push_back(halves[node.inputs[0]][1]);
    rewrite.to.provenance = node.provenance;
    return rewrite.to.apply(*node.op, std::move(inputs), std::move(attributes));
  };
  for (const Node& node : traced.nodes) {
    if (node.op == &ops::combine) {
      rewrite.replace(node.outputs[0], add(node, 0));
    } else if (!node.outputs.empty() && is_routed(traced.shape(node.outputs[0]))) {
      halves[node.outputs[0]] = {add(node, 0), add(node, 1)};
    } else {
      rewrite.copy(node);
    }
  }
  return std::move(rewrite).finish();
}

}  // namespace sennit

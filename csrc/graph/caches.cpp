// Gives the ops that mix tokens what they need of earlier ones, for decoding (a KV cache):
//
//     o = attention(q, k, v)    ->    o = attention(q, concat(cache 0, k), concat(cache 1, v))
//                                     output k, v
//
// The newest rows of a cache are its last. The batch's positions say how many tokens came before,
// and so the document mask hides the rest of a cache, whatever it holds.

#include "graph/caches.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "graph/ops.h"

namespace sennit {

Graph add_caches(const Graph& graph, std::int64_t tokens, Shapes& caches) {
  Rewrite rewrite(graph);
  Graph& to = rewrite.to;
  std::vector<ValueId> updates;
  const auto new_cache = [&](ValueId like, std::int64_t rows) {
    caches.push_back({to.shape(like).dtype, rows, to.shape(like).cols});
    return to.read({Slot::Kind::cache, static_cast<int>(caches.size()) - 1}, caches.back());
  };
  const auto put_earlier_rows_before = [&](ValueId& x, std::int64_t rows) {
    updates.push_back(x);
    x = to.apply(ops::concat, {new_cache(x, rows), x}, {{"dim", Dim::rows}});
  };

  for (const Node& node : graph.nodes) {
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) input = rewrite(input);
    Attributes attributes = node.attributes;
    to.provenance = node.provenance;
    if (node.op == &ops::attention) {
      const std::int64_t window = attributes.get("window");
      const std::int64_t rows = window > 0 ? std::min(window, tokens) : tokens;
      put_earlier_rows_before(inputs[1], rows);
      put_earlier_rows_before(inputs[2], rows);
      attributes = attributes.with("query_offset", rows);
    } else if (node.op == &ops::causal_conv) {
      const std::int64_t taps = to.shape(inputs[1]).cols;
      put_earlier_rows_before(inputs[0], taps);
      attributes = attributes.with("history", taps);
    } else if (node.op == &ops::delta_rule) {
      inputs.push_back(new_cache(inputs[2], attributes.get("head_dim")));
    }
    const std::vector<ValueId> made = to.add(*node.op, std::move(inputs), std::move(attributes));
    if (node.op == &ops::delta_rule) updates.push_back(made.back());
    rewrite.replace(node.outputs, made);
  }
  Graph decoding = std::move(rewrite).finish();
  decoding.outputs.insert(decoding.outputs.end(), updates.begin(), updates.end());
  return decoding;
}

}  // namespace sennit

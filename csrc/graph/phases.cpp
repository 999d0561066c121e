// Sorts a block's nodes into its three routines, and makes again what is not kept. With
// `train.recompute=selective` and a split backward pass:
//
//     h = norm(x), y = linear(h, w), dh, dw, dx    ->    F: h = norm(x), y = linear(h, w)
//                                                        B: dh, dx
//                                                        W: h = norm(x), dw

#include "graph/phases.h"

#include <algorithm>
#include <utility>

namespace sennit {
namespace {

/// Marks the nodes that make `value`, near and far.
void mark_makers(const Graph& graph, ValueId value, std::vector<bool>& marked) {
  const int node = value == kNone ? -1 : graph.values[value].producer;
  if (node < 0 || marked[node]) return;
  marked[node] = true;
  for (const ValueId input : graph.nodes[node].inputs) mark_makers(graph, input, marked);
}

Phases assign_phases(const Differentiated& block, bool split) {
  const Graph& graph = block.graph;
  const int nodes = static_cast<int>(graph.nodes.size());
  std::vector<bool> for_inputs(nodes);
  for (const ValueId gradient : block.input_gradients) mark_makers(graph, gradient, for_inputs);
  std::vector<bool> waiting = live_nodes(block);

  Phases phases;
  const auto run = [&](const auto& self, int node, Phase phase) -> void {
    if (node < 0 || !waiting[node]) return;
    waiting[node] = false;
    for (const ValueId input : graph.nodes[node].inputs) {
      if (input != kNone) self(self, graph.values[input].producer, phase);
    }
    phases[index_of(phase)].push_back(node);
  };
  const auto chunk_of = [&](int node) { return graph.nodes[node].provenance.chunk; };
  const int forward = static_cast<int>(block.forward_nodes);
  std::vector<int> chunk_ends;
  for (int node = 0; node < forward; ++node) {
    if (chunk_of(node) < 0) continue;
    chunk_ends.resize(chunk_of(node) + 1);
    chunk_ends.back() = node;
  }
  for (int node = 0; node < forward; ++node) {
    run(run, node, Phase::forward);
    if (chunk_of(node) < 0 || chunk_ends[chunk_of(node)] != node) continue;
    for (int later = forward; later < nodes; ++later) {
      if (chunk_of(later) == chunk_of(node)) run(run, later, Phase::forward);
    }
  }
  for (int node = forward; node < nodes; ++node) {
    // A round that overflows, and a chunk's second pass, keep nothing, and so cannot wait for W.
    const Provenance& origin = graph.nodes[node].provenance;
    const bool keeps_nothing = origin.round.overflows() || origin.in_two_passes;
    if (!split || for_inputs[node] || keeps_nothing) run(run, node, Phase::backward);
  }
  for (int node = forward; node < nodes; ++node) run(run, node, Phase::weight);
  return phases;
}

/// Makes forward values again, each just before the first backward node that needs it.
class Recomputation {
 public:
  Recomputation(Differentiated& block, Keep keep)
      : graph_(block.graph),
        forward_nodes_(block.forward_nodes),
        keep_(keep),
        remade_(graph_.values.size(), kNone) {}

  std::vector<int> apply(const std::vector<int>& phase) {
    // What was too large to keep from F is so from B too, unless all is made again anyway.
    if (keep_ != Keep::inputs) {
      forget([](const Node& maker) { return maker.op->recomputed == Op::Recomputed::always; });
    }
    int round = -1;
    for (const int node : phase) {
      if (const int own = graph_.nodes[node].provenance.round.index;
          std::exchange(round, own) != own) {
        forget([](const Node& maker) { return maker.provenance.round.overflows(); });
      }
      std::vector<ValueId> inputs = available(graph_.nodes[node].inputs);
      graph_.nodes[node].inputs = std::move(inputs);
      order_.push_back(node);
    }
    return std::exchange(order_, {});
  }

 private:
  /// The values of such nodes are made once more by whatever needs them next.
  void forget(bool (*applies)(const Node& maker)) {
    for (ValueId& value : remade_) {
      if (value != kNone && applies(graph_.nodes[graph_.values[value].producer])) value = kNone;
    }
  }

  bool kept(ValueId value) const {
    const int producer = value == kNone ? -1 : graph_.values[value].producer;
    if (producer < 0 || producer >= forward_nodes_) return true;
    const Node& node = graph_.nodes[producer];
    if (node.op->kind == Op::Kind::layout && node.op != &ops::concat) return kept(node.inputs[0]);
    if (node.op->recomputed == Op::Recomputed::never) return true;
    if (node.provenance.in_two_passes) return graph_.shape(value).cols == 1;
    if (node.op->recomputed == Op::Recomputed::always || keep_ == Keep::inputs ||
        node.provenance.round.overflows()) {
      return false;
    }
    return keep_ == Keep::all || node.op->recomputed == Op::Recomputed::in_full;
  }

  std::vector<ValueId> available(std::vector<ValueId> values) {
    for (ValueId& value : values) {
      if (kept(value)) continue;
      if (remade_[value] == kNone) remake(Node(graph_.nodes[graph_.values[value].producer]));
      value = remade_[value];
    }
    return values;
  }

  void remake(const Node& node) {
    std::vector<ValueId> inputs = available(node.inputs);
    graph_.provenance = node.provenance;
    order_.push_back(static_cast<int>(graph_.nodes.size()));
    const std::vector<ValueId> made = graph_.add(*node.op, std::move(inputs), node.attributes);
    for (std::size_t i = 0; i < made.size(); ++i) {
      if (made[i] != kNone) remade_[node.outputs[i]] = made[i];
    }
  }

  Graph& graph_;
  std::size_t forward_nodes_;
  Keep keep_;
  std::vector<ValueId> remade_;
  std::vector<int> order_;
};

}  // namespace

std::vector<bool> live_nodes(const Differentiated& block) {
  const Graph& graph = block.graph;
  std::vector<bool> live(graph.nodes.size());
  for (const ValueId gradient : block.input_gradients) mark_makers(graph, gradient, live);
  for (const ValueId output : graph.outputs) mark_makers(graph, output, live);
  for (std::size_t node = 0; node < live.size(); ++node) {
    if (graph.nodes[node].op != &ops::accumulate) continue;
    live[node] = true;
    mark_makers(graph, graph.nodes[node].inputs[0], live);
  }
  return live;
}

Phases order_phases(Differentiated& block, Keep keep, bool split) {
  Phases phases = assign_phases(block, split);
  Recomputation recomputation(block, keep);
  for (const Phase phase : {Phase::backward, Phase::weight}) {
    phases[index_of(phase)] = recomputation.apply(phases[index_of(phase)]);
  }
  return phases;
}

}  // namespace sennit

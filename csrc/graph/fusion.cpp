#include "graph/fusion.h"

#include <algorithm>
#include <map>
#include <optional>

#include "core/arithmetic.h"
#include "core/box.h"
#include "graph/ops.h"

namespace sennit {
namespace {

/// One slot for the `input`-th operands of all the products, joined along `axis`.
ValueId join_weights(const Graph& graph, const std::vector<const Node*>& products, int input,
                     Axis axis, Graph& to, std::vector<WeightRun>& runs) {
  if (products[0]->inputs[input] == kNone) return kNone;
  const Value& first = graph.values[products[0]->inputs[input]];
  Shape shape = first.shape;
  std::int64_t& length = axis == Axis::rows ? shape.rows : shape.cols;
  length = 0;
  WeightRun& run = runs.emplace_back();
  for (const Node* product : products) {
    const Value& weight = graph.values[product->inputs[input]];
    length += extent(weight.shape, axis);
    run.push_back(weight.slot.index);
  }
  return to.read(first.slot, shape);
}

const Node* first_user(const Graph& graph, ValueId value) {
  for (const Node& node : graph.nodes) {
    if (std::count(node.inputs.begin(), node.inputs.end(), value) != 0) return &node;
  }
  return nullptr;
}

bool is_product(const Node& node) {
  return node.op == &ops::linear || node.op == &ops::linear_input_gradient;
}

bool is_row_wise(const Node& node) {
  const bool by_axis = node.op == &ops::slice || node.op == &ops::concat;
  return by_axis ? node.attributes.get<Axis>("axis") == Axis::columns : node.op->row_wise;
}

}  // namespace

Graph fuse_products(const Graph& graph, const std::vector<int>& families,
                    std::vector<WeightRun>& runs) {
  const std::vector<int> uses = graph.use_counts();
  constexpr int kAbsent = -2;
  const auto family = [&](ValueId value) {
    if (value == kNone) return kAbsent;
    const Slot slot = graph.values[value].slot;
    return slot.kind == Slot::Kind::weight && uses[value] == 1 ? families[slot.index] : -1;
  };
  const auto siblings_of = [&](const Node& node) {
    std::vector<const Node*> siblings;
    if (node.op != &ops::linear || family(node.inputs[1]) == -1 || family(node.inputs[2]) == -1) {
      return siblings;
    }
    for (const Node& other : graph.nodes) {
      if (other.op == &ops::linear && other.inputs[0] == node.inputs[0] &&
          family(other.inputs[1]) == family(node.inputs[1]) &&
          family(other.inputs[2]) == family(node.inputs[2])) {
        siblings.push_back(&other);
      }
    }
    return siblings;
  };

  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    const std::vector<const Node*> siblings = siblings_of(node);
    if (siblings.size() < 2) {
      rewrite.copy(node);
    } else if (siblings[0] == &node) {
      Graph& to = rewrite.to;
      to.provenance = node.provenance;
      const ValueId weight = join_weights(graph, siblings, 1, Axis::rows, to, runs);
      const ValueId bias = join_weights(graph, siblings, 2, Axis::columns, to, runs);
      const ValueId all = to.apply(ops::linear, {rewrite(node.inputs[0]), weight, bias});
      std::int64_t begin = 0;
      for (const Node* sibling : siblings) {
        const std::int64_t width = graph.shape(sibling->outputs[0]).cols;
        rewrite.replace(sibling->outputs[0], slice(to, all, Axis::columns, begin, width));
        begin += width;
      }
    }
  }
  return std::move(rewrite).finish();
}

Graph fuse_neighbours(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  const auto same_shapes = [&](const Node& node) {
    return graph.shape(node.inputs[0]) == graph.shape(node.inputs[1]);
  };
  // The add that a norm takes over. It has to come first among the sum's users, as it makes the
  // sum.
  const auto residual_of = [&](const Node& node) -> const Node* {
    const Node* add = node.op == &ops::norm ? graph.made_by(ops::add, node.inputs[0]) : nullptr;
    return add != nullptr && same_shapes(*add) && first_user(graph, node.inputs[0]) == &node
               ? add
               : nullptr;
  };
  // Which input of a multiplication is an activation that nothing else uses.
  const auto activated_side = [&](const Node& node) -> std::optional<int> {
    if (node.op != &ops::multiply || !same_shapes(node)) return {};
    for (const int side : {0, 1}) {
      const ValueId input = node.inputs[side];
      if (graph.made_by(ops::activation, input) != nullptr && uses[input] == 1) return side;
    }
    return {};
  };

  // What the fused nodes leave unused is dropped later, with all other dead nodes.
  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    Node fused = node;
    if (const Node* add = residual_of(node)) {
      fused.inputs = {add->inputs[0], node.inputs[1], node.inputs[2], add->inputs[1]};
      fused.outputs[2] = add->outputs[0];
    } else if (const std::optional<int> side = activated_side(node)) {
      fused = *graph.made_by(ops::activation, node.inputs[*side]);
      fused.inputs[1] = node.inputs[1 - *side];
      fused.outputs = node.outputs;
    }
    rewrite.copy(fused);
  }
  return std::move(rewrite).finish();
}

Graph chunk_loss(const Graph& graph, std::int64_t rows) {
  const auto head = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(),
                                 [](const Node& node) { return node.op == &ops::linear; });
  if (head == graph.nodes.rend()) return graph;
  const std::int64_t tokens = graph.shape(head->outputs[0]).rows;

  // The tail is the head and all that depends on it.
  std::vector<bool> in_tail(graph.values.size());
  const auto from_tail = [&](ValueId value) { return value != kNone && in_tail[value]; };
  std::vector<const Node*> tail, rest;
  for (const Node& node : graph.nodes) {
    const bool follows = std::any_of(node.inputs.begin(), node.inputs.end(), from_tail);
    if (&node != &*head && !follows) {
      rest.push_back(&node);
      continue;
    }
    if (!is_row_wise(node) || (is_product(node) && from_tail(node.inputs[1]))) return graph;
    tail.push_back(&node);
    for (const ValueId output : node.outputs) {
      if (output != kNone) in_tail[output] = true;
    }
  }
  std::map<ValueId, std::vector<Patch>> losses;
  for (const ValueId output : graph.outputs) {
    if (!in_tail[output]) continue;
    if (graph.shape(output).rows != tokens) return graph;
    losses[output] = {};
  }
  if (losses.empty()) return graph;

  Rewrite rewrite(graph);
  for (const Node* node : rest) rewrite.copy(*node);
  const auto chunks = static_cast<int>(ceil_div(tokens, rows));
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Range range = part_of(tokens, chunks, chunk);
    for (const Node* node : tail) {
      rewrite.to.provenance = {node->provenance.line};
      std::vector<ValueId> inputs;
      for (const ValueId input : node->inputs) {
        const bool is_weight = is_product(*node) && !inputs.empty();
        const bool cut = !is_weight && !from_tail(input) && graph.shape(input).rows == tokens;
        inputs.push_back(
            cut ? slice(rewrite.to, rewrite(input), Axis::rows, range.begin, range.size())
                : rewrite(input));
      }
      rewrite.to.provenance.chunk = chunk;
      rewrite.replace(node->outputs, rewrite.to.add(*node->op, inputs, node->attributes));
    }
    for (auto& [loss, parts] : losses) parts.push_back({range.begin, rewrite(loss)});
  }
  rewrite.to.provenance.chunk = -1;
  for (const auto& [loss, parts] : losses) {
    rewrite.replace(loss, assemble(rewrite.to, parts, Axis::rows, tokens));
  }
  return std::move(rewrite).finish();
}

}  // namespace sennit

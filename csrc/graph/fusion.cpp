// Replaces several nodes by one that a single kernel runs:
//
//     g = linear(x, gate), u = linear(x, up)          gu = linear(x, gate and up)
//     h = multiply(activation(g), u)            ->    h = activation(gu's first half, its second)

#include "graph/fusion.h"

#include <algorithm>
#include <optional>

#include "graph/ops.h"

namespace sennit {
namespace {

/// One slot for the `input`-th operands of all the matmuls, joined along `dim`.
ValueId join_weights(const Graph& graph, const std::vector<const Node*>& matmuls, int input,
                     Dim dim, Graph& to, std::vector<WeightRun>& runs) {
  if (matmuls[0]->inputs[input] == kNone) return kNone;
  const Value& first = graph.values[matmuls[0]->inputs[input]];
  Shape shape = first.shape;
  std::int64_t& length = dim == Dim::rows ? shape.rows : shape.cols;
  length = 0;
  WeightRun& run = runs.emplace_back();
  for (const Node* matmul : matmuls) {
    const Value& weight = graph.values[matmul->inputs[input]];
    length += extent(weight.shape, dim);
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

/// The value of which `first` and `second` are neighbouring columns, or kNone.
ValueId source_of_neighbours(const Graph& graph, ValueId first, ValueId second) {
  const Node *a = graph.made_by(ops::slice, first), *b = graph.made_by(ops::slice, second);
  if (a == nullptr || b == nullptr || a->inputs != b->inputs) return kNone;
  const bool by_columns = a->attributes.get<Dim>("dim") == Dim::columns &&
                          b->attributes.get<Dim>("dim") == Dim::columns;
  const std::int64_t end = a->attributes.get("begin") + a->attributes.get("size");
  return by_columns && end == b->attributes.get("begin") ? a->inputs[0] : kNone;
}

}  // namespace

Graph fuse_matmuls(const Graph& graph, const FusionKeys& keys, std::vector<WeightRun>& runs) {
  const std::vector<int> uses = graph.use_counts();
  const auto key_of = [&](ValueId value) -> std::optional<FusionKey> {
    const Slot slot = graph.values[value].slot;
    if (slot.kind != Slot::Kind::weight || uses[value] != 1) return std::nullopt;
    return keys[slot.index];
  };
  // Two biases that are both left out are alike too.
  const auto may_join = [&](ValueId a, ValueId b) {
    if (a == kNone || b == kNone) return a == b;
    return key_of(a) && key_of(a) == key_of(b);
  };
  const auto siblings_of = [&](const Node& node) {
    std::vector<const Node*> siblings;
    if (node.op != &ops::linear) return siblings;
    for (const Node& other : graph.nodes) {
      if (other.op == &ops::linear && other.inputs[0] == node.inputs[0] &&
          may_join(other.inputs[1], node.inputs[1]) && may_join(other.inputs[2], node.inputs[2])) {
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
      const ValueId weight = join_weights(graph, siblings, 1, Dim::rows, to, runs);
      const ValueId bias = join_weights(graph, siblings, 2, Dim::columns, to, runs);
      const ValueId all = to.apply(ops::linear, {rewrite(node.inputs[0]), weight, bias});
      std::int64_t begin = 0;
      for (const Node* sibling : siblings) {
        const std::int64_t width = graph.shape(sibling->outputs[0]).cols;
        rewrite.replace(sibling->outputs[0], slice(to, all, Dim::columns, begin, width));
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

Graph fuse_rotaries(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  // A norm writes wherever it is told to, but a value that is changed in place would be copied.
  const auto can_move = [&](ValueId x) {
    const Node* norm = graph.made_by(ops::norm, x);
    return norm != nullptr && norm->outputs[0] == x && uses[x] == 1;
  };
  const auto joins = [&](const Node& first, const Node& second) {
    if (first.op != &ops::rotary || second.op != &ops::rotary) return false;
    const ValueId a = first.inputs[0], b = second.inputs[0];
    return first.attributes == second.attributes &&
           std::equal(first.inputs.begin() + 1, first.inputs.end(), second.inputs.begin() + 1) &&
           (source_of_neighbours(graph, a, b) != kNone || (can_move(a) && can_move(b)));
  };

  Rewrite rewrite(graph);
  Graph& to = rewrite.to;
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (node + 1 == graph.nodes.end() || !joins(node[0], node[1])) {
      rewrite.copy(*node);
      continue;
    }
    const Node &first = *node, &second = *++node;
    const ValueId a = first.inputs[0], b = second.inputs[0];
    const std::int64_t a_width = graph.shape(a).cols, b_width = graph.shape(b).cols;
    to.provenance = first.provenance;
    const ValueId source = source_of_neighbours(graph, a, b);
    const ValueId both =
        source == kNone
            ? to.apply(ops::concat, {rewrite(a), rewrite(b)}, {{"dim", Dim::columns}})
            : slice(to, rewrite(source), Dim::columns,
                    graph.made_by(ops::slice, a)->attributes.get("begin"), a_width + b_width);
    const ValueId turned = to.apply(
        ops::rotary, {both, rewrite(first.inputs[1]), rewrite(first.inputs[2])}, first.attributes);
    rewrite.replace(first.outputs[0], slice(to, turned, Dim::columns, 0, a_width));
    rewrite.replace(second.outputs[0], slice(to, turned, Dim::columns, a_width, b_width));
  }
  return std::move(rewrite).finish();
}

Graph fuse_residuals(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  // Which input of an add is a linear layer's output that nothing else uses.
  const auto linear_side = [&](const Node& node) -> std::optional<int> {
    if (node.op != &ops::add || graph.shape(node.inputs[0]) != graph.shape(node.inputs[1])) {
      return {};
    }
    for (const int side : {1, 0}) {
      const Node* linear = graph.made_by(ops::linear, node.inputs[side]);
      if (linear != nullptr && uses[node.inputs[side]] == 1) return side;
    }
    return {};
  };

  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    Node fused = node;
    if (const std::optional<int> side = linear_side(node)) {
      fused = *graph.made_by(ops::linear, node.inputs[*side]);
      fused.inputs.push_back(node.inputs[1 - *side]);
      fused.outputs = node.outputs;
      fused.provenance.chunk = node.provenance.chunk;
      fused.provenance.in_two_passes = node.provenance.in_two_passes;
    }
    rewrite.copy(fused);
  }
  return std::move(rewrite).finish();
}

}  // namespace sennit

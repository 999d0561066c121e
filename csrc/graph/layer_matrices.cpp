#include "graph/layer_matrices.h"

#include <algorithm>
#include <set>

namespace sennit {
namespace {

bool reads(const Node& node, ValueId value) { return std::ranges::count(node.inputs, value) > 0; }

/// Into how many equal runs of columns a value is cut, if that is all that becomes of it.
int count_equal_slices(const Graph& graph, ValueId value) {
  const std::int64_t width = graph.shape(value).cols;
  std::set<std::int64_t> begins;
  std::int64_t size = 0;
  for (const Node& user : graph.nodes) {
    if (!reads(user, value)) continue;
    if (user.op == &ops::grouped_bias) return count_equal_slices(graph, user.outputs[0]);
    if (user.op != &ops::slice || user.attributes.get<Dim>("dim") != Dim::columns) return 1;
    if (size == 0) size = user.attributes.get("size");
    if (user.attributes.get("size") != size || user.attributes.get("begin") % size != 0) return 1;
    begins.insert(user.attributes.get("begin"));
  }
  return size * std::ssize(begins) == width ? static_cast<int>(begins.size()) : 1;
}

}  // namespace

std::vector<int> count_layer_matrices(const Model& model) {
  std::vector<int> counts(model.parameters.size());
  std::vector<bool> has_other_use(counts.size());
  for (const Block& block : model.blocks) {
    const Graph& graph = block.graph;
    const bool is_layer = &block != &model.blocks.front() && &block != &model.blocks.back() &&
                          &block != &model.blocks[model.teacher_blocks];
    for (const Node& node : graph.nodes) {
      for (int input = 0; input < node.inputs.size(); ++input) {
        if (node.inputs[input] == kNone || node.op == &ops::detach) continue;
        const Slot slot = graph.values[node.inputs[input]].slot;
        if (slot.kind != Slot::Kind::weight) continue;
        const int id = block.parameters[slot.index];
        const Parameter& parameter = model.parameters[id];
        const bool is_factor = is_layer && input == 1 && parameter.dims.size() == 2;
        if (is_factor && node.op == &ops::grouped_linear) {
          counts[id] = parameter.experts * count_equal_slices(graph, node.outputs[0]);
        } else if (is_factor && (node.op == &ops::linear || node.op == &ops::matmul)) {
          counts[id] = 1;
        } else {
          has_other_use[id] = true;
        }
      }
    }
  }
  for (std::size_t id = 0; id < counts.size(); ++id) {
    if (has_other_use[id]) counts[id] = 0;
  }
  return counts;
}

}  // namespace sennit

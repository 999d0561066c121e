// Cuts one block out of a model, so that its values can be looked at:
//
//     h = norm(input 0)            x = embedding(each token's row in the batch, a constant)
//     output linear(h, w)    ->    h = norm(x)
//                                  output h

#include "graph/isolation.h"

#include <numeric>
#include <utility>

namespace sennit {

Model isolate_block(const Model& model, int block, std::vector<Constant> inputs,
                    const std::vector<ValueId>& wanted) {
  const Block& source = model.blocks[block];
  Model alone = model;
  alone.has_own_loss = false;
  alone.teacher_blocks = 0;
  alone.parameters.clear();
  for (const int id : source.parameters) alone.parameters.push_back(model.parameters[id]);

  Rewrite rewrite(source.graph);
  Graph& graph = rewrite.to;
  const BatchColumn rows = alone.derive_column(DerivedColumn::Kind::row, 0);
  for (ValueId id = 0; id < source.graph.values.size(); ++id) {
    const Slot slot = source.graph.values[id].slot;
    if (slot.kind != Slot::Kind::input) continue;
    const Slot table{Slot::Kind::constant, static_cast<int>(alone.constants.size())};
    const Shape shape = alone.constants.emplace_back(std::move(inputs[slot.index])).shape;
    rewrite.replace(id, graph.apply(ops::embedding, {graph.read(rows), graph.read(table, shape)}));
  }
  for (const Node& node : source.graph.nodes) rewrite.copy(node);
  std::vector<ValueId> parts;
  parts.reserve(wanted.size());
  for (const ValueId value : wanted) parts.push_back(graph.apply(ops::to_fp32, {rewrite(value)}));
  graph.outputs = {graph.apply(ops::concat, parts, {{"dim", Dim::columns}})};

  std::vector<int> parameters(source.parameters.size());
  std::iota(parameters.begin(), parameters.end(), 0);
  alone.blocks = {{source.name, std::move(graph), std::move(parameters), {}, source.routers}};
  return alone;
}

}  // namespace sennit

#include "graph/sharding.h"

#include <utility>

#include "graph/ops.h"

namespace sennit {

using Kind = Placement::Kind;

Sharder::Sharder(const Graph& traced, const std::vector<Placement>& weights,
                 const ShardingOptions& options)
    : options(options), traced_(traced), weights_(weights), placed_(traced.values.size()) {}

void Sharder::shard(const Node& node) {
  node_ = &node;
  graph.provenance = node.provenance;
  precision_ = options.dtype;
  for (const ValueId input : node.inputs) {
    if (!node.op->widens || input == kNone) continue;
    if (graph.shape(find(input).value).dtype == DType::f32) precision_ = DType::f32;
  }
  try {
    node.op->shard(*this);
  } catch (const Refusal& refusal) {
    refuse("{}: {} on {} tensor ranks: {}", node.provenance.line, node.op->name,
           options.tensor.size, refusal.what());
  }
}

Shape Sharder::logical_shape(ValueId traced) const {
  Shape shape = traced_.shape(traced);
  if (shape.rows == kTokens) shape.rows = options.tokens;
  return shape;
}

Placed Sharder::find(ValueId traced) {
  if (traced == kNone) return {};
  const Slot slot = traced_.values[traced].slot;
  if (slot.kind == Slot::Kind::none) return placed_[traced];

  Shape shape = logical_shape(traced);
  Placement placement = options.tensor.whole();
  if (slot.kind == Slot::Kind::input) placement = options.tensor.resting();
  if (slot.kind == Slot::Kind::weight) placement = weights_[slot.index];
  if (slot.kind == Slot::Kind::input || slot.kind == Slot::Kind::weight)
    shape.dtype = options.dtype;
  const Box box = options.tensor.box(shape, placement);
  return {graph.read(slot, {shape.dtype, box.rows.size(), box.cols.size()}), placement};
}

ValueId Sharder::find(ValueId traced, Placement placement) {
  return traced == kNone ? kNone : convert(find(traced), logical_shape(traced), placement);
}

ValueId Sharder::input(int input, Placement placement) {
  const ValueId traced = node_->inputs[input], value = find(traced, placement);
  if (traced == kNone || traced_.shape(traced).dtype == DType::i32) return value;
  const bool is_table = traced_.values[traced].slot.kind == Slot::Kind::constant;
  return is_table ? value : cast(graph, value, precision_);
}

ValueId Sharder::beside(int index, Placement placement) {
  if (placement.kind != Kind::split) return input(index, placement);
  const bool lines_up = extent(logical(index), placement.axis) ==
                        extent(logical_shape(node_->outputs[0]), placement.axis);
  return input(index, lines_up ? placement : kShared);
}

Placement Sharder::summed(int input) {
  if (placement(input) != kPartial) return placement(input);
  // One number a token is not worth scattering, and the loss can be cut into chunks if it is not.
  return logical(input).cols == 1 ? options.tensor.whole() : whole_rows(input);
}

Placement Sharder::whole_rows(int input) {
  const bool per_token = traced_.shape(node_->inputs[input]).rows == kTokens;
  return per_token ? options.tensor.resting() : options.tensor.whole();
}

void Sharder::emit(std::vector<ValueId> inputs, Placement placement, const Attributes& attributes) {
  const std::vector<ValueId> made = graph.add(*node_->op, std::move(inputs), attributes);
  for (std::size_t i = 0; i < made.size(); ++i) {
    if (made[i] != kNone) placed_[node_->outputs[i]] = {made[i], placement};
  }
}

void Sharder::emit(std::vector<ValueId> inputs, Placement placement) {
  emit(std::move(inputs), placement, attributes());
}

ValueId Sharder::convert(Placed from, const Shape& logical, Placement to) {
  if (from.placement == to || options.tensor.size == 1) return from.value;
  // Each conversion is made once, so that its users' gradients are summed before they travel.
  for (const Conversion& known : conversions_) {
    if (known.from == from.value && known.to == to) return known.result;
  }
  const ValueId result = convert(step_toward(from, logical, to), logical, to);
  conversions_.push_back({from.value, to, result});
  return result;
}

/// The ways between placements form a ring: split, partial, replicated, shared, and split again.
/// A value that splits evenly by rows takes a short cut on either side.
Placed Sharder::step_toward(Placed from, const Shape& logical, Placement to) {
  const TensorAxis& tensor = options.tensor;
  const Placement by_rows = Placement::split(Axis::rows, tensor.size);
  const bool even = logical.rows % tensor.size == 0;
  const auto collective = [&](const Op& op) {
    return graph.apply(op, {from.value}, {{"ranks", tensor.size}});
  };
  const auto part = [&](Placement placement) {
    const Box box = tensor.box(logical, placement);
    return placement.axis == Axis::rows ? box.rows : box.cols;
  };

  switch (from.placement.kind) {
    case Kind::split: {
      if (from.placement == by_rows && even && to != kReplicated) {
        return {collective(ops::all_gather), kShared};
      }
      if (from.placement.parts != tensor.size) {
        refuse("its input has {} heads, fewer than the ranks, and cannot be joined again",
               from.placement.parts);
      }
      const Axis axis = from.placement.axis;
      const Patch own{part(from.placement).begin, from.value};
      return {assemble(graph, {own}, axis, extent(logical, axis)), kPartial};
    }
    case Kind::partial:
      if (to == by_rows && even) return {collective(ops::reduce_scatter), to};
      return {collective(ops::all_reduce), kReplicated};
    case Kind::replicated: return {collective(ops::share), kShared};
    case Kind::shared: break;
  }
  expect(to.kind == Kind::split, "a shared value is only ever cut");
  return {slice(graph, from.value, to.axis, part(to).begin, part(to).size()), to};
}

ShardedGraph shard(const Graph& traced, const std::vector<Placement>& weights,
                   const ShardingOptions& options, std::size_t passed) {
  Sharder sharder(traced, weights, options);
  for (const Node& node : traced.nodes) sharder.shard(node);
  std::vector<Placement> placements;
  for (const ValueId output : traced.outputs) {
    const bool rests = placements.size() < passed;
    placements.push_back(rests ? options.tensor.resting() : sharder.find(output).placement);
    const ValueId local = sharder.find(output, placements.back());
    sharder.graph.outputs.push_back(cast(sharder.graph, local, rests ? options.dtype : DType::f32));
  }
  return {std::move(sharder.graph), std::move(placements)};
}

}  // namespace sennit

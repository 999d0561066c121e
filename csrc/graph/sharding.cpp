// Turns the graph that an author traced into one rank's. For an MLP under sequence parallelism:
//
//     h = linear(x, up)           all = all_gather(x) along tensor
//     y = linear(h, down)    ->   h = linear(all, this rank's rows of up)
//                                 terms = linear(h, this rank's columns of down)
//                                 y = reduce_scatter(terms) along tensor

#include "graph/sharding.h"

#include <utility>

#include "graph/ops.h"

namespace sennit {

using Kind = Placement::Kind;

Attributes along(MeshAxis axis, const MeshPlace& place) {
  return {{"axis", axis}, {"ranks", place.axes[axis].size}};
}

Sharder::Sharder(const Graph& traced, const std::vector<Placements>& weights,
                 const ShardingOptions& options)
    : options(options),
      tensor(options.place.tensor()),
      context(options.place.axes[MeshAxis::context]),
      traced_(traced),
      weights_(weights),
      placed_(traced.values.size()) {}

void Sharder::shard(const Node& node) {
  node_ = &node;
  graph.provenance = node.provenance;
  precision_ = node.op->precision == Op::Precision::fp32 ? DType::f32 : options.dtype;
  for (const ValueId input : node.inputs) {
    if (node.op->precision != Op::Precision::widest || input == kNone) continue;
    if (traced_.values[input].slot.kind == Slot::Kind::constant) continue;  // it follows the rest
    if (graph.shape(find(input).value).dtype == DType::f32) precision_ = DType::f32;
  }
  try {
    node.op->shard(*this);
  } catch (const Refusal& refusal) {
    refuse("{}: {} on {} tensor ranks: {}", node.provenance.line, node.op->name, tensor.size,
           refusal.what());
  }
}

Shape Sharder::global_shape(ValueId traced) const {
  Shape shape = traced_.shape(traced);
  if (shape.rows != kTokens) return shape;
  shape.rows = options.tokens;
  for (const MeshAxis axis : kMeshAxes) {
    if (kTokenAxes.contains(axis)) shape.rows *= options.place.axes[axis].size;
  }
  return shape;
}

Shape Sharder::uncut_by_tensor(ValueId traced) const {
  return options.place.local_shape(global_shape(traced), usual(traced, kReplicated));
}

Placements Sharder::usual(ValueId traced, Placement on_tensor) const {
  const bool per_token = traced_.shape(traced).rows == kTokens;
  return (per_token ? options.place.resting() : options.place.whole())
      .with(MeshAxis::tensor, on_tensor);
}

Placed Sharder::find(ValueId traced) {
  if (traced == kNone) return {};
  const Slot slot = traced_.values[traced].slot;
  if (slot.kind == Slot::Kind::none) return placed_[traced];

  Shape shape = global_shape(traced);
  Placements placements = usual(traced, tensor.whole());
  if (slot.kind == Slot::Kind::input) placements = options.place.resting();
  if (slot.kind == Slot::Kind::weight) placements = weights_[slot.index];
  if (slot.kind == Slot::Kind::input || slot.kind == Slot::Kind::weight) {
    shape.dtype = options.dtype;
  }
  return {graph.read(slot, options.place.local_shape(shape, placements)), placements};
}

ValueId Sharder::find(ValueId traced, const Placements& placements) {
  if (traced == kNone) return kNone;
  auto [value, now] = find(traced);
  // An outer axis can join or cut rows only where no inner one has cut them. So the axes that
  // join come first, from the innermost out, and then those that cut, from the outermost in.
  const auto move_along = [&, &value = value, &now = now](MeshAxis axis) {
    const Shape uncut =
        options.place.local_shape(global_shape(traced), now.with(axis, kReplicated));
    value = convert(axis, value, uncut, now[axis], placements[axis]);
    now[axis] = placements[axis];
  };
  for (auto axis = kMeshAxes.rbegin(); axis != kMeshAxes.rend(); ++axis) {
    if (placements[*axis].kind != Kind::split && now[*axis] != placements[*axis]) move_along(*axis);
  }
  for (const MeshAxis axis : kMeshAxes) {
    if (now[axis] != placements[axis]) move_along(axis);
  }
  return value;
}

ValueId Sharder::input(int input, const Placements& placements) {
  const ValueId traced = node_->inputs[input], value = find(traced, placements);
  if (traced == kNone || !is_float(traced_.shape(traced).dtype)) return value;
  return cast(graph, value, precision_);
}

ValueId Sharder::input(int index, Placement placement) {
  return input(index, usual(node_->inputs[index], placement));
}

ValueId Sharder::input(int index, Placement placement, DType dtype) {
  const ValueId traced = node_->inputs[index];
  return cast(graph, find(traced, usual(traced, placement)), dtype);
}

ValueId Sharder::beside(int index, Placement placement) {
  if (placement.kind != Kind::split) return input(index, placement);
  const bool lines_up = extent(logical(index), placement.dim) ==
                        extent(uncut_by_tensor(node_->outputs[0]), placement.dim);
  return input(index, lines_up ? placement : kShared);
}

Placement Sharder::summed(int input) {
  if (placement(input) != kPartial) return placement(input);
  // One number a token is not worth scattering, and the loss can be cut into chunks if it is not.
  return logical(input).cols == 1 ? tensor.whole() : whole_rows(input);
}

Placement Sharder::whole_rows(int input) {
  const bool per_token = traced_.shape(node_->inputs[input]).rows == kTokens;
  return per_token ? tensor.resting() : tensor.whole();
}

void Sharder::emit(std::vector<ValueId> inputs, Placement placement, const Attributes& attributes) {
  const std::vector<ValueId> made = graph.add(*node_->op, std::move(inputs), attributes);
  for (int i = 0; i < made.size(); ++i) {
    if (made[i] != kNone) result(made[i], placement, i);
  }
}

void Sharder::emit(std::vector<ValueId> inputs, Placement placement) {
  emit(std::move(inputs), placement, attributes());
}

void Sharder::result(ValueId value, const Placements& placements, int output) {
  placed_[node_->outputs[output]] = {value, placements};
}

void Sharder::result(ValueId value, Placement placement, int output) {
  result(value, usual(node_->outputs[output], placement), output);
}

ValueId Sharder::convert(MeshAxis axis, ValueId value, const Shape& uncut, Placement from,
                         Placement to) {
  if (from == to || options.place.axes[axis].size == 1) return value;
  // Each conversion is made once, so that its users' gradients are summed before they travel.
  for (const Conversion& known : conversions_) {
    if (known.axis == axis && known.from == value && known.to == to) return known.result;
  }
  const auto [nearer, reached] = step_toward(axis, value, uncut, from, to);
  const ValueId result = convert(axis, nearer, uncut, reached, to);
  conversions_.push_back({axis, value, to, result});
  return result;
}

/// The ways between placements form a ring: split, partial, replicated, shared, and split again.
/// A value that splits evenly by rows takes a short cut on either side.
std::pair<ValueId, Placement> Sharder::step_toward(MeshAxis axis, ValueId value, const Shape& uncut,
                                                   Placement from, Placement to) {
  const AxisPlace& place = options.place.axes[axis];
  const Placement by_rows = Placement::split(Dim::rows, place.size);
  const bool even = uncut.rows % place.size == 0;
  const auto collective = [&](const Op& op) {
    return graph.apply(op, {value}, along(axis, options.place));
  };
  const auto part = [&](Placement placement) {
    const Box box = place.box(uncut, placement);
    return placement.dim == Dim::rows ? box.rows : box.cols;
  };

  switch (from.kind) {
    case Kind::split: {
      if (from == by_rows && even && to != kReplicated) {
        return {collective(ops::all_gather), kShared};
      }
      // The ranks that hold copies of one head each give an equal term of it.
      if (const int copies = place.copies(from); copies > 1) {
        value = graph.apply(ops::affine, {value}, {{"scale", 1.0 / copies}, {"shift", 0}});
      }
      const Patch own{part(from).begin, value};
      return {assemble(graph, {own}, from.dim, extent(uncut, from.dim)), kPartial};
    }
    case Kind::partial:
      if (to == by_rows && even) return {collective(ops::reduce_scatter), to};
      return {collective(ops::all_reduce), kReplicated};
    case Kind::replicated: return {collective(ops::share), kShared};
    case Kind::shared: break;
  }
  expect(to.kind == Kind::split, "a shared value is only ever cut");
  return {slice(graph, value, to.dim, part(to).begin, part(to).size()), to};
}

std::string describe_placement(const Graph& traced, const std::vector<Placements>& weights,
                               const ShardingOptions& options, ValueId value) {
  const int ranks = options.place.tensor().size;
  if (is_routed(traced.shape(value))) return "on the ranks of their experts";
  if (ranks == 1) return "whole";
  Sharder sharder(traced, weights, options);
  for (const Node& node : traced.nodes) sharder.shard(node);
  const Placement placement = sharder.find(value).placements[MeshAxis::tensor];
  if (placement == kPartial) return fmt::format("a partial sum on each of {} tensor ranks", ranks);
  if (placement.kind != Kind::split) return fmt::format("whole on each of {} tensor ranks", ranks);
  return fmt::format("{} split{} over {} tensor ranks",
                     placement.dim == Dim::rows ? "rows" : "columns",
                     placement.parts < ranks ? fmt::format(" in {}", placement.parts) : "", ranks);
}

ShardedGraph shard(const Graph& traced, const std::vector<Placements>& weights,
                   const ShardingOptions& options, std::size_t passed) {
  Sharder sharder(traced, weights, options);
  for (const Node& node : traced.nodes) sharder.shard(node);
  std::vector<Placement> placements;
  for (const ValueId output : traced.outputs) {
    const bool is_passed = placements.size() < passed, rests = is_passed && !options.passes_to_host;
    placements.push_back(rests       ? sharder.tensor.resting()
                         : is_passed ? sharder.tensor.whole()
                                     : sharder.find(output).placements[MeshAxis::tensor]);
    const ValueId local = sharder.find(output, sharder.usual(output, placements.back()));
    sharder.graph.outputs.push_back(cast(sharder.graph, local, rests ? options.dtype : DType::f32));
  }
  return {std::move(sharder.graph), std::move(placements)};
}

}  // namespace sennit

#include "graph/graph.h"

#include <algorithm>
#include <utility>

#include "graph/ops.h"

namespace sennit {
namespace {

/// Dead rows hold anything, so they must reach no sum over the rows, such as a weight's gradient.
void check_routed_rows(const Op& op, const Shapes& in) {
  const auto routed = std::ranges::find_if(in, is_routed);
  if (routed == in.end() || &op == &ops::combine) return;
  const auto is_foreign = [&](const Shape& it) { return is_routed(it) && it.rows != routed->rows; };
  if (std::ranges::any_of(in, is_foreign)) {
    refuse("its inputs are the rows of two calls of nn.dispatch; dispatch their nn.concat instead");
  }
  if (op.on_routed_rows == Op::OnRoutedRows::allowed) return;
  if (op.on_routed_rows == Op::OnRoutedRows::refused) {
    refuse(
        "between nn.dispatch and nn.combine, rows take only nn.grouped_linear, arithmetic, "
        "comparisons, activations, slices and nn.concat");
  }
  for (const Shape& other : in) {
    if (!present(other) || other == *routed) continue;
    refuse(
        "the rows of a dispatch go only with others of its own, equally wide, and not {} with {}",
        to_string(*routed), to_string(other));
  }
}

}  // namespace

std::string to_string(const Shape& shape) {
  if (shape.rows == kTokens) return fmt::format("[tokens, {}]", shape.cols);
  if (is_routed(shape)) return fmt::format("[routed rows, {}]", shape.cols);
  return fmt::format("[{}, {}]", shape.rows, shape.cols);
}

ValueId Graph::read(Slot slot, Shape shape) {
  for (ValueId value = 0; value < values.size(); ++value) {
    if (values[value].slot == slot) return value;
  }
  values.push_back({.shape = shape, .slot = slot});
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::read(BatchColumn column, std::int64_t tokens) {
  return read({Slot::Kind::batch, column.index}, {column.dtype, tokens, 1});
}

ValueId Graph::read_dropout_key() { return read({Slot::Kind::dropout_key}, {DType::i32, 1, 2}); }

std::vector<ValueId> Graph::add(const Op& op, std::vector<ValueId> inputs, Attributes attributes) {
  std::vector<ValueId> made;
  const Shapes in = shapes(inputs);
  check_routed_rows(op, in);
  for (const Shape& result : op.shape(in, attributes)) {
    made.push_back(present(result) ? static_cast<ValueId>(values.size()) : kNone);
    if (present(result)) values.push_back({result, static_cast<int>(nodes.size())});
  }
  nodes.push_back({&op, std::move(inputs), made, std::move(attributes), provenance});
  return made;
}

ValueId Graph::apply(const Op& op, std::vector<ValueId> inputs, Attributes attributes) {
  return add(op, std::move(inputs), std::move(attributes)).front();
}

Shapes Graph::shapes(const std::vector<ValueId>& list) const {
  Shapes found;
  found.reserve(list.size());
  for (const ValueId value : list) found.push_back(shape(value));
  return found;
}

const Node* Graph::made_by(const Op& op, ValueId value) const {
  if (value == kNone || values[value].producer < 0) return nullptr;
  const Node& node = nodes[values[value].producer];
  return node.op == &op ? &node : nullptr;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(values.size());
  for (const Node& node : nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kNone) ++counts[input];
    }
  }
  for (const ValueId output : outputs) ++counts[output];
  return counts;
}

ValueId Rewrite::operator()(ValueId old) {
  if (old == kNone) return kNone;
  if (mapped_[old] == kNone) {
    const Value& value = from_.values[old];
    expect(value.producer < 0, "a value is rewritten before it is used");
    mapped_[old] = to.read(value.slot, value.shape);
  }
  return mapped_[old];
}

void Rewrite::replace(ValueId old, ValueId value) {
  if (old != kNone) mapped_[old] = value;
}

void Rewrite::replace(const std::vector<ValueId>& old, const std::vector<ValueId>& values) {
  for (std::size_t i = 0; i < old.size(); ++i) replace(old[i], values[i]);
}

void Rewrite::copy(const Node& node) {
  std::vector<ValueId> inputs = node.inputs;
  for (ValueId& input : inputs) input = (*this)(input);
  to.provenance = node.provenance;
  replace(node.outputs, to.add(*node.op, std::move(inputs), node.attributes));
}

Graph Rewrite::finish() && {
  for (const ValueId output : from_.outputs) to.outputs.push_back((*this)(output));
  return std::move(to);
}

}  // namespace sennit

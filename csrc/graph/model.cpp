#include "graph/model.h"

#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "core/text.h"

namespace sennit {
namespace {

/// The fewest rows of any table in which the model looks the column up.
std::int64_t smallest_table(const Model& model, BatchColumn column) {
  const Slot ids{Slot::Kind::batch, column.index};
  std::int64_t rows = std::numeric_limits<std::int64_t>::max();
  for (const Block& block : model.blocks) {
    for (const Node& node : block.graph.nodes) {
      if (node.op != &ops::embedding || block.graph.values[node.inputs[0]].slot != ids) continue;
      rows = std::min(rows, block.graph.shape(node.inputs[1]).rows);
    }
  }
  return rows;
}

}  // namespace

BatchColumn Model::add_column(std::string_view name, DType dtype) {
  return batch_columns.emplace_back(
      BatchColumn{static_cast<int>(batch_columns.size()), intern(name), dtype});
}

BatchColumn Model::derive_column(DerivedColumn::Kind kind, int distance) {
  for (const DerivedColumn& known : derived_columns) {
    if (known.kind == kind && known.distance == distance) return known.column;
  }
  derived_columns.push_back({kind, distance, add_column("derived", DType::i32)});
  return derived_columns.back().column;
}

BatchColumn Model::name_column(std::string_view name) {
  const auto known = std::ranges::find(named_columns, name, &BatchColumn::name);
  if (known != named_columns.end()) return *known;
  return named_columns.emplace_back(add_column(name, DType::f32));
}

void Model::add_router(Router router) {
  router.first_expert = routed_experts();
  routers.push_back(std::move(router));
}

std::int64_t Model::routed_experts() const {
  return routers.empty() ? 0 : routers.back().first_expert + routers.back().experts;
}

bool Model::has_experts() const {
  return std::ranges::any_of(parameters, [](const Parameter& each) { return each.experts > 0; });
}

bool Model::validates_own_loss() const {
  return std::ranges::any_of(metrics,
                             [](const Metric& it) { return it.is_loss && it.is_validated; });
}

const Parameter& Model::parameter(std::string_view name) const {
  for (const Parameter& candidate : parameters) {
    if (candidate.name == name) return candidate;
  }
  refuse("the model has no parameter '{}'; names are like '{}'", name, parameters.back().name);
}

std::vector<std::vector<int>> Model::users() const {
  std::vector<std::vector<int>> found(parameters.size());
  for (int block = 0; block < blocks.size(); ++block) {
    for (const int parameter : blocks[block].parameters) found[parameter].push_back(block);
  }
  return found;
}

std::int64_t Model::embedded_ids() const {
  std::int64_t ids = smallest_table(*this, columns::tokens);
  for (const auto& [kind, distance, column] : derived_columns) {
    if (kind == DerivedColumn::Kind::tokens_ahead)
      ids = std::min(ids, smallest_table(*this, column));
  }
  return ids;
}

std::int64_t Model::vocabulary() const {
  const Graph& head = blocks.back().graph;
  return std::min(head.shape(head.outputs[0]).cols, embedded_ids());
}

std::int64_t Model::parameter_count() const {
  std::int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    count = checked_add(count, checked_multiply(parameter.shape().rows, parameter.shape().cols));
  }
  return count;
}

void check_model(const Model& model, int seq_len) {
  if (model.blocks.empty()) refuse("the model has no blocks");
  for (const Block& block : model.blocks) {
    if (block.graph.outputs.empty()) refuse("the block '{}' returns nothing", block.name);
    for (const Shape& shape : block.graph.shapes(block.graph.outputs)) {
      if (shape.rows == kTokens && is_float(shape.dtype)) continue;
      refuse("the block '{}' returns {} of {}; blocks pass only floats with a row for each token",
             block.name, to_string(shape), name_of(shape.dtype));
    }
  }
  if (const Block& last = model.blocks.back(); last.graph.outputs.size() != 1) {
    refuse("the last block, '{}', must return the logits alone", last.name);
  }
  const std::vector<std::vector<int>> users = model.users();
  for (std::size_t i = 0; i < users.size(); ++i) {
    if (users[i].empty()) refuse("no block uses the parameter '{}'", model.parameters[i].name);
  }
  if (const std::int64_t positions = smallest_table(model, columns::positions);
      positions < seq_len) {
    refuse(
        "data.seq_len is {}, but the model has learned positions for only {}; shorten it, or "
        "raise model.max_positions",
        seq_len, positions);
  }
}

void freeze(Model& model, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    bool used = false;
    for (Parameter& parameter : model.parameters) {
      if (!matches(pattern, parameter.name)) continue;
      parameter.frozen = used = true;
    }
    if (!used) {
      refuse("model.freeze: '{}' matches no parameter; names are like '{}'", pattern,
             model.parameters.empty() ? "" : model.parameters.back().name);
    }
  }
}

void check_trainable(const Model& model) {
  if (std::ranges::all_of(model.parameters, &Parameter::frozen)) {
    refuse("every parameter is frozen, so there is nothing to train; check model.freeze");
  }
}

}  // namespace sennit

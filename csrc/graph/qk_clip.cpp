#include "graph/qk_clip.h"

#include <algorithm>
#include <compare>
#include <map>

namespace sennit {
namespace {

std::int64_t heads_of(const Graph& graph, const Node& attention) {
  return graph.shape(attention.inputs[0]).cols / attention.attributes.get("head_dim");
}

/// The linear layer's output that one column of queries or keys is a multiple of.
struct FeatureSource {
  const Node* linear = nullptr;
  std::int64_t feature = 0;

  friend auto operator<=>(const FeatureSource&, const FeatureSource&) = default;
};

/// One of the two parts of each head, as `join_heads` and `split_heads` describe them.
struct PartOfHead {
  PartOfHead(const Attributes& a, int part)
      : begin(part == 0 ? 0 : a.get("first_width")),
        width(a.get(part == 0 ? "first_width" : "second_width")),
        joined(a.get("first_width") + a.get("second_width")),
        sharers(a.get(part == 0 ? "first_sharers" : "second_sharers")) {}

  std::int64_t begin, width, joined, sharers;
};

/// Rotary mixes only the two columns of a pair, which are scaled alike.
FeatureSource trace_column(const Graph& graph, ValueId value, std::int64_t column) {
  const int producer = graph.values[value].producer;
  if (producer < 0) refuse("they come from no linear layer of their block");
  const Node& node = graph.nodes[producer];
  const Attributes& a = node.attributes;
  if (node.op == &ops::linear) return {&node, column};
  if (node.op == &ops::rotary || (node.op == &ops::affine && a.get<double>("shift") == 0)) {
    return trace_column(graph, node.inputs[0], column);
  }
  if (node.op == &ops::slice && a.get<Dim>("dim") == Dim::columns) {
    return trace_column(graph, node.inputs[0], a.get("begin") + column);
  }
  if (node.op == &ops::concat && a.get<Dim>("dim") == Dim::columns) {
    for (const ValueId part : node.inputs) {
      if (column < graph.shape(part).cols) return trace_column(graph, part, column);
      column -= graph.shape(part).cols;
    }
  }
  if (node.op == &ops::join_heads) {
    const PartOfHead first(a, 0);
    const int which = column % first.joined < first.width ? 0 : 1;
    const PartOfHead part(a, which);
    return trace_column(
        graph, node.inputs[which],
        column / part.joined / part.sharers * part.width + column % part.joined - part.begin);
  }
  if (node.op == &ops::split_heads) {
    const PartOfHead part(a, value == node.outputs[0] ? 0 : 1);
    if (part.sharers == 1) {
      return trace_column(graph, node.inputs[0],
                          column / part.width * part.joined + part.begin + column % part.width);
    }
  }
  if (node.op == &ops::norm)
    refuse("they are normalised at {}, which bounds the logits already", node.provenance.line);
  refuse("they pass through '{}' at {}, and so do not scale with one weight", node.op->name,
         node.provenance.line);
}

void add_features(const Model& model, const Block& block, FeatureSource source, double power,
                  std::vector<ClippedHeads::Feature>& features) {
  for (const ValueId operand : {source.linear->inputs[1], source.linear->inputs[2]}) {
    if (operand == kNone) continue;
    const Slot slot = block.graph.values[operand].slot;
    if (slot.kind != Slot::Kind::weight) {
      refuse("their weight at {} is computed, and no parameter", source.linear->provenance.line);
    }
    const int id = block.parameters[slot.index];
    if (model.parameters[id].frozen) refuse("{} is frozen", model.parameters[id].name);
    features.push_back({id, source.feature, power});
  }
}

/// `first_head` is the attention's among the block's.
void add_heads(const Model& model, int index, const Node& attention, std::int64_t first_head,
               std::vector<ClippedHeads>& all) {
  const Block& block = model.blocks[index];
  const Graph& graph = block.graph;
  const ValueId q = attention.inputs[0], k = attention.inputs[1];
  const std::int64_t dim = attention.attributes.get("head_dim");
  const std::int64_t kv_heads = graph.shape(k).cols / dim,
                     group = heads_of(graph, attention) / kv_heads;
  std::vector<FeatureSource> keys;
  std::map<FeatureSource, int> sharers;
  for (std::int64_t column = 0; column < kv_heads * dim; ++column) {
    ++sharers[keys.emplace_back(trace_column(graph, k, column))];
  }
  for (std::int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    const std::int64_t first = kv_head * group;
    ClippedHeads& heads =
        all.emplace_back(ClippedHeads{index, {first_head + first, first_head + first + group}});
    for (std::int64_t feature = 0; feature < dim; ++feature) {
      const FeatureSource key = keys[kv_head * dim + feature];
      const bool is_shared = sharers[key] > 1;
      if (!is_shared) add_features(model, block, key, 0.5, heads.features);
      for (std::int64_t head = first; head < first + group; ++head) {
        add_features(model, block, trace_column(graph, q, head * dim + feature),
                     is_shared ? 1 : 0.5, heads.features);
      }
    }
  }
}

}  // namespace

std::int64_t count_heads(const Graph& traced) {
  std::int64_t heads = 0;
  for (const Node& node : traced.nodes)
    heads += node.op == &ops::attention ? heads_of(traced, node) : 0;
  return heads;
}

void record_peaks(Graph& sharded, const Graph& traced, double limit) {
  std::map<std::int64_t, std::int64_t> first_heads;  // by the attention's site
  std::int64_t heads = 0;
  for (const Node& node : traced.nodes) {
    if (node.op != &ops::attention) continue;
    first_heads[node.attributes.get("site")] = heads;
    heads += heads_of(traced, node);
  }
  for (std::size_t index = 0, end = sharded.nodes.size(); index < end; ++index) {
    if (sharded.nodes[index].op != &ops::attention) continue;
    const Node node = sharded.nodes[index];
    sharded.provenance = node.provenance;
    const ValueId peaks =
        sharded.apply(ops::attention_peaks, {node.outputs[1]}, {{"limit", limit}});
    const auto first = static_cast<int>(first_heads[node.attributes.get("site")] +
                                        node.attributes.get("first_head"));
    const ValueId total = sharded.read({Slot::Kind::logit_peaks, first}, sharded.shape(peaks));
    sharded.add(ops::accumulate, {peaks, total});
  }
}

std::vector<ClippedHeads> find_clipped_heads(const Model& model) {
  std::vector<ClippedHeads> all;
  for (int index = model.teacher_blocks; index < model.blocks.size(); ++index) {
    const Block& block = model.blocks[index];
    std::int64_t heads = 0;
    for (const Node& node : block.graph.nodes) {
      if (node.op != &ops::attention) continue;
      try {
        add_heads(model, index, node, heads, all);
      } catch (const Refusal& refusal) {
        refuse("optimizer.qk_clip cannot shrink the queries and keys of {}: {}; remove it",
               block.name, refusal.what());
      }
      heads += heads_of(block.graph, node);
    }
  }
  if (all.empty()) refuse("optimizer.qk_clip is set, but the model has no attention; remove it");
  return all;
}

}  // namespace sennit

// Cuts the head and the loss into chunks of rows, so that the logits are never stored whole:
//
//   logits = linear(x, w)                   for each chunk of the rows:
//   loss = cross_entropy(logits, ids)   ->    logits = linear(x[chunk], w)
//                                             loss[chunk] = cross_entropy(logits, ids[chunk])
//
// A head's *tail* is the nodes that are cut with it. It ends where one number a token goes into
// something that mixes tokens, such as a sum over each document. That and all that follows from it
// is the *sequel*, which is not cut. No chunk's gradient is then known before the last chunk's
// forward pass, so the backward pass makes the logits again.

#include "graph/loss_chunks.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "core/arithmetic.h"
#include "core/box.h"
#include "core/text.h"
#include "graph/ops/loss.h"

namespace sennit {
namespace {

/// Nodes by their indices, and so in the graph's order.
using NodeSet = std::set<int>;

int producer_of(const Graph& graph, ValueId value) {
  return value == kNone ? -1 : graph.values[value].producer;
}

/// The nodes that make `values`, near and far, without going behind those for which `stops` holds.
template <class Stops>
NodeSet ancestors(const Graph& graph, std::vector<ValueId> values, const Stops& stops) {
  NodeSet found;
  while (!values.empty()) {
    const int node = producer_of(graph, values.back());
    values.pop_back();
    if (node < 0 || !found.insert(node).second || stops(graph.nodes[node])) continue;
    values.insert(values.end(), graph.nodes[node].inputs.begin(), graph.nodes[node].inputs.end());
  }
  return found;
}

NodeSet ancestors(const Graph& graph, std::vector<ValueId> values) {
  return ancestors(graph, std::move(values), [](const Node&) { return false; });
}

/// Those that the outputs need, and the sums into slots with what they need.
NodeSet live_nodes(const Graph& graph) {
  NodeSet live = ancestors(graph, graph.outputs);
  for (int index = 0; index < graph.nodes.size(); ++index) {
    if (graph.nodes[index].op != &ops::accumulate) continue;
    live.merge(ancestors(graph, graph.nodes[index].inputs));
    live.insert(index);
  }
  return live;
}

/// Whether each row of the node's outputs comes from the same row of this input.
bool goes_by_rows(const Node& node, std::size_t input) {
  return !node.op->read_whole.contains(static_cast<int>(input));
}

bool is_row_wise(const Node& node) {
  if (node.op == &ops::slice || node.op == &ops::concat) {
    return node.attributes.get<Dim>("dim") == Dim::columns;
  }
  return node.op->row_wise;
}

struct Tail {
  NodeSet nodes, sequel;
};

class Chunker {
 public:
  Chunker(const Graph& graph, int passed, ChunkRows rows)
      : graph_(graph),
        passed_(graph.outputs.begin(), graph.outputs.begin() + passed),
        terms_(graph.outputs.begin() + passed, graph.outputs.end()),
        rows_(rows),
        live_(live_nodes(graph)),
        rewrite_(graph) {}

  Graph run(std::vector<std::string>& warnings) && {
    std::vector<ValueId> ends = terms_;
    std::vector<const Node*> losses;
    for (const int index : live_) {
      if (graph_.nodes[index].op != &ops::cross_entropy) continue;
      ends.push_back(losses.emplace_back(&graph_.nodes[index])->inputs[0]);
    }
    // One head's sequel may cut another's tail short.
    for (const int head : heads_behind(ends)) {
      if (Tail tail = tail_of(head); obstacle_in(tail).empty()) sequel_.merge(tail.sequel);
    }
    for (const int head : heads_behind(ends)) {
      if (Tail tail = tail_of(head); obstacle_in(tail).empty()) add_tail(std::move(tail.nodes));
    }
    for (const Node* loss : losses) warn_if_whole(*loss, warnings);
    if (tails_.empty()) return graph_;

    for (const int node : live_) {
      const auto holds_node = [&](const NodeSet& tail) { return tail.contains(node); };
      if (std::ranges::any_of(tails_, holds_node) || sequel_.contains(node)) continue;
      rewrite_.copy(graph_.nodes[node]);
    }
    for (const NodeSet& tail : tails_) cut(tail);
    for (const int node : sequel_) rewrite_.copy(graph_.nodes[node]);
    return std::move(rewrite_).finish();
  }

 private:
  /// A row's sum and a column's spread are matmuls too, but with ones.
  bool has_weight(const Node& node) const {
    return node.op->is_matmul && graph_.made_by(ops::fill, node.inputs[1]) == nullptr;
  }

  NodeSet heads_behind(const std::vector<ValueId>& values) const {
    NodeSet found = ancestors(graph_, values, [&](const Node& node) { return has_weight(node); });
    std::erase_if(found, [&](int node) { return !has_weight(graph_.nodes[node]); });
    return found;
  }

  bool is_from(const NodeSet& nodes, ValueId value) const {
    return nodes.contains(producer_of(graph_, value));
  }

  bool reads(const Node& node, const NodeSet& nodes) const {
    return std::ranges::any_of(node.inputs, [&](ValueId input) { return is_from(nodes, input); });
  }

  /// Whether the node needs more of the tail's rows than its own.
  bool mixes(const Node& node, const NodeSet& tail) const {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (is_from(tail, node.inputs[i]) && !goes_by_rows(node, i)) return true;
    }
    return !is_row_wise(node);
  }

  /// The head, and all that depends on it.
  Tail tail_of(int head) const {
    Tail tail{{head}, sequel_};
    for (const int index : live_) {
      const Node& node = graph_.nodes[index];
      const bool follows = reads(node, tail.sequel);
      if (!follows && !reads(node, tail.nodes)) continue;
      const bool takes_wide_values = std::ranges::any_of(node.inputs, [&](ValueId input) {
        return is_from(tail.nodes, input) && graph_.shape(input).cols > 1;
      });
      const bool is_sequel = (follows || mixes(node, tail.nodes)) && !takes_wide_values;
      (is_sequel ? tail.sequel : tail.nodes).insert(index);
    }
    return tail;
  }

  std::int64_t rows_of(const NodeSet& tail) const {
    return graph_.shape(graph_.nodes[*tail.begin()].outputs[0]).rows;
  }

  /// Why the tail cannot be cut into chunks, or nothing.
  std::string obstacle_in(const Tail& whole) const {
    const NodeSet &tail = whole.nodes, &sequel = whole.sequel;
    for (const int index : sequel) {
      if (!has_weight(graph_.nodes[index])) continue;
      return fmt::format("the matmul at {} needs all of the head's rows",
                         graph_.nodes[index].provenance.line);
    }
    for (const int index : tail) {
      const Node& node = graph_.nodes[index];
      if (!mixes(node, tail) && !reads(node, sequel)) continue;
      if (node.op->kind == Op::Kind::kernel) {
        return fmt::format("the {} at {} needs all of the head's rows", node.op->name,
                           node.provenance.line);
      }
      return fmt::format(
          "the tensor ranks exchange the head's rows at {}; split the head by column, and do not "
          "slice or join its features, or else set parallel.sequence=false",
          node.provenance.line);
    }
    const auto leaves = [&](ValueId output) {
      return is_from(tail, output) || is_from(sequel, output);
    };
    if (std::ranges::any_of(passed_, leaves)) return "the block passes on what the head gives";
    // A matmul of two weights has no row for each token.
    const auto is_apart = [&](ValueId term) {
      return is_from(tail, term) && graph_.shape(term).rows != rows_of(tail);
    };
    return std::ranges::any_of(terms_, is_apart) ? "the head does not depend on the tokens" : "";
  }

  void warn_if_whole(const Node& loss, std::vector<std::string>& warnings) const {
    const Shape logits = graph_.shape(loss.inputs[0]);
    if (logits.rows <= rows_.most) return;
    std::string reason = "no matmul of this block makes them; move the head here";
    for (const int head : heads_behind({loss.inputs[0]})) {
      reason = obstacle_in(tail_of(head));
      if (reason.empty()) return;
    }
    warnings.push_back(
        fmt::format("{} logits are stored whole ({}), and not a chunk at a time, since {}",
                    loss.provenance.line.empty() ? "the" : loss.provenance.line + ": these",
                    format_bytes(logits.size() * size_of(logits.dtype)), reason));
  }

  /// Tails that meet are cut as one, and the others one after another.
  void add_tail(NodeSet tail) {
    for (auto other = tails_.begin(); other != tails_.end();) {
      if (std::ranges::any_of(*other, [&](int node) { return tail.contains(node); })) {
        tail.merge(*other);
        other = tails_.erase(other);
      } else {
        ++other;
      }
    }
    tails_.push_back(std::move(tail));
  }

  void cut(const NodeSet& tail) {
    const std::int64_t rows = rows_of(tail), chunks = ceil_div(rows, rows_.most);
    std::map<ValueId, std::vector<Patch>> results;
    for (const int node : sequel_) {
      for (const ValueId input : graph_.nodes[node].inputs) {
        if (is_from(tail, input)) results[input] = {};
      }
    }
    const bool in_two_passes = !results.empty();
    for (const ValueId term : terms_) {
      if (is_from(tail, term)) results[term] = {};
    }
    for (std::int64_t i = 0; i < chunks; ++i) {
      const Range units = part_of(ceil_div(rows, rows_.multiple), chunks, i);
      const Range range{units.begin * rows_.multiple, std::min(units.end * rows_.multiple, rows)};
      const int chunk = in_two_passes ? -1 : chunks_++;
      for (const int node : tail) copy_rows(graph_.nodes[node], tail, range, chunk);
      for (auto& [value, parts] : results) parts.push_back({range.begin, rewrite_(value)});
    }
    rewrite_.to.provenance = {rewrite_.to.provenance.line};
    for (const auto& [value, parts] : results) {
      rewrite_.replace(value, assemble(rewrite_.to, parts, Dim::rows, rows));
    }
  }

  /// A chunk that takes two passes has no number.
  void copy_rows(const Node& node, const NodeSet& tail, Range range, int chunk) {
    Graph& to = rewrite_.to;
    to.provenance = {node.provenance.line};
    std::vector<ValueId> inputs;
    for (const ValueId input : node.inputs) {
      const Shape shape = graph_.shape(input);
      if (is_from(tail, input) || !goes_by_rows(node, inputs.size()) ||
          shape.rows != rows_of(tail)) {
        inputs.push_back(rewrite_(input));
      } else if (const Node* fill = graph_.made_by(ops::fill, input)) {
        // The zeros beside one rank's logits would be as large as those.
        inputs.push_back(to.apply(ops::fill, {}, fill->attributes.with("rows", range.size())));
      } else {
        inputs.push_back(slice(to, rewrite_(input), Dim::rows, range.begin, range.size()));
      }
    }
    Attributes attributes = node.attributes;
    if (node.op->is_random) {
      attributes = attributes.with("first_row", attributes.get("first_row") + range.begin);
    }
    to.provenance.chunk = chunk;
    to.provenance.in_two_passes = chunk < 0;
    rewrite_.replace(node.outputs, to.add(*node.op, std::move(inputs), std::move(attributes)));
  }

  const Graph& graph_;
  const std::vector<ValueId> passed_, terms_;
  const ChunkRows rows_;
  const NodeSet live_;
  std::vector<NodeSet> tails_;
  NodeSet sequel_;
  Rewrite rewrite_;
  int chunks_ = 0;  // counted through all tails
};

}  // namespace

Graph chunk_loss(const Graph& graph, int passed, ChunkRows rows,
                 std::vector<std::string>& warnings) {
  return Chunker(graph, passed, rows).run(warnings);
}

void fuse_loss_gradients(Differentiated& block) {
  Graph& graph = block.graph;
  for (int index = 0; index < graph.nodes.size(); ++index) {
    Node& gradient = graph.nodes[index];
    if (gradient.op != &ops::cross_entropy_backward || gradient.provenance.chunk < 0) continue;
    ValueId& lse = gradient.inputs[3];
    const Node* loss = graph.made_by(ops::cross_entropy, lse);
    if (loss == nullptr || graph.made_by(ops::slice_logsumexp, loss->inputs[2]) == nullptr ||
        ancestors(graph, {gradient.inputs[0]}).contains(producer_of(graph, lse))) {
      continue;
    }
    // Nothing needs the two forward nodes any more, so they are in no phase.
    lse = kNone;
    gradient.outputs.push_back(loss->outputs[0]);
    graph.values[loss->outputs[0]].producer = index;
  }
}

}  // namespace sennit

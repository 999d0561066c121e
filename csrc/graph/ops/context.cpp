// Context parallelism. Each rank gathers the keys and values of whole sequences, and each of its
// chunks of queries attends at its offset within them. So masks and dropout need nothing more.
//
//     o = attention(q, k, v)    ->    keys = order_chunks(all_gather(k)), and the same for v
//                                     o[early] = attention(q[early], keys up to that chunk's end)
//                                     o[late] = attention(q[late], keys up to that chunk's end)
//
// Only a rank's own keys are kept. The backward pass gathers them again, and reduce-scatters their
// gradients. The heads go in two halves, so that one half's transfers run beside the other's work.

#include "graph/ops/context.h"

#include "core/zigzag.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

const Op order_chunks = {
    .name = "order_chunks",
    .shape = like_first,
    .gradient =
        [](Backward& b) {
          const Attributes back =
              b.attributes().with("inverse", !b.attributes().get<bool>("inverse"));
          b.give(0, b.graph.apply(order_chunks, {b.dy()}, back));
        },
    .recomputed = Op::Recomputed::always,
};

ValueId rows_of(Graph& graph, ValueId x, std::int64_t begin, std::int64_t size) {
  return x == kNone ? kNone : sennit::slice(graph, x, Dim::rows, begin, size);
}

ValueId joined(Graph& graph, const std::vector<ValueId>& parts, Dim dim) {
  return parts.size() == 1 ? parts[0] : graph.apply(concat, parts, {{"dim", dim}});
}

ValueId reordered(Sharder& s, ValueId x, bool inverse) {
  return s.graph.apply(
      order_chunks, {x},
      {{"ranks", s.context.size}, {"seq_len", s.options.seq_len}, {"inverse", inverse}});
}

ValueId exchanged(Sharder& s, ValueId x) {
  return s.graph.apply(transpose_ranks, {x}, along(MeshAxis::context, s.options.place));
}

/// `in` has keys and values as they were gathered.
ValueId attend_by_chunks(Sharder& s, const AttentionInputs& in, const Attributes& attributes) {
  Graph& graph = s.graph;
  const Zigzag zigzag{s.context.size, s.options.seq_len};
  const ValueId keys = reordered(s, in.k, false), values = reordered(s, in.v, false);

  std::vector<ValueId> outputs;
  const std::int64_t chunk = zigzag.chunk();
  for (std::int64_t row = 0; row < s.options.tokens; row += chunk) {
    const std::int64_t logical = zigzag.logical_row(s.context.rank, row);
    const std::int64_t position = logical % zigzag.seq_len;
    const auto seen = [&](ValueId prefix, ValueId all) {
      const ValueId own = rows_of(graph, all, logical - position, position + chunk);
      return prefix == kNone ? own : joined(graph, {prefix, own}, Dim::rows);
    };
    outputs.push_back(
        graph.apply(attention,
                    {rows_of(graph, in.q, row, chunk), seen(in.prefix_keys, keys),
                     seen(in.prefix_values, values), in.sinks, in.dropout_key,
                     rows_of(graph, in.positions, row, chunk)},
                    attributes.with("seq_len", chunk)
                        .with("query_offset", attributes.get("query_offset") + position)
                        .with("first_row", logical)));
  }
  return joined(graph, outputs, Dim::rows);
}

}  // namespace

ValueId attend_across_context(Sharder& s, const AttentionInputs& in, const Attributes& attributes) {
  Graph& graph = s.graph;
  const std::int64_t head_dim = attributes.get("head_dim");
  const std::int64_t parts = graph.shape(in.k).cols / head_dim % 2 == 0 ? 2 : 1;
  std::vector<ValueId> outputs;
  for (std::int64_t part = 0; part < parts; ++part) {
    const auto heads_of = [&](ValueId x) {
      const std::int64_t width = graph.shape(x).cols / parts;
      return x == kNone ? kNone : sennit::slice(graph, x, Dim::columns, part * width, width);
    };
    const auto gathered = [&](ValueId x) {
      return graph.apply(all_gather, {heads_of(x)}, along(MeshAxis::context, s.options.place));
    };
    const AttentionInputs own{heads_of(in.q),           gathered(in.k),
                              gathered(in.v),           heads_of(in.sinks),
                              heads_of(in.prefix_keys), heads_of(in.prefix_values),
                              in.dropout_key,           in.positions};
    const std::int64_t heads_before = part * graph.shape(own.q).cols / head_dim;
    outputs.push_back(attend_by_chunks(
        s, own, attributes.with("first_head", attributes.get("first_head") + heads_before)));
  }
  return joined(graph, outputs, Dim::columns);
}

ValueId to_whole_sequences(Sharder& s, ValueId x, int parts) {
  if (s.context.size == 1) return x;
  const std::int64_t width = s.graph.shape(x).cols / parts;
  std::vector<ValueId> segments;
  for (int rank = 0; rank < s.context.size; ++rank) {
    const int part = rank / (s.context.size / parts);
    segments.push_back(sennit::slice(s.graph, x, Dim::columns, part * width, width));
  }
  return reordered(s, exchanged(s, joined(s.graph, segments, Dim::rows)), false);
}

ValueId to_own_tokens(Sharder& s, ValueId x, int parts) {
  if (s.context.size == 1) return x;
  const ValueId segments = exchanged(s, reordered(s, x, true));
  std::vector<ValueId> features;
  for (int rank = 0; rank < s.context.size; rank += s.context.size / parts) {
    features.push_back(rows_of(s.graph, segments, rank * s.options.tokens, s.options.tokens));
  }
  return joined(s.graph, features, Dim::columns);
}

}  // namespace sennit::ops

// Attention, on heads that lie side by side in a row. Tensor ranks take whole heads.

#include "graph/ops/context.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

/// Authors give q, k, v, sinks and a prefix's keys and values. Sharding joins the prefix to k and
/// v, and puts the step's dropout key and the positions in its place, as the kernel has them.
enum Input : std::uint8_t { kQ, kK, kV, kSinks, kPrefixKeys, kPrefixValues };
constexpr int kDropoutKey = kPrefixKeys, kPositions = kPrefixValues;

void require_as_traced(const Shapes& in) {
  const Shape &q = in[kQ], &k = in[kK], &v = in[kV];
  require(q.rows == kTokens && k.rows == kTokens && v.rows == kTokens,
          "the queries {}, keys {} and values {} do not match", to_string(q), to_string(k),
          to_string(v));
  const Shape &keys = in[kPrefixKeys], &values = in[kPrefixValues];
  if (!present(keys)) return;
  require(
      keys.rows != kTokens && keys.rows == values.rows && keys.cols == k.cols &&
          values.cols == v.cols,
      "a prefix has equally many keys and values, of {} and {} features, and these are {} and {}",
      k.cols, v.cols, to_string(keys), to_string(values));
}

Shapes attention_shape(const Shapes& in, const Attributes& a) {
  const Shape &q = in[kQ], &k = in[kK], &v = in[kV], &sinks = in[kSinks];
  const std::int64_t head_dim = a.get("head_dim");
  require_heads(q, head_dim);
  require_heads(k, head_dim);
  require_floats(v);
  if (!a.has("seq_len")) require_as_traced(in);
  const std::int64_t heads = q.cols / head_dim, kv_heads = k.cols / head_dim;
  require(heads % kv_heads == 0, "{} heads cannot be grouped over {} KV heads", heads, kv_heads);
  require(v.cols % kv_heads == 0,
          "the values {} do not match the keys, as they are not {} whole heads", to_string(v),
          kv_heads);
  require(!present(sinks) || (sinks.rows == 1 && sinks.cols == heads),
          "the sinks are {}, but there are {} heads", to_string(sinks), heads);
  return {{q.dtype, q.rows, v.cols / kv_heads * heads}, {DType::f32, q.rows, heads}};
}

/// The prefix's rows before each sequence's.
ValueId with_prefix(Graph& graph, ValueId prefix, ValueId tokens, int seq_len) {
  if (prefix == kNone) return tokens;
  std::vector<ValueId> parts;
  for (std::int64_t row = 0; row < graph.shape(tokens).rows; row += seq_len) {
    parts.push_back(prefix);
    parts.push_back(sennit::slice(graph, tokens, Dim::rows, row, seq_len));
  }
  return graph.apply(concat, parts, {{"dim", Dim::rows}});
}

void shard_attention(Sharder& s) {
  const AxisPlace& tensor = s.tensor;
  const std::int64_t head_dim = s.attributes().get("head_dim");
  const std::int64_t heads = s.logical(kQ).cols / head_dim;
  const std::int64_t kv_heads = s.logical(kK).cols / head_dim;
  require(heads % tensor.size == 0 && (kv_heads % tensor.size == 0 || tensor.size % kv_heads == 0),
          "{} heads and {} KV heads cannot be split among them", heads, kv_heads);
  const std::int64_t prefix_rows = s.logical(kPrefixKeys).rows;
  require(prefix_rows == 0 || !s.options.document_mask,
          "the document mask would hide the prefix; set data.document_mask to false");

  const auto by_heads = [&](std::int64_t count) {
    const int parts = static_cast<int>(std::min<std::int64_t>(count, tensor.size));
    return tensor.size == 1 ? kReplicated : Placement::split(Dim::columns, parts);
  };
  const double rate = s.options.training ? s.attributes().get<double>("rate") : 0;
  const Attributes attributes = s.attributes()
                                    .with("rate", rate)
                                    .with("seq_len", s.options.seq_len)
                                    .with("query_offset", prefix_rows)
                                    .with("first_row", 0)
                                    .with("first_head", heads / tensor.size * tensor.rank);
  const ValueId key = rate > 0 ? s.graph.read_dropout_key() : kNone;
  const ValueId positions =
      s.options.document_mask ? s.graph.read(columns::positions, s.options.tokens) : kNone;
  const auto of_queries = [&](Input input) { return s.input(input, by_heads(heads)); };
  const auto of_keys = [&](Input input) { return s.input(input, by_heads(kv_heads)); };
  if (s.context.size > 1) {
    const AttentionInputs own{
        of_queries(kQ),         of_keys(kK), of_keys(kV), of_queries(kSinks), of_keys(kPrefixKeys),
        of_keys(kPrefixValues), key,         positions};
    return s.result(attend_across_context(s, own, attributes), by_heads(heads));
  }
  const auto prefixed = [&](Input tokens, Input prefix) {
    const ValueId own = of_keys(tokens);
    return with_prefix(s.graph, of_keys(prefix), own, s.options.seq_len);
  };
  s.emit({of_queries(kQ), prefixed(kK, kPrefixKeys), prefixed(kV, kPrefixValues),
          of_queries(kSinks), key, positions},
         by_heads(heads), attributes);
}

/// The flops of matmuls over the scores that the window leaves, of which `by_key` run along the
/// width of a key, and `by_value` along that of a value. Documents may leave fewer scores.
double flops_of(const Shape& q, const Shape& k, const Shape& v, const Attributes& a, int by_key,
                int by_value) {
  const auto length = a.get<double>("seq_len"), offset = a.get<double>("query_offset");
  const auto window = a.get<double>("window");
  const auto scores_up_to = [&](double key) {
    const double band = window == 0 ? key : std::min(window, key);
    return band * (key - band / 2);
  };
  const double keys_seen = (scores_up_to(offset + length) - scores_up_to(offset)) / length;
  const double value_share = static_cast<double>(v.cols) / static_cast<double>(k.cols);
  return 2 * static_cast<double>(q.size()) * keys_seen * (by_key + by_value * value_share);
}

const Op attention_sink_gradient = {
    .name = "attention_sink_gradient",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{DType::f32, 1, in[3].cols}};
    },
    .adds_from = 0,
};

AttentionShape shape_of_pass(const Shape& q, const Shape& k, const Shape& v, const Attributes& a) {
  const std::int64_t length = a.get("seq_len"), dim = a.get("head_dim");
  return {.dtype = q.dtype,
          .sequences = q.rows / length,
          .length = length,
          .key_length = k.rows / (q.rows / length),
          .query_offset = a.get("query_offset"),
          .heads = q.cols / dim,
          .kv_heads = k.cols / dim,
          .dim = dim,
          .value_dim = v.cols / (k.cols / dim),
          .has_soft_cap = a.get<double>("soft_cap") > 0,
          .drops = a.get<double>("rate") > 0};
}

AttentionShape forward_pass(const Shapes& in, const Attributes& a) {
  AttentionShape shape = shape_of_pass(in[kQ], in[kK], in[kV], a);
  shape.has_documents = present(in[kPositions]);
  shape.has_sinks = present(in[kSinks]);
  return shape;
}

AttentionShape backward_pass(const Shapes& in, const Attributes& a) {
  AttentionShape shape = shape_of_pass(in[1], in[2], in[3], a);
  shape.has_documents = present(in.back());
  shape.is_backward = true;
  return shape;
}

void attention_gradient(Backward& b) {
  const ValueId o = b.y(0), statistics = b.y(1);
  if (b.wants(kSinks)) {
    b.give(kSinks, b.graph.apply(attention_sink_gradient, {b.dy(), o, statistics, b.x(kSinks)}));
  }
  const auto d = b.graph.add(
      attention_backward,
      {b.dy(), b.x(kQ), b.x(kK), b.x(kV), o, statistics, b.x(kDropoutKey), b.x(kPositions)},
      b.attributes());
  for (const Input input : {kQ, kK, kV}) b.give(input, d[input]);
}

}  // namespace

const Op attention = {
    .name = "attention",
    .shape = attention_shape,
    .shard = shard_attention,
    .gradient = attention_gradient,
    .flops = [](const Shapes& in,
                const Attributes& a) { return flops_of(in[kQ], in[kK], in[kV], a, 1, 1); },
    .attention = forward_pass,
    .recomputed = Op::Recomputed::in_full,
    .is_random = true,
};

const Op attention_peaks = {
    .name = "attention_peaks",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{DType::f64, 1, in[0].cols}};
    },
    .adds_from = 0,
};

const Op attention_backward = {
    .name = "attention_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {in[1], in[2], in[3]};
    },
    .flops = [](const Shapes& in,
                const Attributes& a) { return flops_of(in[1], in[2], in[3], a, 3, 2); },
    .attention = backward_pass,
    .is_random = true,
};

}  // namespace sennit::ops

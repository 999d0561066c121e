// Ops on heads, which lie side by side in a row. Tensor ranks take whole heads.

#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

Shapes rotary_shape(const Shapes& in, const Attributes&) {
  require(in[0].rows == in[1].rows, "it applies to activations, not weights");
  require_heads(in[0], in[2].cols);
  return {in[0]};
}

void shard_rotary(Sharder& s) {
  const Placement x = s.summed(0);
  const Placement whole = x == kReplicated ? x : kShared;
  s.emit({s.input(0, x), s.input(1, x.splits(Axis::rows) ? x : whole), s.input(2, whole)}, x);
}

Shapes attention_shape(const Shapes& in, const Attributes& a) {
  const Shape &q = in[0], &k = in[1], &v = in[2];
  const std::int64_t head_dim = a.get("head_dim");
  require_heads(q, head_dim);
  require_heads(k, head_dim);
  require(k == v && k.rows == q.rows && (in.size() > 3 || q.rows == kTokens),
          "the queries {}, keys {} and values {} do not match", to_string(q), to_string(k),
          to_string(v));
  require(q.cols % k.cols == 0, "{} heads cannot be grouped over {} KV heads", q.cols / head_dim,
          k.cols / head_dim);
  return {q, {DType::f32, q.rows, q.cols / head_dim}};
}

void shard_attention(Sharder& s) {
  const TensorAxis& tensor = s.options.tensor;
  const std::int64_t head_dim = s.attributes().get("head_dim");
  const std::int64_t heads = s.logical(0).cols / head_dim, kv_heads = s.logical(1).cols / head_dim;
  require(heads % tensor.size == 0 && (kv_heads % tensor.size == 0 || tensor.size % kv_heads == 0),
          "{} heads and {} KV heads cannot be shared out", heads, kv_heads);
  const auto by_heads = [&](std::int64_t count) {
    const int parts = static_cast<int>(std::min<std::int64_t>(count, tensor.size));
    return tensor.size == 1 ? kReplicated : Placement::split(Axis::columns, parts);
  };
  const Placement q = by_heads(heads), kv = by_heads(kv_heads);
  const double rate = s.options.training ? s.attributes().get<double>("rate") : 0;
  const ValueId key = rate > 0 ? s.graph.read(BatchField::dropout_key) : kNone;
  const ValueId positions =
      s.options.document_mask ? s.graph.read(BatchField::positions, s.options.tokens) : kNone;
  s.emit({s.input(0, q), s.input(1, kv), s.input(2, kv), key, positions}, q,
         s.attributes()
             .with("rate", rate)
             .with("seq_len", s.options.seq_len)
             .with("first_row", 0)
             .with("first_head", heads / tensor.size * tensor.rank));
}

/// Two products, over the band of the scores that the window leaves. Documents may leave less.
double attention_flops(const Shapes& in, const Attributes& a) {
  const auto length = a.get<double>("seq_len"), window = a.get<double>("window");
  const double band = window == 0 ? length : std::min(window, length);
  return 2.0 * static_cast<double>(in[0].size()) * band * (2 - band / length);
}

const Op attention_backward = {
    .name = "attention_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {in[1], in[2], in[3]};
    },
    .flops = [](const Shapes& in, const Attributes& a) { return 2.5 * attention_flops(in, a); },
};

void attention_gradient(Backward& b) {
  const auto d =
      b.graph.add(attention_backward,
                  {b.dy(), b.x(0), b.x(1), b.x(2), b.y(0), b.y(1), b.x(3), b.x(4)}, b.attributes());
  for (int i = 0; i < 3; ++i) b.give(i, d[i]);
}

}  // namespace

const Op rotary = {
    .name = "rotary",
    .shape = rotary_shape,
    .shard = shard_rotary,
    .gradient =
        [](Backward& b) {
          const Attributes back = b.attributes().with("inverse", true);
          b.give(0, b.graph.apply(rotary, {b.dy(), b.x(1), b.x(2)}, back));
        },
    .overwrites = 0,
};

/// Authors give no key and no positions; sharding adds them.
const Op attention = {.name = "attention",
                      .shape = attention_shape,
                      .shard = shard_attention,
                      .gradient = attention_gradient,
                      .flops = attention_flops};

}  // namespace sennit::ops

// The gated delta rule, whose mathematics is in core/delta_rule.h. Tensor ranks take whole heads. A
// state runs along a whole sequence, so context ranks exchange their tokens for some of those
// heads:
//
//     o = delta_rule(q, k, v, ...)    ->    q = order_chunks(all_to_all(q by heads)), and so on
//                                           o = delta_rule(q, k, v, ...)
//                                           o = all_to_all(o in the ranks' chunks), joined by heads

#include "core/delta_rule.h"

#include "core/arithmetic.h"
#include "graph/ops/context.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

enum DeltaInput : std::uint8_t { kQ, kK, kV, kLogDecay, kBeta, kInputs };

/// Its exponential is 0, and yet it is finite, as `debug.check_finite` wants.
constexpr double kForgetsAll = -1e4;

Shapes delta_rule_shape(const Shapes& in, const Attributes& a) {
  const Shape &q = in[kQ], &v = in[kV], &beta = in[kBeta];
  const std::int64_t dim = a.get("head_dim"), heads = beta.cols;
  for (const Shape& each : in) {
    require_floats(each);
    require(a.has("seq_len") || each.rows == kTokens, "it applies to activations, not weights");
  }
  require_heads(q, dim);
  require(dim <= kMostDeltaHeadDim, "head_dim is {}, but the most is {}", dim, kMostDeltaHeadDim);
  require(in[kK].cols == q.cols, "the queries {} and keys {} do not match", to_string(q),
          to_string(in[kK]));
  require(in[kLogDecay].cols == heads && v.cols % heads == 0,
          "log_decay {} and beta {} need one number for each head of the values {}",
          to_string(in[kLogDecay]), to_string(beta), to_string(v));
  require(heads % (q.cols / dim) == 0, "{} heads of values cannot be grouped over {} of keys",
          heads, q.cols / dim);
  if (!a.has("seq_len")) return {v};
  const std::int64_t length = a.get("seq_len"),
                     chunks = q.rows / length * ceil_div(length, kDeltaChunk);
  Shapes made{v, {v.dtype, chunks * dim, v.cols}, v, {v.dtype, v.rows, heads * kDeltaChunk}};
  if (in.size() > kInputs) made.push_back(in[kInputs]);  // the last state, given the first
  return made;
}

/// Of so many matmuls with a state, and so many with a triangle along the keys' width and along the
/// values'.
double flops_of(const Shapes& in, const Attributes& a, int with_state, int by_key, int by_value) {
  const auto keys = static_cast<double>(in[kK].size()), values = static_cast<double>(in[kV].size());
  return 2 * with_state * values * a.get<double>("head_dim") +
         kDeltaChunk * (by_key * keys + by_value * values);
}

const Op delta_rule_backward = {
    .name = "delta_rule_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {in[kQ], in[kK], in[kV], in[kLogDecay], in[kBeta], in[kInputs + 1]};
    },
    .flops = [](const Shapes& in, const Attributes& a) { return flops_of(in, a, 6, 6, 4); },
};

/// Whether so many ranks can each take an equal run of the heads, with the keys of just those.
bool can_share(std::int64_t heads, std::int64_t key_heads, int ranks) {
  return heads % ranks == 0 && (key_heads % ranks == 0 || ranks % key_heads == 0);
}

void shard_delta_rule(Sharder& s) {
  Graph& graph = s.graph;
  const std::int64_t dim = s.attributes().get("head_dim");
  const std::int64_t heads = s.logical(kBeta).cols, key_heads = s.logical(kK).cols / dim;
  require(can_share(heads, key_heads, s.tensor.size),
          "{} heads of values and {} of keys cannot be split among them", heads, key_heads);
  const auto by_heads = [&](std::int64_t count) {
    const int parts = static_cast<int>(std::min<std::int64_t>(count, s.tensor.size));
    return s.tensor.size == 1 ? kReplicated : Placement::split(Dim::columns, parts);
  };
  std::vector<ValueId> in{s.input(kQ, by_heads(key_heads)), s.input(kK, by_heads(key_heads)),
                          s.input(kV, by_heads(heads)),
                          s.input(kLogDecay, by_heads(heads), DType::f32),
                          s.input(kBeta, by_heads(heads), DType::f32)};
  const std::int64_t own_heads = heads / s.tensor.size, own_keys = graph.shape(in[kK]).cols / dim;
  if (s.options.document_mask) {
    const ValueId positions =
        cast(graph, graph.read(columns::positions, s.options.tokens), DType::f32);
    const ValueId goes_on = graph.apply(join_heads, {positions, kNone},
                                        {{"first_width", 1},
                                         {"second_width", 0},
                                         {"first_sharers", own_heads},
                                         {"second_sharers", 1}});
    in[kLogDecay] = graph.apply(select, {in[kLogDecay], goes_on}, {{"otherwise", kForgetsAll}});
  }

  // Where the context ranks cannot each have heads of their own, neighbours repeat the same ones.
  int parts = s.context.size;
  while (s.context.size % parts != 0 || !can_share(own_heads, own_keys, parts)) --parts;
  for (const DeltaInput input : {kQ, kK, kV, kLogDecay, kBeta}) {
    const auto key_parts = static_cast<int>(std::min<std::int64_t>(parts, own_keys));
    in[input] = to_whole_sequences(s, in[input], input <= kK ? key_parts : parts);
  }
  const ValueId o = graph.apply(delta_rule, in, s.attributes().with("seq_len", s.options.seq_len));
  s.result(to_own_tokens(s, o, parts), by_heads(heads));
}

void delta_rule_gradient(Backward& b) {
  const auto d = b.graph.add(
      delta_rule_backward,
      {b.x(kQ), b.x(kK), b.x(kV), b.x(kLogDecay), b.x(kBeta), b.dy(), b.y(1), b.y(2), b.y(3)},
      b.attributes());
  for (int input = 0; input < kInputs; ++input) b.give(input, d[input]);
}

}  // namespace

const Op delta_rule = {
    .name = "delta_rule",
    .shape = delta_rule_shape,
    .shard = shard_delta_rule,
    .gradient = delta_rule_gradient,
    .flops = [](const Shapes& in, const Attributes& a) { return flops_of(in, a, 3, 2, 2); },
    .recomputed = Op::Recomputed::in_full,
};

}  // namespace sennit::ops

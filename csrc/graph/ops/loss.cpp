// Cross-entropy over a vocabulary that may be split. Only one number a token crosses ranks.

#include "graph/ops/loss.h"

#include "graph/ops/context.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

Shapes one_per_row(const Shapes& in, const Attributes&) {
  require_floats(in[0]);
  return {{DType::f32, in[0].rows, 1}};
}

void shard_loss(Sharder& s) {
  const AxisPlace& tensor = s.tensor;
  const bool by_ids = s.placement(0) == Placement::split(Dim::columns, tensor.size);
  const Placement placement = by_ids ? s.placement(0) : s.whole_rows(0);
  const ValueId logits = s.input(0, placement), targets = s.input(1, by_ids ? kShared : placement);
  ValueId parts = s.graph.apply(slice_logsumexp, {logits});
  if (by_ids) parts = s.graph.apply(stack, {parts}, along(MeshAxis::tensor, s.options.place));
  const Attributes ids{{"first_id", tensor.box(s.logical(0), placement).cols.begin}};
  // A token's loss is reported by the one rank that holds its target.
  s.result(s.graph.apply(cross_entropy, {logits, targets, parts}, ids),
           by_ids ? kPartial : placement);
}

/// Over split features, it is that of the ranks' own results, side by side.
void shard_logsumexp(Sharder& s) {
  const AxisPlace& tensor = s.tensor;
  const Placement split = Placement::split(Dim::columns, tensor.size);
  if (s.placement(0) != split) return s.emit({s.input(0, s.whole_rows(0))}, s.whole_rows(0));
  const ValueId own = s.graph.apply(logsumexp, {s.input(0, split)});
  const Shape side_by_side{DType::f32, s.logical(0).rows, tensor.size};
  const ValueId all = s.convert(MeshAxis::tensor, own, side_by_side, split, tensor.whole());
  s.result(s.graph.apply(logsumexp, {all}), tensor.whole());
}

/// It is one number a token, so every tensor and context rank takes all of a sequence's.
void shard_document_sum(Sharder& s) {
  const auto of_sequences = [&](ValueId own) { return to_whole_sequences(s, own, 1); };
  const ValueId x = of_sequences(s.input(0, s.tensor.whole()));
  ValueId positions = kNone;
  if (s.options.document_mask && !s.attributes().get<bool>("whole_sequence")) {
    const ValueId own = s.graph.read(columns::positions, s.options.tokens);
    positions = of_sequences(cast(s.graph, own, DType::f32));
  }
  const ValueId sums =
      s.graph.apply(document_sum, {x, positions}, {{"seq_len", s.options.seq_len}});
  s.result(to_own_tokens(s, sums, 1), s.tensor.whole());
}

}  // namespace

/// Authors give no positions; sharding adds them.
const Op document_sum = {
    .name = "document_sum",
    .shape =
        [](const Shapes& in, const Attributes& a) {
          require(a.has("seq_len") || (in[0].rows == kTokens && in[0].cols == 1),
                  "it takes one number for each token, not {}", to_string(in[0]));
          return one_per_row(in, a);
        },
    .shard = shard_document_sum,
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(document_sum, {b.dy(), b.x(1)}, b.attributes()));
        },
    .without_gradient = {1},
    .precision = Op::Precision::fp32,
};

const Op slice_logsumexp = {.name = "logsumexp", .shape = one_per_row, .row_wise = true};

const Op cross_entropy = {
    .name = "cross_entropy",
    .shape = [](const Shapes& in, const Attributes& a) { return Shapes(2, one_per_row(in, a)[0]); },
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(cross_entropy_backward, {b.dy(), b.x(0), b.x(1), b.y(1)},
                                  b.attributes()));
        },
    .without_gradient = {2},
    // It reads one logit of each row.
    .bytes = [](const Shapes& in, const Shapes& out,
                const Attributes&) { return footprint(in[2]) + 4 * footprint(out[0]); },
    .row_wise = true,
};

const Op cross_entropy_backward = {
    .name = "cross_entropy_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes { return {in[1]}; },
    // To find `lse` it reads each row twice, and a cache may not hold a row until the second time.
    .bytes = [](const Shapes& in, const Shapes&,
                const Attributes&) { return (present(in[3]) ? 2 : 3) * footprint(in[1]); },
    .overwrites = 1,
};

const Op token_loss = {
    .name = "cross_entropy",
    .shape =
        [](const Shapes& in, const Attributes& a) {
          require(in[0].rows == kTokens, "it applies to activations, not weights");
          return one_per_row(in, a);
        },
    .shard = shard_loss,
    .precision = Op::Precision::widest,
};

const Op logsumexp = {
    .name = "logsumexp",
    .shape = one_per_row,
    .shard = shard_logsumexp,
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(cross_entropy_backward, {b.dy(), b.x(0), kNone, b.y(0)},
                                  {{"first_id", 0}}));
        },
    .row_wise = true,
    .precision = Op::Precision::widest,
};

const Op sum = {
    .name = "sum",
    .shape = [](const Shapes&, const Attributes&) -> Shapes {
      return {{DType::f64, 1, 1}};
    },
    .adds_from = 0,
};

}  // namespace sennit::ops

// Cross-entropy over a vocabulary that may be split. Only one number a token crosses ranks.

#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

Shapes one_per_row(const Shapes& in, const Attributes&) { return {{DType::f32, in[0].rows, 1}}; }

/// No gradient passes here: that of `cross_entropy` covers both ways from the logits.
const Op logsumexp = {.name = "logsumexp", .shape = one_per_row, .row_wise = true};

const Op cross_entropy_backward = {
    .name = "cross_entropy_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes { return {in[1]}; },
    .overwrites = 1,
};

const Op cross_entropy = {
    .name = "cross_entropy",
    .shape = [](const Shapes& in, const Attributes& a) { return Shapes(2, one_per_row(in, a)[0]); },
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(cross_entropy_backward, {b.dy(), b.x(0), b.x(1), b.y(1)},
                                  b.attributes()));
        },
    .row_wise = true,
};

void shard_loss(Sharder& s) {
  const TensorAxis& tensor = s.options.tensor;
  const bool by_ids = s.placement(0) == Placement::split(Axis::columns, tensor.size);
  const Placement placement = by_ids ? s.placement(0) : s.whole_rows(0);
  const ValueId logits = s.input(0, placement), targets = s.input(1, by_ids ? kShared : placement);
  ValueId parts = s.graph.apply(logsumexp, {logits});
  if (by_ids) parts = s.graph.apply(stack, {parts}, {{"ranks", tensor.size}});
  const Attributes ids{{"first_id", tensor.box(s.logical(0), placement).cols.begin}};
  // A token's loss is reported by the one rank that holds its target.
  s.result(
      {s.graph.apply(cross_entropy, {logits, targets, parts}, ids), by_ids ? kPartial : placement});
}

}  // namespace

const Op token_loss = {.name = "token_loss", .shape = one_per_row, .shard = shard_loss};

const Op sum = {
    .name = "sum",
    .shape = [](const Shapes&, const Attributes&) -> Shapes {
      return {{DType::f64, 1, 1}};
    },
    .adds_from = 0,
};

}  // namespace sennit::ops

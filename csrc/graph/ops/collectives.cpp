// The conversions between placements. Each one's gradient is its opposite.

#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

Shapes unchanged(const Shapes& in, const Attributes&) { return {in[0]}; }

Shapes gathered(const Shapes& in, const Attributes& a) {
  return {{in[0].dtype, in[0].rows * a.get("ranks"), in[0].cols}};
}

Shapes scattered(const Shapes& in, const Attributes& a) {
  return {{in[0].dtype, in[0].rows / a.get("ranks"), in[0].cols}};
}

template <const Op& opposite>
void reverse(Backward& b) {
  b.give(0, b.graph.apply(opposite, {b.dy()}, b.attributes()));
}

}  // namespace

const Op all_reduce = {.name = "all_reduce",
                       .kind = Op::Kind::transfer,
                       .shape = unchanged,
                       .gradient = reverse<share>,
                       .overwrites = 0,
                       .row_wise = true};

const Op share = {.name = "share",
                  .kind = Op::Kind::layout,
                  .shape = unchanged,
                  .gradient = reverse<all_reduce>,
                  .row_wise = true};

const Op all_gather = {.name = "all_gather",
                       .kind = Op::Kind::transfer,
                       .shape = gathered,
                       .gradient = reverse<reduce_scatter>};

const Op reduce_scatter = {.name = "reduce_scatter",
                           .kind = Op::Kind::transfer,
                           .shape = scattered,
                           .gradient = reverse<all_gather>};

const Op stack = {
    .name = "all_gather", .kind = Op::Kind::transfer, .shape = gathered, .row_wise = true};

}  // namespace sennit::ops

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

const Op all_reduce = {.name = name_of(Transfer::all_reduce),
                       .kind = Op::Kind::transfer,
                       .transfer = Transfer::all_reduce,
                       .shape = unchanged,
                       .gradient = reverse<share>,
                       .recomputed = Op::Recomputed::in_full,
                       .overwrites = 0,
                       .row_wise = true};

const Op share = {.name = "share",
                  .kind = Op::Kind::layout,
                  .shape = unchanged,
                  .gradient = reverse<all_reduce>,
                  .row_wise = true};

/// To keep the gathered rows would undo what sequence parallelism saves.
const Op all_gather = {.name = name_of(Transfer::all_gather),
                       .kind = Op::Kind::transfer,
                       .transfer = Transfer::all_gather,
                       .shape = gathered,
                       .gradient = reverse<reduce_scatter>,
                       .recomputed = Op::Recomputed::always};

const Op reduce_scatter = {.name = name_of(Transfer::reduce_scatter),
                           .kind = Op::Kind::transfer,
                           .transfer = Transfer::reduce_scatter,
                           .shape = scattered,
                           .gradient = reverse<all_gather>,
                           .recomputed = Op::Recomputed::in_full};

const Op stack = {.name = name_of(Transfer::all_gather),
                  .kind = Op::Kind::transfer,
                  .transfer = Transfer::all_gather,
                  .shape = gathered,
                  .recomputed = Op::Recomputed::in_full,
                  .row_wise = true};

const Op all_to_all = {
    .name = name_of(Transfer::all_to_all),
    .kind = Op::Kind::transfer,
    .transfer = Transfer::all_to_all,
    .shape = unchanged,
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(all_to_all, {b.dy(), b.x(2), b.x(1)}, b.attributes()));
        },
    .recomputed = Op::Recomputed::always};

const Op transpose_ranks = {.name = name_of(Transfer::all_to_all),
                            .kind = Op::Kind::transfer,
                            .transfer = Transfer::all_to_all,
                            .shape = unchanged,
                            .gradient = reverse<transpose_ranks>,
                            .recomputed = Op::Recomputed::in_full};

const Op shift = {.name = name_of(Transfer::exchange),
                  .kind = Op::Kind::transfer,
                  .transfer = Transfer::exchange,
                  .shape = unchanged};

const Op sum_segments = {.name = "sum_segments", .shape = unchanged};

const Op encode_int8 = {.name = "encode_int8"};
const Op decode_int8 = {.name = "decode_int8"};

}  // namespace sennit::ops

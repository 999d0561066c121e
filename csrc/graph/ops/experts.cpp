// Takes tokens to their experts and back. No token is dropped, every size is fixed, and the counts
// stay on the device.
//
//     T tokens of a rank     k choices of a token     E experts, L of them on each of e ranks
//
//     x [T, h]  -- all_gather or all_to_all -->  [e T, h]  -- dispatch -->  rows [bound, h]
//                                                                              | grouped_linear,
//                                                                              ...
//     y [T, h]  <-- reduce_scatter, or back --   [e T, h]  <-- combine --   rows [bound, h]
//
// A rank has T k rows on average, and the bound is e T min(k, L), if all tokens choose its experts.
// `cut_rounds` then takes the rows in rounds, so that only one round's are ever in memory.
//
// A gather gives each rank every token. An all-to-all sends a token just to the ranks that it
// chose, once to each: the same buffers, of which only a share travels.

#include "graph/ops/experts.h"

#include "core/arithmetic.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

/// A program has the experts' kernels once for each.
constexpr std::int64_t kMostRounds = 512;

/// A round has space for a quarter more than the mean, so that a second is seldom needed.
constexpr std::int64_t round_rows_for(std::int64_t mean_rows) {
  return mean_rows + ceil_div(mean_rows, 4);
}

const Op sort_by_rank = {
    .name = "sort_by_rank",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      const std::int64_t ranks = a.get("ranks"), tokens = in[0].rows;
      return {{DType::i32, tokens, ranks},
              {DType::i32, ranks, 1},
              {DType::i32, ranks * tokens, in[0].cols}};
    },
    .recomputed = Op::Recomputed::in_full,
};

const Op combine_backward = {
    .name = "combine_backward",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {in[4], in[2]};
    },
    .bytes = [](const Shapes& in, const Shapes&,
                const Attributes&) { return 3 * footprint(in[2]); },
    .overwrites = 0,
};

/// Of a matmul of some rows with one of the matrices that `stacked` has for `offsets`' experts.
double grouped_flops(const Shape& rows, const Shape& stacked, const Shape& offsets) {
  return 2.0 * static_cast<double>(rows.rows) * static_cast<double>(stacked.size()) /
         static_cast<double>(offsets.cols - 1);
}

double flops_with_weight(const Shapes& in, const Attributes&) {
  return grouped_flops(in[0], in[1], in[2]);
}

const Op grouped_input_gradient = {
    .name = "grouped_linear_input_gradient",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{in[0].dtype, in[0].rows, in[1].cols}};
    },
    .flops = flops_with_weight,
    .for_each_group = &linear_input_gradient,
};

Shapes stacked_gradient_shape(const Shapes& in, const Attributes&) {
  return {{DType::f32, (in[2].cols - 1) * in[0].cols, in[1].cols}};
}

const Op grouped_weight_gradient = {
    .name = "grouped_linear_weight_gradient",
    .shape = stacked_gradient_shape,
    .flops =
        [](const Shapes& in, const Attributes& a) {
          return grouped_flops(in[0], stacked_gradient_shape(in, a)[0], in[2]);
        },
    .for_each_group = &linear_weight_gradient,
    .adds_from = 0,
    .may_set = true,
};

const Op grouped_matmul = {
    .name = "grouped_linear",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{in[0].dtype, in[0].rows, in[1].rows / (in[2].cols - 1)}};
    },
    .gradient =
        [](Backward& b) {
          b.give(0, b.graph.apply(grouped_input_gradient, {b.dy(), b.x(1), b.x(2)}));
          b.give(1, b.graph.apply(grouped_weight_gradient, {b.dy(), b.x(0), b.x(2)},
                                  {{"accumulate", true}}));
        },
    .flops = flops_with_weight,
    .for_each_group = &linear,
    .recomputed = Op::Recomputed::in_full,
};

const Op grouped_column_sum = {
    .name = "grouped_column_sum",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{DType::f32, in[1].cols - 1, in[0].cols}};
    },
    .adds_from = 0,
};

const Op grouped_add = {
    .name = "grouped_bias",
    .shape = like_first,
    .gradient =
        [](Backward& b) {
          b.give(0, b.dy());
          b.give(1, b.graph.apply(grouped_column_sum, {b.dy(), b.x(2)}));
        },
    .overwrites = 0,
};

/// The share of the tokens that choose any of one rank's experts, if the load is even.
double share_wanted(std::int64_t experts, std::int64_t own, std::int64_t choices) {
  double unwanted = 1;
  for (std::int64_t i = 0; i < choices; ++i) {
    unwanted *= static_cast<double>(std::max<std::int64_t>(experts - own - i, 0)) /
                static_cast<double>(experts - i);
  }
  return 1 - unwanted;
}

/// Moves values that have a row for each token between the ranks of the expert axis.
class TokenExchange {
 public:
  TokenExchange(Sharder& s, Routing& routing)
      : graph_(s.graph),
        routing_(routing),
        along_(along(MeshAxis::expert, s.options.place)),
        ranks_(s.options.place.axes[MeshAxis::expert].size),
        is_sparse_(ranks_ > 1 && s.options.experts_by_all_to_all) {}

  /// Whether some rows of what arrives stand for no token.
  bool is_sparse() const { return is_sparse_; }

  /// The rows of the tokens that this dispatch takes.
  ValueId own_tokens(ValueId x) {
    return sennit::slice(graph_, x, Dim::rows, routing_.tokens.begin, routing_.tokens.size());
  }

  /// Works out what goes where, and returns the choices of the tokens that will arrive.
  ValueId plan(ValueId ids, std::int64_t experts) {
    if (!is_sparse_) return ranks_ == 1 ? ids : graph_.apply(stack, {ids}, along_);
    const std::int64_t own = experts / ranks_;
    const auto sorted = graph_.add(sort_by_rank, {ids}, {{"ranks", ranks_}, {"experts", own}});
    routing_.rank_places = sorted[0];
    routing_.sent = sorted[1];
    routing_.received = graph_.apply(transpose_ranks, {routing_.sent}, along_);
    routing_.share_sent = share_wanted(experts, own, graph_.shape(ids).cols);
    return graph_.apply(transpose_ranks, {sorted[2]}, along_);
  }

  ValueId send(ValueId x) {
    if (!is_sparse_) return ranks_ == 1 ? x : graph_.apply(all_gather, {x}, along_);
    const ValueId packed = sparsely(dispatch_rows, {x, routing_.rank_places}, packing());
    return sparsely(all_to_all, {packed, routing_.sent, routing_.received}, along_);
  }

  /// Returns each of the rank's own tokens' sum over the ranks.
  ValueId sum_back(ValueId y) {
    if (!is_sparse_) return ranks_ == 1 ? y : graph_.apply(reduce_scatter, {y}, along_);
    const ValueId terms = sparsely(all_to_all, {y, routing_.received, routing_.sent}, along_);
    return sparsely(combine_rows, {kNone, terms, routing_.rank_places, kNone}, packing());
  }

 private:
  Attributes packing() const {
    return {
        {"rows", graph_.shape(routing_.rank_places).size()}, {"first_row", 0}, {"sparse", false}};
  }

  ValueId sparsely(const Op& op, std::vector<ValueId> inputs, const Attributes& attributes) {
    graph_.provenance.load = routing_.share_sent;
    const ValueId made = graph_.apply(op, std::move(inputs), attributes);
    graph_.provenance.load = 1;
    return made;
  }

  Graph& graph_;
  Routing& routing_;
  Attributes along_;
  int ranks_;
  bool is_sparse_;
};

void shard_dispatch(Sharder& s) {
  const AxisPlace& place = s.options.place.axes[MeshAxis::expert];
  Routing& routing = s.routings[routed_rows(s.attributes().get("site"))];
  TokenExchange exchange(s, routing);
  // Each rank has to bring tokens of its own. A gather needs no ids, so it runs beside the router.
  ValueId x = s.input(0, s.tensor.distinct());
  routing.tokens = {0, s.graph.shape(x).rows};
  if (const Attributes& a = s.attributes(); a.has("piece")) {
    routing.tokens = part_of(routing.tokens.size(), a.get("pieces"), a.get("piece"));
  }
  x = exchange.own_tokens(x);
  if (!exchange.is_sparse()) x = exchange.send(x);
  const ValueId own_ids = exchange.own_tokens(s.input(1, s.tensor.distinct()));
  const std::int64_t experts = s.attributes().get("experts"), own = experts / place.size;
  const ValueId ids = exchange.plan(own_ids, experts);
  if (exchange.is_sparse()) x = exchange.send(x);

  const Shape choices = s.graph.shape(ids);
  const std::int64_t mean = s.graph.shape(own_ids).size();
  const std::int64_t bound = choices.rows * std::min(choices.cols, own);
  const std::int64_t round_rows = std::min(bound, round_rows_for(mean));
  const std::int64_t rounds = ceil_div(bound, round_rows);
  require(rounds <= kMostRounds,
          "a rank's experts may get their rows in {} rounds, but the most is {}; lower "
          "parallel.expert",
          rounds, kMostRounds);
  require(rounds * round_rows <= std::numeric_limits<std::int32_t>::max(),
          "a rank's experts may get {} rows, which is over 2^31; lower train.micro_batch", bound);
  const auto sorted = s.graph.add(sort_by_expert, {ids},
                                  {{"first_expert", own * place.rank},
                                   {"experts", own},
                                   {"round_rows", round_rows},
                                   {"rounds", rounds},
                                   {"mean_rows", mean}});
  routing.places = sorted[0];
  routing.offsets = sorted[1];
  const Attributes all{
      {"rows", rounds * round_rows}, {"first_row", 0}, {"sparse", exchange.is_sparse()}};
  s.result(s.graph.apply(dispatch_rows, {x, routing.places}, all), s.tensor.whole());
}

template <const Op& kernel>
void shard_grouped(Sharder& s) {
  const ValueId offsets = s.routings.at(s.logical(0).rows).offsets;
  const ValueId x = s.input(0, s.placements(0)), weight = s.input(1, s.placements(1));
  s.result(s.graph.apply(kernel, {x, weight, offsets}), s.tensor.whole());
}

/// The tokens of the dispatch whose rows are one of the node's inputs.
ValueId combine_piece(Sharder& s, int input, ValueId all_gates) {
  Routing& routing = s.routings.at(s.logical(input).rows);
  TokenExchange exchange(s, routing);
  const ValueId rows = s.input(input, s.placements(input));
  const ValueId gates = exchange.send(exchange.own_tokens(all_gates));
  return exchange.sum_back(s.graph.apply(combine_rows, {kNone, rows, routing.places, gates},
                                         {{"first_row", 0}, {"sparse", exchange.is_sparse()}}));
}

/// After `halve_dispatches`, a third input has the rows of the second half of the tokens.
void shard_combine(Sharder& s) {
  const ValueId gates = s.input(1, s.tensor.distinct(), DType::f32);
  ValueId y = combine_piece(s, 0, gates);
  if (s.inputs() > 2)
    y = s.graph.apply(concat, {y, combine_piece(s, 2, gates)}, {{"dim", Dim::rows}});
  const Shape uncut{DType::f32, s.options.tokens, s.graph.shape(y).cols};
  s.result(s.convert(MeshAxis::tensor, y, uncut, s.tensor.distinct(), s.tensor.resting()),
           s.tensor.resting());
}

void require_routed(const Shape& rows) {
  require(is_routed(rows), "it takes the rows that nn.dispatch gives, not {}", to_string(rows));
}

}  // namespace

const Op sort_by_expert = {
    .name = "sort_by_expert",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      return {in[0], {DType::i32, a.get("rounds"), a.get("experts") + 1}};
    },
    .recomputed = Op::Recomputed::in_full,
};

/// Its rows are k copies of the tokens, so they are made again rather than kept.
const Op dispatch_rows = {
    .name = "dispatch",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      return {{in[0].dtype, a.get("rows"), in[0].cols}};
    },
    .gradient =
        [](Backward& b) {
          b.give(0,
                 b.graph.apply(combine_rows, {b.take(0), b.dy(), b.x(1), kNone}, b.attributes()));
        },
    .bytes = [](const Shapes&, const Shapes& out,
                const Attributes&) { return 2 * footprint(out[0]); },
    .recomputed = Op::Recomputed::always,
};

const Op combine_rows = {
    .name = "combine",
    .shape = [](const Shapes& in, const Attributes&) -> Shapes {
      return {{in[1].dtype, in[2].rows, in[1].cols}};
    },
    .gradient =
        [](Backward& b) {
          b.give(0, b.dy());
          if (b.x(3) == kNone) {
            return b.give(1, b.graph.apply(dispatch_rows, {b.dy(), b.x(2)}, b.attributes()));
          }
          const auto d = b.graph.add(combine_backward, {b.take(3), b.dy(), b.x(1), b.x(2), b.x(3)},
                                     b.attributes());
          b.give(3, d[0]);
          b.give(1, d[1]);
        },
    // Where tokens are sparse, it touches no more of them than it has rows.
    .bytes =
        [](const Shapes& in, const Shapes& out, const Attributes& a) {
          const double rows = footprint(in[1]), tokens = footprint(out[0]);
          return rows + (present(in[0]) ? 2 : 1) *
                            (a.get<bool>("sparse") ? std::min(rows, tokens) : tokens);
        },
    .recomputed = Op::Recomputed::in_full,
    .overwrites = 0,
};

const Op dispatch = {
    .name = "dispatch",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      require_floats(in[0]);
      require(in[0].rows == kTokens && in[1].rows == kTokens,
              "it applies to activations, not weights");
      return {{in[0].dtype, routed_rows(a.get("site")), in[0].cols}};
    },
    .shard = shard_dispatch,
};

const Op grouped_linear = {
    .name = "grouped_linear",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      require_routed(in[0]);
      require(in[0].cols == in[1].cols, "the input is {}, but the weight takes {} features",
              to_string(in[0]), in[1].cols);
      return {{in[0].dtype, in[0].rows, in[1].rows / a.get("experts")}};
    },
    .shard = shard_grouped<grouped_matmul>,
    .on_routed_rows = Op::OnRoutedRows::allowed,
};

const Op grouped_bias = {
    .name = "grouped_bias",
    .shape =
        [](const Shapes& in, const Attributes& a) {
          require(in[0].cols == in[1].cols, "the bias is {}, but there are {} features",
                  to_string(in[1]), in[0].cols);
          return like_first(in, a);
        },
    .shard = shard_grouped<grouped_add>,
    .on_routed_rows = Op::OnRoutedRows::allowed,
};

const Op combine = {
    .name = "combine",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      require_routed(in[0]);
      require_floats(in[1]);
      require(in[1].rows == kTokens && in[1].cols == a.get("choices"),
              "the gates are {}, but each token has {} choices", to_string(in[1]),
              a.get("choices"));
      return {{in[0].dtype, kTokens, in[0].cols}};
    },
    .shard = shard_combine,
    .on_routed_rows = Op::OnRoutedRows::allowed,
};

}  // namespace sennit::ops

#pragma once

#include <cstdint>
#include <string_view>

#include "graph/graph.h"

namespace sennit {

enum class Dim : std::uint8_t { rows, columns };

constexpr std::int64_t extent(const Shape& shape, Dim dim) {
  return dim == Dim::rows ? shape.rows : shape.cols;
}

/// An op that model authors may use, by name.
const Op& find_op(std::string_view name);

/// Operands and attributes are those of docs/kernels.md, unless given here.
namespace ops {

extern const Op add, multiply, affine, exp, log, power, activation, dropout;
extern const Op linear, linear_input_gradient, linear_weight_gradient, embedding, column_sum;
extern const Op norm, rotary, attention, attention_backward;
extern const Op logsumexp, fill, copy, sum;

extern const Op compare, select, clamp, join_heads, split_heads, causal_conv, delta_rule;
extern const Op top_k, keep_top_groups, take;

/// `linear`, in fp32 whatever the run's precision.
extern const Op linear_fp32;
/// The first makes the factors of the two matmuls. Its attributes are those of `quantizing`.
extern const Op quantize, fp8_linear, fp8_weight_gradient;
/// `quantize`, of what these kernels would make, which is then never stored.
extern const Op quantize_norm, quantize_activation, quantize_activation_backward;
extern const Op activation_backward, attention_peaks;
/// (x, w) -> x times w. Sharding turns it into `linear_input_gradient`, which is that matmul.
extern const Op matmul;
/// (x) -> the sum of each row. Sharding turns it into a matmul with a column of ones.
extern const Op row_sum;
/// (x) -> x in fp32, whatever the run's precision. It takes ids too.
extern const Op to_fp32;
/// (x) -> x, through which no gradient passes.
extern const Op detach;

/// (logits, targets) -> each token's loss. Sharding turns it into the kernels of the loss.
extern const Op token_loss;
/// (x) -> for each token, the sum of a column over its document, or its `whole_sequence`.
extern const Op document_sum;

/// (x, ids) -> a row for each of a token's choices among `experts`, on the rank of its expert.
extern const Op dispatch;
/// (rows, w) -> each row times the transpose of its own expert's matrix.
extern const Op grouped_linear;
/// (rows, bias) -> each row plus its own expert's row of the bias.
extern const Op grouped_bias;
/// (rows, gates) -> the sum of each token's rows, times the gates of its `choices`.
extern const Op combine;
/// (ids) -> nothing. Adds the choices to the step's counts for the block's `router`.
extern const Op record_load;
/// (ids) -> each of the `experts`' share of the choices, in each token's sequence.
extern const Op sequence_shares;

/// (x) -> `size` rows or columns of x from `begin`, along `dim`.
extern const Op slice;
/// (x...) -> all of them, side by side along `dim`.
extern const Op concat;
/// (x, total) -> nothing. Adds x to a slot: the one side effect in a graph.
extern const Op accumulate;

/// Collectives along an axis of the mesh; gathers and scatters go by rows.
extern const Op all_reduce, all_gather, reduce_scatter;
/// (x) -> x, which from here on each rank uses in its own way, so that its gradients are summed.
extern const Op share;
/// Every rank's x, stacked. No gradient passes.
extern const Op stack;
/// (x, sent, received) -> segment r of each rank's x, on rank r. The counts are the rows of each
/// segment that travel.
extern const Op all_to_all;
/// (x) -> the same for whole segments.
extern const Op transpose_ranks;
/// (x) -> the x of the rank that is `distance` before this one, counting round the axis.
extern const Op shift;
/// These do part of a collective's work. The last two are in no graph.
extern const Op sum_segments, encode_int8, decode_int8;

}  // namespace ops

ValueId slice(Graph& graph, ValueId x, Dim dim, std::int64_t begin, std::int64_t size);
ValueId filled(Graph& graph, Shape shape, double value);
inline ValueId zeros(Graph& graph, Shape shape) { return filled(graph, shape, 0); }
ValueId cast(Graph& graph, ValueId x, DType dtype);

/// A value that belongs at `begin` along some dim of a larger one.
struct Patch {
  std::int64_t begin = 0;
  ValueId value = kNone;
};

/// The patches, which are in order and do not overlap, with zeros around them up to `length`.
ValueId assemble(Graph& graph, const std::vector<Patch>& patches, Dim dim, std::int64_t length);

}  // namespace sennit

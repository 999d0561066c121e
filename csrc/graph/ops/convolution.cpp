// A short causal convolution of each feature along the tokens. Tensor ranks take some of the
// features. A context rank's chunk needs just the last rows before it, so only those travel:
//
//     y = causal_conv(x)    ->    ends = all_gather(the last rows of each chunk of x)
//                                 y = causal_conv(each chunk of x, after the ends before it)

#include "core/arithmetic.h"
#include "core/zigzag.h"
#include "graph/ops/rules.h"

namespace sennit::ops {
namespace {

enum ConvolutionInput : std::uint8_t { kX, kWeight, kPositions };

constexpr std::int64_t kMostTaps = 64;

const Op conv_input_gradient = {
    .name = "causal_conv_input_gradient",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      const std::int64_t length = a.get("seq_len");
      return {{in[0].dtype, in[0].rows / length * (a.get("history") + length), in[0].cols}};
    },
};

const Op conv_weight_gradient = {
    .name = "causal_conv_weight_gradient",
    .shape = [](const Shapes& in, const Attributes& a) -> Shapes {
      return {{DType::f32, in[0].cols, a.get("taps")}};
    },
    .adds_from = 0,
};

Shapes convolution_shape(const Shapes& in, const Attributes& a) {
  const Shape &x = in[kX], &weight = in[kWeight];
  if (a.has("seq_len")) {
    const std::int64_t length = a.get("seq_len");
    return {{x.dtype, x.rows / (a.get("history") + length) * length, x.cols}};
  }
  require_floats(x);
  require(x.rows == kTokens, "it applies to activations, not weights");
  require(weight.rows == x.cols, "the weight is {}, but needs a row for each of {} features",
          to_string(weight), x.cols);
  require(weight.cols <= kMostTaps, "it is {} tokens wide, but the most is {}", weight.cols,
          kMostTaps);
  return {x};
}

/// Each of the rank's chunks, after `count` runs of `run` rows that end the chunks before it.
ValueId with_history(Sharder& s, ValueId x, std::int64_t run, std::int64_t count) {
  Graph& graph = s.graph;
  const Zigzag zigzag{s.context.size, s.options.seq_len};
  const std::int64_t chunk = zigzag.chunk(), chunks = s.options.tokens / chunk;
  std::vector<ValueId> parts;
  for (std::int64_t own = 0; own < chunks; ++own) {
    parts.push_back(sennit::slice(graph, x, Dim::rows, (own + 1) * chunk - run, run));
  }
  const ValueId ends = graph.apply(all_gather, {graph.apply(concat, parts, {{"dim", Dim::rows}})},
                                   along(MeshAxis::context, s.options.place));
  parts.clear();
  for (std::int64_t own = 0; own < chunks; ++own) {
    const std::int64_t index =
        zigzag.logical_row(s.context.rank, own * chunk) % zigzag.seq_len / chunk;
    for (std::int64_t before = index - count; before < index; ++before) {
      const bool is_late = before >= zigzag.ranks;
      const std::int64_t rank = is_late ? 2 * zigzag.ranks - 1 - before : before;
      const std::int64_t place = rank * chunks + own / 2 * 2 + (is_late ? 1 : 0);
      parts.push_back(before < 0 ? zeros(graph, {graph.shape(x).dtype, run, graph.shape(x).cols})
                                 : sennit::slice(graph, ends, Dim::rows, place * run, run));
    }
    parts.push_back(sennit::slice(graph, x, Dim::rows, own * chunk, chunk));
  }
  return graph.apply(concat, parts, {{"dim", Dim::rows}});
}

void shard_convolution(Sharder& s) {
  // Every rank needs whole sequences, so the features are split even if the weight is not.
  int parts = static_cast<int>(std::min<std::int64_t>(s.tensor.size, s.logical(kX).cols));
  if (s.tensor.size % parts != 0) parts = 1;
  if (s.placement(kX).splits(Dim::columns)) parts = s.placement(kX).parts;
  if (s.placement(kWeight).splits(Dim::rows)) parts = s.placement(kWeight).parts;
  const auto split = [&](Dim dim) {
    return s.tensor.size == 1 ? kReplicated : Placement::split(dim, parts);
  };
  ValueId x = s.input(kX, split(Dim::columns));
  const ValueId weight = s.input(kWeight, split(Dim::rows));
  const ValueId positions =
      s.options.document_mask ? s.graph.read(columns::positions, s.options.tokens) : kNone;

  const std::int64_t chunk = Zigzag{s.context.size, s.options.seq_len}.chunk();
  const std::int64_t reach = s.context.size > 1 ? s.logical(kWeight).cols - 1 : 0;
  const std::int64_t run = std::min(reach, chunk), count = reach > 0 ? ceil_div(reach, run) : 0;
  if (count > 0) x = with_history(s, x, run, count);
  s.emit({x, weight, positions}, split(Dim::columns),
         {{"seq_len", chunk}, {"history", run * count}});
}

}  // namespace

/// Authors give no positions; sharding adds them.
const Op causal_conv = {
    .name = "causal_conv",
    .shape = convolution_shape,
    .shard = shard_convolution,
    .gradient =
        [](Backward& b) {
          const Attributes a = b.attributes().with("taps", b.graph.shape(b.x(kWeight)).cols);
          b.give(kX,
                 b.graph.apply(conv_input_gradient, {b.dy(), b.x(kWeight), b.x(kPositions)}, a));
          b.give(kWeight,
                 b.graph.apply(conv_weight_gradient, {b.dy(), b.x(kX), b.x(kPositions)}, a));
        },
};

}  // namespace sennit::ops

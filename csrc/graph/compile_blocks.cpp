#include "graph/compile_blocks.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "graph/caches.h"
#include "graph/expert_overlap.h"
#include "graph/loss_chunks.h"
#include "graph/lowering.h"
#include "graph/qk_clip.h"
#include "graph/quantization.h"
#include "graph/rounds.h"
#include "graph/tensor_overlap.h"
#include "graph/transfer_order.h"

namespace sennit {
namespace {

/// All that a block's routines depend on.
struct Signature {
  Graph graph;
  std::vector<Term> terms;
  Shapes inputs;  ///< as this rank gets them
  std::vector<Placements> weights;
  FusionKeys fusion_keys;
  std::vector<bool> frozen, is_fp8;
  bool passes_gradient = false, is_last = false;

  friend bool operator==(const Signature&, const Signature&) = default;
};

/// A tied weight has a group of its own, and a row-parallel one is not cut along the rows that
/// join.
std::optional<FusionKey> fusion_key(const Parameter& parameter, Placement on_tensor, bool tied) {
  const bool is_row_parallel = parameter.dims.size() == 2 && on_tensor.splits(Dim::columns);
  if (tied || is_row_parallel) return std::nullopt;
  return FusionKey{.is_split = on_tensor.kind == Placement::Kind::split,
                   .is_frozen = parameter.frozen,
                   .is_uneven = extent(parameter.shape(), on_tensor.dim) % on_tensor.parts != 0};
}

void check_whole_blocks(const Parameter& parameter, const MeshPlace& place, std::int64_t grain) {
  const Shape part = place.local_shape(parameter.shape(), place.place(parameter));
  if (part.rows % grain == 0 && part.cols % grain == 0) return;
  refuse(
      "parallel.tensor={} cuts {} into parts of {}, which would cut FP8's blocks of {}; use fewer "
      "tensor ranks",
      place.tensor().size, parameter.name, to_string(part), grain);
}

/// Each chunk passes over the head's weight three times, so chunks are as tall as that weight is
/// wide, and their logits as large as it. A small vocabulary is not worth cutting so finely.
ChunkRows chunk_rows(const Model& model, const Signature& block, const BlockOptions& options) {
  if (options.loss_rows > 0) return {options.loss_rows, options.loss_row_multiple};
  const Graph& last = model.blocks.back().graph;
  const std::int64_t ids = ceil_div(last.shape(last.outputs[0]).cols, options.place.tensor().size);
  const std::int64_t width = block.inputs.empty() ? 0 : block.inputs[0].cols;
  return {std::max({width, std::int64_t{512}, kMiB / ids})};
}

/// In place of a term's metric. It is 0 for the tokens that do not count, and the host divides its
/// sum by the others.
constexpr int kCrossEntropy = -1;

/// Adds a term to the step's sums, and returns the gradient that it has if it is part of the loss.
ValueId close_term(Graph& graph, Term term, Placement placement, const ShardingOptions& options) {
  const AxisPlace& tensor = options.place.tensor();
  graph.provenance = {};
  const Range rows = tensor.box({DType::f32, options.tokens, 1}, placement).rows;
  const auto own_rows = [&](BatchColumn column) {
    return slice(graph, graph.read(column, options.tokens), Dim::rows, rows.begin, rows.size());
  };
  const ValueId weights = own_rows(columns::loss_weights);
  const bool is_mean = term.metric != kCrossEntropy;
  const ValueId counted = graph.apply(
      ops::multiply, {term.value, is_mean ? weights : own_rows(columns::token_weights)});
  // Where every tensor rank has the same term, all but the first add it to a sum that nobody reads.
  const bool spare = (placement == kReplicated || placement == kShared) && tensor.rank != 0;
  Slot sum = is_mean ? Slot{Slot::Kind::metric, term.metric} : Slot{Slot::Kind::loss};
  if (spare) sum = {Slot::Kind::spare_loss};
  const ValueId total = graph.read(sum, {DType::f64, 1, 1});
  graph.add(ops::accumulate, {graph.apply(ops::sum, {counted}, {{"squared", false}}), total});
  if (placement != kShared) return weights;
  return graph.apply(ops::affine, {weights}, {{"scale", 1.0 / tensor.size}, {"shift", 0}});
}

std::vector<View> views_of(const Shapes& shapes, std::int64_t row_padding) {
  std::vector<View> views;
  for (const Shape& shape : shapes) views.push_back({shape, row_stride(shape, row_padding)});
  return views;
}

/// Sets the traced graph's outputs to those that it passes on for this purpose, and returns the
/// terms that it adds to the step's sums.
std::vector<Term> choose_results(const Model& model, const Signature& block, Purpose purpose,
                                 Graph& traced) {
  std::vector<Term> terms = block.terms;
  std::erase_if(terms, [&](const Term& term) {
    const bool is_validated = model.metrics[term.metric].is_validated;
    return purpose != Purpose::train && !(purpose == Purpose::evaluate && is_validated);
  });
  if (!block.is_last || purpose == Purpose::sample) return terms;
  const ValueId logits = std::exchange(traced.outputs, {})[0];
  const auto cross_entropy = [&] {
    return traced.apply(ops::token_loss, {logits, traced.read(columns::targets)});
  };
  if (purpose == Purpose::score) {
    traced.outputs = {cross_entropy()};
  } else if (!(purpose == Purpose::train ? model.has_own_loss : model.validates_own_loss())) {
    terms.push_back({cross_entropy(), kCrossEntropy});
  }
  return terms;
}

CompiledBlock compile(const Model& model, const Signature& block, const BlockOptions& options) {
  const bool training = options.purpose == Purpose::train;
  const int own_length = options.seq_len / options.place.axes[MeshAxis::context].size;
  const ShardingOptions sharding{.place = options.place,
                                 .dtype = options.dtype,
                                 .seq_len = options.seq_len,
                                 .tokens = std::int64_t{options.micro_batch} * own_length,
                                 .training = training,
                                 .document_mask = options.document_mask,
                                 .experts_by_all_to_all = options.experts_by_all_to_all,
                                 .passes_to_host = block.is_last};
  CompiledBlock compiled{.passes_gradient = training && block.passes_gradient};

  Graph traced = block.graph;
  const std::vector<Term> terms = choose_results(model, block, options.purpose, traced);
  int passed = static_cast<int>(traced.outputs.size());
  for (const Term& term : terms) traced.outputs.push_back(term.value);
  const auto is_dispatch = [](const Node& node) { return node.op == &ops::dispatch; };
  if (options.overlapped.contains(MeshAxis::expert) &&
      std::ranges::any_of(traced.nodes, is_dispatch) &&
      sharding.tokens / options.place.tensor().size >= 2 * options.least_piece_rows) {
    traced = halve_dispatches(traced);
    compiled.in_pieces = MeshAxis::expert;
  }
  auto [graph, placements] = shard(traced, block.weights, sharding, passed);
  if (training && options.qk_clip) record_peaks(graph, traced, *options.qk_clip);
  graph = fuse_rotaries(fuse_neighbours(fuse_matmuls(graph, block.fusion_keys, compiled.runs)));
  if (model.cached_tokens > 0 && options.purpose == Purpose::sample) {
    expect(options.document_mask && options.micro_batch == 1 && own_length == options.seq_len,
           "decoding takes one whole sequence at a time, with its positions");
    Shapes caches;
    graph = add_caches(graph, model.cached_tokens, caches);
    compiled.caches = views_of(caches, options.row_padding);
    passed += static_cast<int>(caches.size());
  }
  // What goes to the host can be made a chunk at a time too.
  graph = chunk_loss(graph, block.is_last ? 0 : passed, chunk_rows(model, block, options),
                     compiled.warnings);
  graph = cut_rounds(fuse_residuals(graph));

  std::vector<ValueId> seeds(graph.outputs.size(), kNone);
  for (int i = 0; i < seeds.size(); ++i) {
    if (i < passed) {
      seeds[i] = graph.read({Slot::Kind::output_gradient, i}, graph.shape(graph.outputs[i]));
      continue;
    }
    const int metric = terms[i - passed].metric;
    const ValueId seed = close_term(graph, {graph.outputs[i], metric}, placements[i], sharding);
    if (metric == kCrossEntropy || model.metrics[metric].is_loss) seeds[i] = seed;
  }
  if (!training) seeds.clear();
  Differentiated both = differentiate(
      std::move(graph), seeds, compiled.passes_gradient ? block.inputs : Shapes{}, block.frozen);
  both.graph.outputs.resize(passed);
  pass_live_rows(both.graph);
  if (options.fp8 && std::ranges::count(block.is_fp8, true) > 0) {
    both = quantize_matmuls(both, block.is_fp8, *options.fp8, options.fuses_quantization);
  }
  fuse_loss_gradients(both);
  Phases phases = order_phases(both, options.keep, options.split_backward);
  for (std::vector<int>& phase : phases) order_transfers(both.graph, phase);
  if (options.overlapped.contains(MeshAxis::tensor) &&
      overlap_tensor_collectives(both, phases, options.place.tensor(), options.least_piece_rows)) {
    compiled.in_pieces = compiled.in_pieces.with(MeshAxis::tensor);
  }
  compiled.routines = lower(alias_values(both, phases), options.row_padding);

  compiled.inputs = views_of(block.inputs, options.row_padding);
  compiled.outputs = views_of(both.graph.shapes(both.graph.outputs), options.row_padding);
  const auto first_update = compiled.outputs.end() - std::ssize(compiled.caches);
  compiled.cache_updates.assign(first_update, compiled.outputs.end());
  compiled.outputs.erase(first_update, compiled.outputs.end());
  std::vector<bool> joined(block.weights.size());
  for (const WeightRun& run : compiled.runs) {
    for (const int slot : run) joined[slot] = true;
  }
  for (int slot = 0; slot < joined.size(); ++slot) {
    if (!joined[slot]) compiled.runs.push_back({slot});
  }
  return compiled;
}

}  // namespace

std::vector<std::shared_ptr<const CompiledBlock>> compile_blocks(const Model& model,
                                                                 const BlockOptions& options) {
  const std::vector<std::vector<int>> users = model.users();
  std::vector<std::pair<Signature, std::shared_ptr<const CompiledBlock>>> known;
  std::vector<std::shared_ptr<const CompiledBlock>> compiled;
  const std::vector<bool> is_fp8 =
      options.fp8 ? fp8_parameters(model, *options.fp8) : std::vector<bool>(users.size());
  bool learning = false;
  for (const Block& block : model.blocks) {
    Signature signature{.graph = block.graph,
                        .terms = block.terms,
                        .passes_gradient = learning,
                        .is_last = &block == &model.blocks.back()};
    if (!compiled.empty()) {
      for (const View& input : compiled.back()->outputs) signature.inputs.push_back(input.shape);
    }
    for (const int id : block.parameters) {
      const Parameter& parameter = model.parameters[id];
      const Placements placements = options.place.place(parameter);
      signature.weights.push_back(placements);
      std::optional<FusionKey>& key = signature.fusion_keys.emplace_back(
          fusion_key(parameter, placements[MeshAxis::tensor], users[id].size() > 1));
      if (key && !options.update_rules.empty()) key->update_rule = options.update_rules[id];
      if (key) key->is_fp8 = is_fp8[id];
      if (key && options.separates_copies) key->parts = placements[MeshAxis::tensor].parts;
      if (options.fp8 && is_fp8[id])
        check_whole_blocks(parameter, options.place, options.fp8->grain);
      signature.is_fp8.push_back(is_fp8[id]);
      signature.frozen.push_back(parameter.frozen);
      learning = learning || !parameter.frozen;
    }
    auto found = std::find_if(known.begin(), known.end(),
                              [&](const auto& entry) { return entry.first == signature; });
    if (found == known.end()) {
      try {
        auto routines = std::make_shared<const CompiledBlock>(compile(model, signature, options));
        found = known.emplace(found, std::move(signature), std::move(routines));
      } catch (const Refusal& refusal) {
        refuse("{} (in {})", refusal.what(), block.name);
      }
    }
    compiled.push_back(found->second);
  }
  return compiled;
}

double model_flops(const Model& model, int seq_len) {
  const auto flops_of = [&](const Model& which, Purpose purpose) {
    double flops = 0;
    for (const auto& block :
         compile_blocks(which, {.purpose = purpose, .seq_len = seq_len, .micro_batch = 1})) {
      for (const Routine& routine : block->routines) flops += routine.flops;
    }
    return flops;
  };
  const double forward = flops_of(model, Purpose::evaluate);
  if (forward == 0 || std::ranges::none_of(model.parameters, &Parameter::frozen))
    return 3 * forward;
  Model thawed = model;
  for (Parameter& parameter : thawed.parameters) parameter.frozen = false;
  return 3 * forward * flops_of(model, Purpose::train) / flops_of(thawed, Purpose::train);
}

std::vector<std::string> warnings_of(
    const std::vector<std::shared_ptr<const CompiledBlock>>& blocks) {
  std::vector<std::string> all;
  for (const auto& block : blocks) {
    for (const std::string& warning : block->warnings) {
      if (std::ranges::find(all, warning) == all.end()) all.push_back(warning);
    }
  }
  return all;
}

}  // namespace sennit

#include "program/layout.h"

#include <algorithm>
#include <numeric>

#include "config/scalars.h"
#include "core/arithmetic.h"
#include "graph/qk_clip.h"
#include "program/fp8_recipes.h"
#include "program/micro_batches.h"

namespace sennit {
namespace {

Mesh resolve_mesh(const Model& model, const ParallelConfig& parallel, int ranks) {
  check_tensor_size(model, parallel.tensor);
  const std::int64_t replica = std::int64_t{parallel.tensor} * parallel.pipeline * parallel.context;
  if (ranks % replica != 0) {
    refuse(
        "parallel.tensor ({}) times parallel.pipeline ({}){} has to divide the number of ranks, "
        "which is {}; launch a multiple of {}",
        parallel.tensor, parallel.pipeline,
        parallel.context > 1 ? fmt::format(" times parallel.context ({})", parallel.context) : "",
        ranks, replica);
  }
  check_expert_size(model, parallel.expert, ranks / parallel.pipeline);
  const auto data = static_cast<int>(ranks / replica);
  if (parallel.shard_group && parallel.zero == 0) {
    refuse("parallel.shard_group has nothing to shard with parallel.zero=0; remove one of the two");
  }
  const int shards = parallel.zero == 0 ? 1 : parallel.shard_group.value_or(data);
  if (data % shards != 0) {
    refuse("parallel.shard_group is {}, which does not divide the {} data-parallel ranks", shards,
           data);
  }
  const Mesh mesh = Mesh()
                        .with(MeshAxis::pipeline, parallel.pipeline)
                        .with(MeshAxis::replica, data)
                        .with(MeshAxis::context, parallel.context)
                        .with(MeshAxis::tensor, parallel.tensor)
                        .with(MeshAxis::expert, parallel.expert);
  return with_shards(mesh, shards, parallel.zero > 0 && model.has_experts());
}

void check_context_size(int context, int seq_len) {
  if (context == 1 || seq_len % (2 * context) == 0) return;
  refuse(
      "parallel.context is {}, so each sequence is cut into {} equal chunks, but data.seq_len is "
      "{}; use a multiple of {}",
      context, 2 * context, seq_len, 2 * context);
}

bool crosses_nodes(const Layout& layout, MeshAxes axes) {
  return levels_along(layout.mesh, axes, layout.target.node_ranks).across > 1;
}

bool takes_all_to_all(const ParallelConfig& parallel, const Layout& layout) {
  if (parallel.expert_transfer != ExpertTransfer::automatic) {
    return parallel.expert > 1 && parallel.expert_transfer == ExpertTransfer::all_to_all;
  }
  return crosses_nodes(layout, MeshAxis::expert);
}

/// Within a node, a CPU's transfers take the very cores that the matmuls want, and the experts'
/// take less time than their grouped matmuls would lose.
void resolve_overlap(const ParallelConfig& parallel, Layout& layout) {
  for (const MeshAxis axis : {MeshAxis::tensor, MeshAxis::expert}) {
    const bool pays =
        crosses_nodes(layout, axis) || (axis == MeshAxis::tensor && layout.target.uses_nccl);
    if (layout.mesh.size(axis) == 1 || !parallel.overlap.value_or(pays)) continue;
    layout.overlapped = layout.overlapped.with(axis);
  }
  if (!parallel.overlap) layout.least_piece_rows = layout.target.least_piece_rows;
}

/// A ring of NCCL's leaves each node only once, so two levels alone would save it little.
void resolve_levels(const ParallelConfig& parallel, Layout& layout) {
  const bool compresses = parallel.compress != Compression::none;
  const bool are_needed = compresses || (parallel.keep_in_node && layout.shards_weights);
  if (are_needed && !parallel.two_level.value_or(true)) {
    refuse("parallel.{} needs two levels, but parallel.two_level is false; remove one of the two",
           compresses ? "compress" : "keep_in_node");
  }
  layout.has_two_levels = parallel.two_level.value_or(are_needed || !layout.target.uses_nccl);
  layout.keeps_in_node = parallel.keep_in_node;
  layout.compression = parallel.compress;
}

/// NCCL rounds a bf16 sum at every hop, which is only once between two ranks. A key's gradient has
/// a term from every context rank, and those may be many.
MeshAxes widened_sums(const ParallelConfig& parallel, const Target& target, const Mesh& mesh) {
  MeshAxes axes;
  if (!target.uses_nccl || target.dtype != DType::bf16) return axes;
  for (const MeshAxis axis : {MeshAxis::context, MeshAxis::tensor, MeshAxis::expert}) {
    const bool is_wanted = axis == MeshAxis::context || parallel.reduce_dtype == ReduceDtype::fp32;
    if (is_wanted && mesh.size(axis) > 2) axes = axes.with(axis);
  }
  return axes;
}

void check_stages(const Model& model, const Layout& layout) {
  const int stages = layout.schedule.stages(), blocks = static_cast<int>(model.blocks.size());
  if (stages > 1 && blocks < 2) {
    refuse("a pipeline of {} stages needs a model of at least two blocks", stages);
  }
  const std::vector<int>& given = layout.stage_layers;
  if (given.empty()) return;
  const std::int64_t layers = std::accumulate(given.begin(), given.end(), std::int64_t{0});
  if (given.size() != stages || layers != blocks - 2) {
    refuse(
        "parallel.stage_layers puts {} layers on {} stages, but there are {} layers and {} stages",
        layers, given.size(), blocks - 2, stages);
  }
}

Tiers resolve_tiers(const OffloadConfig& offload) {
  // A program stages up to about 30 tiles, which should be a small part of what it may use.
  const std::int64_t share = offload.host_memory.value_or(kGiB * kGiB) / 256;
  return {.weights = static_cast<Tier>(offload.parameters),
          .optimizer = static_cast<Tier>(offload.optimizer),
          .activations = static_cast<Tier>(offload.activations),
          .device_share = offload.device_share,
          .early_share = offload.early_share,
          .tile_bytes = std::clamp<std::int64_t>(share / kMiB, 1, 16) * kMiB};
}

}  // namespace

HolderAxes holder_axes(MeshView view, bool uses_zero) {
  using enum MeshAxis;
  if (view == MeshView::experts) return {expert_shard, expert_replica};
  return uses_zero ? HolderAxes{{shard, context}, replica} : HolderAxes{shard, {replica, context}};
}

Mesh with_shards(const Mesh& mesh, int shards, bool shards_experts) {
  const int sharers = shards * mesh.size({MeshAxis::context, MeshAxis::tensor});
  const int expert = mesh.size(MeshAxis::expert);
  return mesh.with(MeshAxis::replica, mesh.size(kDataAxes) / shards)
      .with(MeshAxis::shard, shards)
      .with(MeshAxis::expert_shard, shards_experts ? std::lcm(sharers, expert) / expert : 1);
}

MeshPlace Layout::place_of(int rank) const {
  MeshPlace place;
  for (const MeshAxis axis : kMeshAxes) {
    if (axis == MeshAxis::pipeline || mesh.size(axis) == 1) continue;
    place.axes[axis] = {.size = mesh.size(axis),
                        .rank = mesh.index(rank, axis),
                        .splits_tokens = axis != MeshAxis::tensor || sequence};
  }
  return place;
}

StatePolicy Layout::state_policy(int group, MeshView view) const {
  return {.dtype = target.dtype,
          .shard_axes = holders(view).sharded_over,
          .shards_gradients = shards_gradients,
          .shards_weights = shards_weights,
          .weights = tiers.weights,
          .gradients = tiers.gradients(group),
          .optimizer = tiers.optimizer,
          .keeps_average = keeps_average};
}

bool is_table_file(std::string_view schedule) {
  return config::lowercase(schedule).ends_with(".csv");
}

Layout resolve_layout(const Model& model, const Config& config, int ranks, const Target& target,
                      std::string_view table) {
  const ParallelConfig& parallel = config.parallel;
  check_model(model, config.data.seq_len);
  check_context_size(parallel.context, config.data.seq_len);
  const bool trains = !std::ranges::all_of(model.parameters, &Parameter::frozen);
  if (trains && config.optimizer.qk_clip) find_clipped_heads(model);  // a plan refuses it too
  Layout layout{.target = target,
                .mesh = resolve_mesh(model, parallel, ranks),
                .sequence = parallel.sequence && parallel.tensor > 1,
                .seq_len = config.data.seq_len,
                .document_mask = config.data.masks_documents(),
                .stage_layers = parallel.stage_layers,
                .window_bytes = parallel.window,
                .tiers = resolve_tiers(config.offload),
                .fp8 = choose_fp8_recipe(model, config, target),
                .keeps_average = config.optimizer.ema.has_value(),
                .qk_clip = config.optimizer.qk_clip};
  const Mesh& mesh = layout.mesh;
  layout.widened_sums = widened_sums(parallel, target, mesh);
  layout.experts_by_all_to_all = takes_all_to_all(parallel, layout);
  resolve_overlap(parallel, layout);
  switch (config.train.recompute) {
    case Recompute::none: layout.keep = Keep::all; break;
    case Recompute::selective: layout.keep = Keep::costly; break;
    case Recompute::full: layout.keep = Keep::inputs; break;
  }

  resolve_micro_batches(model, config, table, layout);
  check_stages(model, layout);

  const bool has_sharers =
      mesh.size({MeshAxis::shard, MeshAxis::context}) > 1 || mesh.size(MeshAxis::expert_shard) > 1;
  layout.shards_optimizer = has_sharers && parallel.zero >= 1;
  layout.shards_gradients = has_sharers && parallel.zero >= 2;
  layout.shards_weights = has_sharers && parallel.zero >= 3;
  resolve_levels(parallel, layout);
  smaller_batches(layout, config);  // so that a plan refuses what a run would
  return layout;
}

}  // namespace sennit

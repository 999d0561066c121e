#include "program/layout.h"

#include <algorithm>
#include <numeric>

#include "config/limits.h"
#include "config/scalars.h"
#include "core/arithmetic.h"
#include "graph/qk_clip.h"
#include "program/fp8_recipes.h"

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

/// Under sequence parallelism, and wherever they route tokens, the tensor ranks take equal parts of
/// a micro-batch.
bool splits_evenly(const Model& model, const Layout& layout, int micro_batch) {
  const std::int64_t tokens = std::int64_t{micro_batch} * layout.own_length();
  return tokens % layout.mesh.size(MeshAxis::tensor) == 0 ||
         !(layout.sequence || model.has_experts() || !model.routers.empty());
}

/// What `auto` may come to, smallest first: the sizes that are no more than the device takes, and
/// that leave a pipeline little idle time. If there is none, it has the smallest that is possible.
std::vector<int> automatic_micro_batches(const Model& model, const Config& config,
                                         const Layout& layout) {
  const Mesh& mesh = layout.mesh;
  const Target& target = layout.target;
  const int share = config.train.global_batch / mesh.size(kDataAxes);
  const int wanted_count =
      mesh.size(MeshAxis::pipeline) > 1 ? 4 * mesh.size(MeshAxis::pipeline) : 1;
  const std::int64_t most_tokens = memory_sets_micro_batch(config, target)
                                       ? target.most_micro_batch_tokens
                                       : target.micro_batch_tokens * mesh.size(MeshAxis::tensor);
  int common = share;
  for (const BatchStage& stage : config.train.batch_schedule) {
    common = std::gcd(common, stage.global_batch / mesh.size(kDataAxes));
  }
  std::vector<int> sizes;
  for (int size = 1; size <= share; ++size) {
    if (common % size != 0 || !splits_evenly(model, layout, size)) continue;
    const bool small =
        std::int64_t{size} * layout.own_length() <= most_tokens && share / size >= wanted_count;
    if (!sizes.empty() && !small) break;
    sizes.push_back(size);
  }
  if (sizes.empty()) sizes.push_back(1);
  return sizes;
}

int resolve_micro_batch(const Model& model, const Config& config, const Layout& layout) {
  const Mesh& mesh = layout.mesh;
  if (config.train.global_batch % mesh.size(kDataAxes) != 0) {
    refuse(
        "train.global_batch is {}, which {} data-parallel ranks cannot share equally; use a "
        "multiple of {}",
        config.train.global_batch, mesh.size(kDataAxes), mesh.size(kDataAxes));
  }
  const int share = config.train.global_batch / mesh.size(kDataAxes);
  const int chosen = config.train.micro_batch
                         ? *config.train.micro_batch
                         : automatic_micro_batches(model, config, layout).back();
  if (share % chosen != 0) {
    refuse(
        "train.micro_batch is {}, which does not divide the {} sequences that each of {} "
        "data-parallel ranks takes",
        chosen, share, mesh.size(kDataAxes));
  }
  if (!splits_evenly(model, layout, chosen)) {
    const bool routes = model.has_experts() || !model.routers.empty();
    refuse(
        "{} cannot share a micro-batch's {} tokens equally among {} tensor ranks; change "
        "data.seq_len or train.micro_batch{}",
        routes ? "a model with experts" : "parallel.sequence",
        std::int64_t{chosen} * layout.own_length(), mesh.size(MeshAxis::tensor),
        routes ? "" : ", or set parallel.sequence=false");
  }
  return chosen;
}

ScheduleSize schedule_size(const Config& config, const Layout& layout) {
  return {layout.mesh.size(MeshAxis::pipeline), config.parallel.virtual_stages,
          config.train.global_batch / layout.mesh.size(kDataAxes) / layout.micro_batch};
}

/// A program has a call of each of these for each micro-batch.
std::int64_t blocks_or_stages(const Model& model, const ScheduleSize& size) {
  return std::max(std::ssize(model.blocks), std::int64_t{size.ranks} * size.virtual_stages);
}

/// Before anything is made that grows with these.
void check_limits(const Model& model, const Layout& layout, const ScheduleSize& size) {
  if (const auto tokens = std::int64_t{layout.micro_batch} * layout.seq_len;
      tokens > limits::kMicroBatchTokens) {
    refuse("train.micro_batch times data.seq_len is {} tokens, but the most is {}; lower one",
           tokens, limits::kMicroBatchTokens);
  }
  if (const auto stages = std::int64_t{size.ranks} * size.virtual_stages;
      stages > limits::kStages) {
    refuse("parallel.pipeline times parallel.virtual_stages is {}, but the most is {}; lower one",
           stages, limits::kStages);
  }
  const std::int64_t blocks = blocks_or_stages(model, size);
  if (blocks * size.micro_batches > limits::kBlockCalls) {
    refuse(
        "{} micro-batches a step are too many for {} {}, as their product may be {} at most; raise "
        "train.micro_batch, use more data-parallel ranks, or lower train.global_batch",
        size.micro_batches, blocks,
        blocks > std::ssize(model.blocks) ? "stages" : "blocks (the layers, and two)",
        limits::kBlockCalls);
  }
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
  layout.micro_batch = resolve_micro_batch(model, config, layout);
  switch (config.train.recompute) {
    case Recompute::none: layout.keep = Keep::all; break;
    case Recompute::selective: layout.keep = Keep::costly; break;
    case Recompute::full: layout.keep = Keep::inputs; break;
  }

  const ScheduleSize size = schedule_size(config, layout);
  check_limits(model, layout, size);
  layout.schedule = is_table_file(parallel.schedule)
                        ? parse_schedule(table, parallel.schedule, size)
                        : make_schedule(parallel.schedule, size);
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

std::vector<Layout> smaller_batches(const Layout& layout, const Config& config) {
  const int unit = layout.mesh.size(kDataAxes) * layout.micro_batch;
  std::vector<Layout> layouts;
  for (const auto& [until, samples] : config.train.batch_schedule) {
    if (is_table_file(config.parallel.schedule)) {
      refuse("train.batch_schedule needs a built-in parallel.schedule, as a table fits one batch");
    }
    if (samples % unit != 0) {
      refuse(
          "train.batch_schedule has a batch of {}, but {} data-parallel ranks with micro-batches "
          "of {} need a multiple of {}",
          samples, layout.mesh.size(kDataAxes), layout.micro_batch, unit);
    }
    ScheduleSize size = schedule_size(config, layout);
    size.micro_batches = samples / unit;
    Layout& smaller = layouts.emplace_back(layout);
    smaller.most_sequences = layout.sequences();
    try {
      smaller.schedule = make_schedule(config.parallel.schedule, size);
    } catch (const Refusal& refusal) {
      refuse("train.batch_schedule, at its batch of {}: {}", samples, refusal.what());
    }
  }
  return layouts;
}

bool memory_sets_micro_batch(const Config& config, const Target& target) {
  // A table is written for one number of micro-batches, which memory must not change.
  return target.most_micro_batch_tokens > 0 && !config.train.micro_batch &&
         !is_table_file(config.parallel.schedule);
}

Layout fit_micro_batch(const Model& model, Layout layout, const Config& config,
                       const std::function<bool(const Layout&)>& fits) {
  if (!memory_sets_micro_batch(config, layout.target)) return layout;
  std::vector<int> sizes = automatic_micro_batches(model, config, layout);
  const ScheduleSize largest = schedule_size(config, layout);
  std::erase_if(sizes, [&](int size) {
    const std::int64_t count = std::int64_t{largest.micro_batches} * layout.micro_batch / size;
    return blocks_or_stages(model, largest) * count > limits::kBlockCalls;
  });
  while (sizes.size() > 1 && !fits(layout)) {
    sizes.pop_back();
    layout.micro_batch = sizes.back();
    layout.schedule = make_schedule(config.parallel.schedule, schedule_size(config, layout));
  }
  return layout;
}

}  // namespace sennit

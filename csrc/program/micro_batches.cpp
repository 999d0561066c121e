#include "program/micro_batches.h"

#include <algorithm>
#include <numeric>

#include "config/limits.h"

namespace sennit {
namespace {

bool routes_tokens(const Model& model) { return model.has_experts() || !model.routers.empty(); }

/// Under sequence parallelism, and wherever they route tokens, the tensor ranks take equal parts of
/// a micro-batch.
bool splits_evenly(const Model& model, const Layout& layout, int micro_batch) {
  const std::int64_t tokens = std::int64_t{micro_batch} * layout.own_length();
  return tokens % layout.mesh.size(MeshAxis::tensor) == 0 ||
         !(layout.sequence || routes_tokens(model));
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

int choose_micro_batch(const Model& model, const Config& config, const Layout& layout) {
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
    const bool routes = routes_tokens(model);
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

}  // namespace

void resolve_micro_batches(const Model& model, const Config& config, std::string_view table,
                           Layout& layout) {
  const ParallelConfig& parallel = config.parallel;
  layout.micro_batch = choose_micro_batch(model, config, layout);
  const ScheduleSize size = schedule_size(config, layout);
  check_limits(model, layout, size);
  layout.schedule = is_table_file(parallel.schedule)
                        ? parse_schedule(table, parallel.schedule, size)
                        : make_schedule(parallel.schedule, size);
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

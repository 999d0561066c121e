#include "planner/nearest_fit.h"

#include <algorithm>
#include <iterator>

#include "config/limits.h"

namespace sennit::planner {
namespace {

constexpr std::int64_t kRingEffort = 500'000, kListingEffort = 4'000'000;
constexpr int kMostChanges = 14;

/// How many of the settings differ that shape the schedule.
int schedule_distance(const Job& job, int micro_batch, const Settings& settings) {
  const ParallelConfig& own = job.config.parallel;
  const std::initializer_list<bool> changes = {
      settings.tensor != own.tensor,
      settings.pipeline != own.pipeline,
      settings.context != own.context,
      settings.expert != own.expert,
      settings.virtual_stages != own.virtual_stages,
      settings.schedule != own.schedule,
      settings.micro_batch != micro_batch,
  };
  return static_cast<int>(std::ranges::count(changes, true));
}

/// How many settings differ. One that was left to `auto` counts as what it came to.
int distance(const Job& job, int micro_batch, const Settings& settings) {
  const Config& own = job.config;
  const Residency& residency = settings.residency;
  const int data = settings.data(job);
  const bool is_sharded = data > 1 && residency.zero > 0;
  const std::initializer_list<bool> changes = {
      settings.recompute != own.train.recompute,
      settings.may_shard(job) && residency.zero != own.parallel.zero,
      is_sharded && residency.shards != own.parallel.shard_group.value_or(data),
      residency.optimizer != own.offload.optimizer,
      residency.parameters != own.offload.parameters,
      residency.activations != own.offload.activations,
      residency.device_share != own.offload.device_share,
  };
  return schedule_distance(job, micro_batch, settings) +
         static_cast<int>(std::ranges::count(changes, true));
}

int micro_batch_of(Job job, Target target, const MemoryBudget& budget) {
  if (memory_sets_micro_batch(job.config, target))
    return layout_of(job, target, budget).micro_batch;
  // Otherwise it does not depend on the schedule, whose table may not be at hand.
  target.most_micro_batch_tokens = 0;
  ParallelConfig& parallel = job.config.parallel;
  parallel = {.tensor = parallel.tensor,
              .sequence = parallel.sequence,
              .pipeline = parallel.pipeline,
              .context = parallel.context};
  return resolve_layout(job.model, job.config, job.ranks, target).micro_batch;
}

/// Of all the stages of a pipeline, in a step. A schedule beyond the limit is never made.
std::int64_t forward_passes(const Job& job, const Settings& settings) {
  const int data = settings.data(job);
  const std::int64_t micro_batches = job.config.train.global_batch / data / settings.micro_batch;
  if (micro_batches * std::ssize(job.model.blocks) > limits::kBlockCalls) return 0;
  return micro_batches * settings.pipeline * settings.virtual_stages;
}

std::optional<Overrides> nearest_fit(const Job& job, const Cluster& cluster, const Target& target,
                                     const MemoryBudget& budget) {
  const int micro_batch = micro_batch_of(job, target, budget);
  std::vector<Candidate> candidates;
  for (int ring = 0; ring <= kMostChanges; ++ring) {
    // To list a candidate is to simulate its schedule, so each ring lists only those that it needs.
    std::int64_t listed = 0;
    const auto is_wanted = [&](const Settings& settings) {
      if (schedule_distance(job, micro_batch, settings) != ring || listed > kListingEffort) {
        return false;
      }
      listed += kEffortABlock * std::ssize(job.model.blocks) + forward_passes(job, settings);
      return true;
    };
    std::ranges::move(list_candidates(job, cluster, target, budget, {}, is_wanted),
                      std::back_inserter(candidates));
    std::ranges::stable_sort(candidates, {}, &Candidate::likely_seconds);

    std::int64_t effort = 0;
    for (const auto& [settings, estimate] : candidates) {
      if (ring == 0 || distance(job, micro_batch, settings) != ring) continue;
      if (effort > kRingEffort) break;
      Job changed = with(job, settings);
      const Trial trial = try_layout(changed, cluster, target, budget);
      effort += effort_to_compile(job) + trial.instructions;
      if (!trial.step_seconds) continue;
      if (!job.config.train.micro_batch) {
        changed.config.train.micro_batch.reset();
        const int automatic = micro_batch_of(changed, target, budget);
        const bool fits_more =
            memory_sets_micro_batch(changed.config, target) && automatic > settings.micro_batch;
        if (automatic != settings.micro_batch && !fits_more) {
          changed.config.train.micro_batch = settings.micro_batch;
        }
      }
      return overrides_from({&job.config}, changed.config);
    }
  }
  return std::nullopt;
}

}  // namespace

void put_own_layout_first(const Job& job, const Target& target, const MemoryBudget& budget,
                          std::vector<Candidate>& candidates) {
  try {
    const int micro_batch = micro_batch_of(job, target, budget);
    std::stable_partition(candidates.begin(), candidates.end(), [&](const Candidate& candidate) {
      return distance(job, micro_batch, candidate.settings) == 0;
    });
  } catch (const Refusal&) {
    // Its own layout is for another number of ranks.
  }
}

std::optional<Overrides> nearest_fit(const Job& job, const Cluster& cluster,
                                     const MemoryBudget& budget) {
  return nearest_fit(job, cluster, target_on(cluster, job.config.run), budget);
}

std::optional<Overrides> nearest_fit(const Job& job, const Target& target, int ranks_a_node,
                                     const MemoryBudget& budget) {
  // Round figures for a node of GPUs. They only break ties between equally near layouts.
  constexpr std::int64_t kGB = 1'000'000'000;
  const Cluster typical{.device = {Processor::cuda,
                                   0,
                                   {{.peak_tflops = 300, .bandwidth = 2000 * kGB, .launch_us = 5}}},
                        .node = {.cores = 64, .ranks = ranks_a_node, .bandwidth = 200 * kGB},
                        .links = {{25 * kGB}, Link{200 * kGB}, Link{200 * kGB}},
                        .nvme = Drives{.read = 20 * kGB, .write = 10 * kGB}};
  return nearest_fit(job, typical, target, budget);
}

}  // namespace sennit::planner

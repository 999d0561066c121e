#include "planner/candidates.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace sennit::planner {
namespace {

/// An estimate of memory that has this much space to spare is taken to fit.
constexpr double kSpare = 1.25;
/// Of those that are tried on each rank. More would gain a pipeline next to nothing.
constexpr int kMostVirtualStages = 128;
/// Of a sequence on one context rank. Shorter ones fit without that axis, which only adds traffic.
constexpr int kLeastContextTokens = 8192;

struct OffloadChoice {
  Offload optimizer = Offload::none, parameters = Offload::none, activations = Offload::none;

  auto operator<=>(const OffloadChoice&) const = default;
};

/// Choices of which neither is surely the cheaper.
using Rung = std::vector<OffloadChoice>;

/// From the least traffic to the most. The search climbs until a choice surely fits. The
/// optimizer's state is the largest and moves the least, so it is the first to leave each tier.
const std::vector<Rung> kOffloadLadder = [] {
  using enum Offload;
  return std::vector<Rung>{
      {{.optimizer = cpu}, {.activations = cpu}},
      {{.optimizer = cpu, .parameters = cpu}},
      {{.optimizer = cpu, .activations = cpu}},
      {{.optimizer = cpu, .parameters = cpu, .activations = cpu}},
      {{.optimizer = nvme}, {.activations = nvme}},
      {{.optimizer = nvme, .parameters = cpu}},
      {{.optimizer = nvme, .activations = cpu}},
      {{.optimizer = nvme, .parameters = cpu, .activations = cpu}},
      {{.optimizer = nvme, .parameters = nvme}},
      {{.optimizer = nvme, .activations = nvme}},
      {{.optimizer = nvme, .parameters = nvme, .activations = nvme}},
  };
}();

std::vector<int> divisors(int number, std::int64_t most) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= std::min<std::int64_t>(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

class Lister {
 public:
  Lister(const Job& job, const Cluster& cluster, const Target& target, const MemoryBudget& budget,
         const KeyNames& fixed, const Filter& wanted)
      : job_(job),
        own_(job.config),
        cluster_(cluster),
        target_(target),
        budget_(budget),
        fixed_(fixed),
        wanted_(wanted),
        blocks_(static_cast<int>(job.model.blocks.size())),
        ranks_a_node_(cluster.ranks_a_node(job.ranks)) {}

  std::vector<Candidate> list() && {
    for (const int tensor : divisors(job_.ranks, std::max(ranks_a_node_, own_.parallel.tensor))) {
      for (const int context : context_sizes(job_.ranks / tensor)) {
        for (const int expert : expert_sizes()) {
          if (allows("parallel.tensor", own_.parallel.tensor, tensor) &&
              allows("parallel.context", own_.parallel.context, context) &&
              allows("parallel.expert", own_.parallel.expert, expert)) {
            add_meshes({.tensor = tensor, .context = context, .expert = expert});
          }
        }
      }
    }
    std::ranges::stable_sort(found_, {}, &Candidate::likely_seconds);
    return std::move(found_);
  }

 private:
  using ScheduleChoice =
      std::pair<std::string_view, int>;  ///< a schedule, and the stages on each rank

  /// Whether the key, of which the job has `own`, may take this value.
  bool allows(std::string_view key, const auto& own, const auto& value) const {
    return own == value || !fixed_.contains(key);
  }

  std::vector<int> context_sizes(int ranks) const {
    std::vector<int> sizes = divisors(ranks, own_.data.seq_len / 2);
    std::erase_if(sizes, [&](int size) {
      if (size == 1 || size == own_.parallel.context) return false;
      return own_.data.seq_len % (2 * size) != 0 || own_.data.seq_len / size < kLeastContextTokens;
    });
    return sizes;
  }

  /// One rank, half a node, a node, and all sizes beyond.
  std::vector<int> expert_sizes() const {
    int most = job_.model.has_experts() ? job_.ranks : 1;
    for (const Parameter& parameter : job_.model.parameters)
      most = std::gcd(most, parameter.experts);
    std::vector<int> sizes = divisors(most, most);
    std::erase_if(sizes, [&](int size) {
      return size != 1 && size != own_.parallel.expert && 2 * size < std::min(ranks_a_node_, most);
    });
    return sizes;
  }

  /// Those that split each layer as `settings` does.
  void add_meshes(Settings settings) {
    costs_.clear();
    for (const int pipeline : divisors(job_.ranks / settings.tensor / settings.context,
                                       std::max(blocks_, own_.parallel.pipeline))) {
      if (!allows("parallel.pipeline", own_.parallel.pipeline, pipeline)) continue;
      settings.pipeline = pipeline;
      if (own_.train.global_batch % settings.data(job_) == 0 &&
          job_.ranks / pipeline % settings.expert == 0) {
        add_schedules(settings);
      }
    }
  }

  std::set<ScheduleChoice> orders(int pipeline) const {
    std::set<ScheduleChoice> orders{{"1f1b", 1}};
    if (pipeline > 1) orders.insert({"zero-bubble", 1});
    if (pipeline > 1 && 2 * pipeline <= blocks_) orders.insert({"zero-bubble-v", 1});
    for (int stages : {2, 3, 4, 5, 6, 8, 12, (blocks_ - 2) / pipeline, blocks_ / pipeline}) {
      stages = std::min(stages, kMostVirtualStages);
      if (stages < 2 || stages * pipeline > blocks_) continue;
      if (pipeline > 1) orders.insert({"interleaved", stages});
      orders.insert({"breadth-first", stages});
    }
    const ParallelConfig& own = own_.parallel;
    if (pipeline == own.pipeline) orders.insert({own.schedule, own.virtual_stages});
    if (fixed_.contains("parallel.schedule")) {
      orders.insert({{own.schedule, 1}, {own.schedule, own.virtual_stages}});
    }
    if (fixed_.contains("parallel.virtual_stages") && own.virtual_stages > 1) {
      orders.insert({{"interleaved", own.virtual_stages}, {"breadth-first", own.virtual_stages}});
    }
    std::erase_if(orders, [&](const ScheduleChoice& order) {
      return !allows("parallel.schedule", own.schedule, order.first) ||
             !allows("parallel.virtual_stages", own.virtual_stages, order.second);
    });
    return orders;
  }

  void add_schedules(Settings settings) {
    // Far beyond what keeps a device busy, a micro-batch only takes memory.
    const std::int64_t largest = std::max<std::int64_t>(
        4 * target_.micro_batch_tokens * settings.tensor * settings.context / own_.data.seq_len,
        own_.train.micro_batch.value_or(1));
    for (const int micro_batch : divisors(own_.train.global_batch / settings.data(job_), largest)) {
      if (!allows("train.micro_batch", own_.train.micro_batch, micro_batch)) continue;
      for (const auto& [schedule, stages] : orders(settings.pipeline)) {
        settings.micro_batch = micro_batch;
        settings.schedule = schedule;
        settings.virtual_stages = stages;
        if (wanted_ && !wanted_(settings)) continue;
        try {
          const Job job = with(job_, settings);
          Layout layout = resolve_layout(job.model, job.config, job.ranks, target_, job.table);
          add_recomputations(settings, layout);
        } catch (const Refusal&) {
          // The model, the batch or the cluster does not allow it.
        }
      }
    }
  }

  /// More of it only costs time, unless it makes a layout fit.
  void add_recomputations(Settings settings, Layout& layout) {
    for (const auto& [recompute, keep] : {std::pair(Recompute::none, Keep::all),
                                          {Recompute::selective, Keep::costly},
                                          {Recompute::full, Keep::inputs}}) {
      if (!allows("train.recompute", own_.train.recompute, recompute)) continue;
      settings.recompute = recompute;
      layout.keep = keep;
      const std::tuple key(layout.micro_batch, keep, layout.schedule.splits_backward);
      const BlockCosts& costs = costs_.try_emplace(key, job_, cluster_, layout).first->second;
      const Estimate estimate(job_, cluster_, layout, costs);
      bool all_fit = true;
      for (const Residency& sharding : shardings(settings)) {
        all_fit = add_offloads(settings, sharding, estimate) && all_fit;
      }
      if (all_fit && recompute >= own_.train.recompute) return;
    }
  }

  std::vector<Residency> shardings(const Settings& settings) const {
    const ParallelConfig& own = own_.parallel;
    const int data = settings.data(job_);
    if (fixed_.contains("parallel.shard_group") && data % own.shard_group.value_or(1) != 0)
      return {};
    if (!settings.may_shard(job_)) return {{.zero = 0}};
    const int in_node = std::max(1, ranks_a_node_ / settings.tensor / settings.context);
    const int own_shards = own.shard_group.value_or(data);
    std::vector<Residency> all;
    for (const int shards : std::set{data, in_node, 8 * in_node, own_shards}) {
      const bool shards_nothing =
          shards * settings.context == 1 && data > 1 && shards != own_shards;
      if (shards_nothing || data % shards != 0 ||
          !allows("parallel.shard_group", own_shards, shards))
        continue;
      for (const int zero : {1, 2, 3}) all.push_back({zero, shards});
    }
    if (allows("parallel.shard_group", own.shard_group, std::nullopt)) all.push_back({.zero = 0});
    std::erase_if(all,
                  [&](const Residency& it) { return !allows("parallel.zero", own.zero, it.zero); });
    return all;
  }

  /// Adds the layout with as little offload as may fit. True if it surely needs no more than is
  /// fixed.
  bool add_offloads(const Settings& settings, const Residency& sharding, const Estimate& estimate) {
    const OffloadConfig& own = own_.offload;
    std::map<OffloadChoice, bool> added;
    const auto add = [&](OffloadChoice choice) {
      if (fixed_.contains("offload.optimizer")) choice.optimizer = own.optimizer;
      if (fixed_.contains("offload.parameters")) choice.parameters = own.parameters;
      if (fixed_.contains("offload.activations")) choice.activations = own.activations;
      if (!added.contains(choice))
        added[choice] = add_if_it_may_fit(settings, sharding, choice, estimate);
      return added[choice];
    };
    add({own.optimizer, own.parameters, own.activations});
    if (add({})) return true;
    for (const Rung& rung : kOffloadLadder) {
      bool is_enough = false;
      for (const OffloadChoice& choice : rung) {
        if (is_available(choice)) is_enough = add(choice) || is_enough;
      }
      if (is_enough) break;
    }
    return false;
  }

  std::vector<double> device_shares(const OffloadChoice& choice) const {
    if (fixed_.contains("offload.device_share")) return {own_.offload.device_share};
    if (choice.optimizer == Offload::none || cluster_.is_cpu()) return {0};
    std::vector<double> shares = {0, 0.25, 0.5, 0.75};
    // With every update on the device, none is left to be early.
    if (allows("offload.early_share", own_.offload.early_share, 0.0)) shares.push_back(1);
    return shares;
  }

  /// The CPU's own memory is the host's, and swap files need a place.
  bool is_available(const OffloadChoice& choice) const {
    const auto uses = [&](Offload tier) {
      return choice.optimizer == tier || choice.parameters == tier || choice.activations == tier;
    };
    if (uses(Offload::cpu) && cluster_.is_cpu()) return false;
    return !uses(Offload::nvme) || (cluster_.nvme && !own_.offload.dir.empty());
  }

  /// True if it surely fits, so that no more has to be offloaded.
  bool add_if_it_may_fit(Settings settings, const Residency& sharding, const OffloadChoice& choice,
                         const Estimate& estimate) {
    Residency& residency = settings.residency = {sharding.zero, sharding.shards, choice.optimizer,
                                                 choice.parameters, choice.activations};
    TierBytes bytes = estimate.bytes(residency);
    if (!budget_.fits(bytes)) return false;
    for (const double share : device_shares(choice)) {
      residency.device_share = share;
      found_.push_back({settings, estimate.seconds(residency)});
    }
    for (std::int64_t& tier : bytes) {
      tier = static_cast<std::int64_t>(kSpare * static_cast<double>(tier));
    }
    return budget_.fits(bytes);
  }

  const Job& job_;
  const Config& own_;
  const Cluster& cluster_;
  const Target& target_;
  const MemoryBudget& budget_;
  const KeyNames& fixed_;
  const Filter& wanted_;
  int blocks_, ranks_a_node_;
  std::map<std::tuple<int, Keep, bool>, BlockCosts> costs_;  ///< under the present split
  std::vector<Candidate> found_;
};

}  // namespace

bool Settings::may_shard(const Job& job) const {
  return data(job) * context > 1 || (tensor > expert && job.model.has_experts());
}

std::vector<Candidate> list_candidates(const Job& job, const Cluster& cluster, const Target& target,
                                       const MemoryBudget& budget, const KeyNames& fixed,
                                       const Filter& wanted) {
  return Lister(job, cluster, target, budget, fixed, wanted).list();
}

Job with(const Job& job, const Settings& settings) {
  Job changed = job;
  ParallelConfig& parallel = changed.config.parallel;
  if (settings.pipeline != parallel.pipeline || settings.schedule != parallel.schedule ||
      settings.virtual_stages != parallel.virtual_stages) {
    parallel.stage_layers.clear();
  }
  parallel.tensor = settings.tensor;
  parallel.pipeline = settings.pipeline;
  parallel.context = settings.context;
  parallel.expert = settings.expert;
  parallel.virtual_stages = settings.virtual_stages;
  parallel.schedule = settings.schedule;
  changed.config.train.micro_batch = settings.micro_batch;
  changed.config.train.recompute = settings.recompute;

  const Residency& residency = settings.residency;
  const int data = settings.data(job);
  if (settings.may_shard(job)) parallel.zero = residency.zero;
  const bool is_unsharded = residency.zero == 0 && settings.may_shard(job);
  if (is_unsharded || residency.shards != parallel.shard_group) parallel.shard_group.reset();
  if (residency.zero > 0 && residency.shards != data) parallel.shard_group = residency.shards;
  OffloadConfig& offload = changed.config.offload;
  offload.optimizer = residency.optimizer;
  offload.parameters = residency.parameters;
  offload.activations = residency.activations;
  offload.device_share = residency.device_share;
  if (offload.optimizer == Offload::none || offload.device_share == 1) offload.early_share = 0;
  return changed;
}

std::int64_t effort_to_compile(const Job& job) {
  constexpr std::int64_t kLeast = 3000;
  return std::max(kLeast, kEffortABlock * std::ssize(job.model.blocks));
}

}  // namespace sennit::planner

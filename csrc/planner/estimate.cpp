#include "planner/estimate.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/int8.h"
#include "schedule/partition.h"

namespace sennit::planner {
namespace {

/// A block's inputs and saved values live from the first phase that names them to the last.
std::array<std::int64_t, 3> kept_bytes(const CompiledBlock& block) {
  struct Life {
    std::size_t first, last;
    std::int64_t bytes;
  };
  std::map<std::pair<Slot::Kind, int>, Life> lives;
  for (std::size_t phase = 0; phase < block.routines.size(); ++phase) {
    for (const auto& [slot, bytes, setter] : block.routines[phase].frame) {
      if (slot.kind != Slot::Kind::input && slot.kind != Slot::Kind::saved) continue;
      lives.try_emplace({slot.kind, slot.index}, Life{phase, phase, bytes}).first->second.last =
          phase;
    }
  }
  std::array<std::int64_t, 3> kept{};
  for (const auto& [slot, life] : lives) {
    kept[life.first] += life.bytes;
    kept[life.last] -= life.bytes;
  }
  return kept;
}

int count_visits(const Schedule& schedule) {
  if (schedule.stages() == 1) return schedule.micro_batches;
  if (schedule.stages() <= 2 * std::ssize(schedule.ranks)) return 1;
  int visits = 0, last = -1;
  for (const Action& action : schedule.ranks[0]) {
    if (action.phase != Phase::forward) continue;
    if (action.stage == 0 && last != 0) ++visits;
    last = action.stage;
  }
  return visits;
}

}  // namespace

BlockCosts::BlockCosts(const Job& job, const Cluster& cluster, const Layout& layout) {
  const MeshPlace place = layout.place_of(0);
  const CompiledBlocks compiled =
      Compiler(job.model, layout, job.config.optimizer, Purpose::train, 0).blocks;
  const std::vector<std::vector<int>> users = job.model.users();
  const Cluster slow_cluster = with_slow_links(cluster);
  Prices prices(cluster, job.config.run, layout), slow_prices(slow_cluster, job.config.run, layout);
  double total = 0, slow_total = 0;
  for (int index = 0; index < compiled.size(); ++index) {
    Block& block = blocks_.emplace_back(Block{.kept_bytes = kept_bytes(*compiled[index])});
    for (const Phase phase : kPhases) {
      const Routine& routine = compiled[index]->routines[index_of(phase)];
      const double seconds = prices.routine(routine).seconds;
      total += seconds;
      slow_total += slow_prices.routine(routine).seconds;
      block.nanoseconds[index_of(phase)] = static_cast<std::int64_t>(seconds * 1e9);
    }
    for (const int id : job.model.blocks[index].parameters) {
      const Parameter& parameter = job.model.parameters[id];
      if (users[id][0] != index) continue;
      ElementCounts& counts = block.elements[parameter.view()];
      (parameter.frozen ? counts.frozen : counts.learning) +=
          place.box(parameter.shape(), place.place(parameter)).size();
    }
  }
  slowdown_ = slow_total / total;
}

Estimate::Estimate(const Job& job, const Cluster& cluster, const Layout& layout,
                   const BlockCosts& costs)
    : layout_(layout),
      rule_(&named_rule(job.config.optimizer)),
      has_experts_(job.model.has_experts()),
      prices_(cluster, job.config.run, layout),
      slowdown_(costs.slowdown_) {
  const Schedule& schedule = layout.schedule;
  std::vector<std::int64_t> totals;
  totals.reserve(costs.blocks_.size());
  for (const auto& block : costs.blocks_) {
    totals.push_back(std::reduce(block.nanoseconds.begin(), block.nanoseconds.end()));
  }
  std::vector<Rank> ranks(schedule.ranks.size());
  std::vector<StageCost> times;
  std::vector<std::array<std::int64_t, 3>> kept;
  auto block = costs.blocks_.begin();
  for (const int count : balance_stages(totals, schedule.owners)) {
    Rank& rank = ranks[schedule.owners[times.size()]];
    StageCost& time = times.emplace_back();
    kept.emplace_back();
    for (const auto end = block + count; block != end; ++block) {
      time = {time.forward + block->nanoseconds[0], time.backward + block->nanoseconds[1],
              time.weight + block->nanoseconds[2]};
      for (std::size_t phase = 0; phase < 3; ++phase)
        kept.back()[phase] += block->kept_bytes[phase];
      for (const MeshView view : kMeshViews) {
        rank.elements[view].learning += block->elements[view].learning;
        rank.elements[view].frozen += block->elements[view].frozen;
      }
    }
  }

  const Timeline timeline = simulate(schedule, times);
  for (std::size_t at = 0; at < ranks.size(); ++at) {
    pipeline_seconds_ =
        std::max(pipeline_seconds_, static_cast<double>(timeline[at].back().end) / 1e9);
    std::int64_t held = 0;
    for (const Action& action : schedule.ranks[at]) {
      held += kept[action.stage][index_of(action.phase)];
      if (action.phase == Phase::forward) ranks[at].produced += kept[action.stage][0];
      ranks[at].activations = std::max(ranks[at].activations, held);
    }
  }
  heaviest_ = std::ranges::max(
      ranks, {}, [](const Rank& r) { return r.elements.dense.all() + r.elements.experts.all(); });
  fullest_ = std::ranges::max(ranks, {}, &Rank::activations);

  const auto blocks = static_cast<int>(costs.blocks_.size());
  visits_ = count_visits(schedule);
  block_visits_ = blocks > 2 * schedule.stages() ? schedule.micro_batches : visits_;
  idle_share_ = std::max(0.0, 1 - 3.0 / blocks);
  if (schedule.stages() > 1)
    stage_share_ = 1.0 * layout.mesh.size(MeshAxis::pipeline) / schedule.stages();
}

Mesh Estimate::mesh_of(const Residency& residency) const {
  return with_shards(layout_.mesh, residency.shards, residency.zero > 0 && has_experts_);
}

std::vector<StateSlot> Estimate::slots_of(const Residency& residency, MeshView view,
                                          const UpdateRule* rule) const {
  return declare_slots(rule, {.dtype = layout_.target.dtype,
                              .shard_axes = holder_axes(view, residency.zero > 0).sharded_over,
                              .shards_gradients = residency.zero >= 2,
                              .shards_weights = residency.zero >= 3,
                              .weights = static_cast<Tier>(residency.parameters),
                              .gradients = static_cast<Tier>(residency.optimizer),
                              .optimizer = static_cast<Tier>(residency.optimizer),
                              .keeps_average = layout_.keeps_average});
}

TierBytes Estimate::bytes(const Residency& residency) const {
  const Mesh mesh = mesh_of(residency);
  const double window_share = residency.parameters == Offload::none ? stage_share_ : 0;
  TierBytes most{};
  for (const Rank& rank : {heaviest_, fullest_}) {
    TierBytes bytes{};
    const auto add = [&](Tier tier, double amount) {
      bytes[static_cast<int>(tier)] += static_cast<std::int64_t>(amount);
    };
    const auto add_state = [&](const std::vector<StateSlot>& declared, std::int64_t elements) {
      for (const StateSlot& slot : declared) {
        const auto whole = static_cast<double>(elements * size_of(slot.dtype));
        const bool is_windowed = (slot.role == Role::weights && residency.zero >= 3) ||
                                 (slot.role == Role::gradients && residency.zero >= 2);
        if (is_windowed && mesh.size(slot.sharded_over) > 1)
          add(Tier::device, window_share * whole);
        if (is_windowed && slot.role == Role::weights && layout_.keeps_in_node &&
            gathers_of(residency) > 1) {
          const Levels levels = levels_along(mesh, slot.sharded_over, layout_.target.node_ranks);
          if (levels.across > 1) add(Tier::device, whole / levels.within);
        }
        // Offloaded gradients lie on the host or on NVMe, whichever has space, so neither counts
        // them.
        if (slot.role == Role::gradients && slot.tier != Tier::device) continue;
        add(slot.tier, whole / mesh.size(slot.sharded_over));
      }
    };
    for (const MeshView view : kMeshViews) {
      const auto [learning, frozen] = rank.elements[view];
      if (learning > 0) add_state(slots_of(residency, view, rule_), learning);
      if (frozen > 0) add_state(slots_of(residency, view, nullptr), frozen);
    }
    add(static_cast<Tier>(residency.activations), static_cast<double>(rank.activations));
    for (int tier = 0; tier < kTiers; ++tier) most[tier] = std::max(most[tier], bytes[tier]);
  }
  return most;
}

int Estimate::visits_of(const Residency& residency) const {
  return residency.parameters == Offload::none ? visits_ : block_visits_;
}

int Estimate::gathers_of(const Residency& residency) const {
  // Weights that are never evicted are gathered once. So are those of a rank with one visit, whose
  // window holds half of them or more. Others are gathered for each visit's F, and again for its B.
  const bool is_evicted = visits_of(residency) > 1 || stage_share_ < 0.5;
  return residency.zero >= 3 && is_evicted ? 2 * visits_of(residency) : 1;
}

double Estimate::fetch_seconds(Offload from, double bytes) const {
  double seconds = 0;
  if (from != Offload::none) seconds = prices_.copy(bytes, Tier::host, Tier::device).seconds;
  if (from != Offload::nvme) return seconds;
  const Cost read = prices_.copy(bytes, Tier::nvme, Tier::host);
  return std::max(seconds, read.seconds * read.load);
}

Estimate::Costs Estimate::costs_of(const Residency& residency, MeshView view) const {
  const ElementCounts& counts = heaviest_.elements[view];
  if (counts.all() == 0) return {};
  const Mesh mesh = mesh_of(residency);
  const HolderAxes holders = holder_axes(view, residency.zero > 0);
  const int shards = mesh.size(holders.sharded_over);
  const auto learning = static_cast<double>(counts.learning);
  const auto weights = static_cast<double>(size_of(layout_.target.dtype) * counts.all());
  const double shard = learning / shards;
  // The bytes of one element: its gradient, and the saved slots, which an update reads and writes.
  constexpr double kGradient = size_of(DType::f32);
  double saved = 0;
  for (const StateSlot& slot : slots_of(residency, view, rule_)) {
    if (slot.is_saved) saved += static_cast<double>(size_of(slot.dtype));
  }
  const double updated = kGradient + 2 * saved;

  // The two levels have links of their own, so the slower one sets the pace.
  const auto along = [&](MeshAxes axes, Transfer transfer, double bytes, double crossing) {
    const auto [within, across] =
        levels_along(mesh, axes, layout_.has_two_levels ? layout_.target.node_ranks : 0);
    if (across == 1)
      return prices_.transfer(transfer, bytes, prices_.topology(mesh.group(0, axes))).seconds;
    return std::max(
        prices_.transfer(transfer, bytes, {within}).seconds,
        prices_.transfer(transfer, crossing * bytes / within, {across, across}).seconds);
  };
  const auto share_sent = [&](DType dtype) {
    return layout_.compression == Compression::none
               ? 1
               : 1.0 * sizeof(Int8Block) /
                     static_cast<double>(Int8Block::kElements * size_of(dtype));
  };
  const int gathers = gathers_of(residency);
  const double weights_crossing =
      residency.zero < 3 ? 1
                         : share_sent(layout_.target.dtype) / (layout_.keeps_in_node ? gathers : 1);
  const int visits = visits_of(residency);
  const int reductions = residency.zero >= 2 ? visits : 1;
  const Workload update{.kernel = std::string(rule_->kernel.name), .bytes = updated * shard};
  Costs costs{.collectives = gathers * along(holders.sharded_over, Transfer::all_gather, weights,
                                             weights_crossing) +
                             reductions * along(holders.sharded_over, Transfer::reduce_scatter,
                                                kGradient * learning, share_sent(DType::f32)) +
                             along(holders.replicated_over, Transfer::all_reduce, kGradient * shard,
                                   share_sent(DType::f32)),
              .offload = fetch_seconds(residency.parameters, 2 * visits * weights / shards),
              .update = prices_.kernel(update).seconds};
  if (residency.optimizer == Offload::none) return costs;

  // Each visit but the first fetches the sum of the gradients so far.
  const double unfinished = kGradient * (residency.zero >= 2 ? shard : learning);
  costs.offload += fetch_seconds(Offload::cpu, (visits - 1) * unfinished);
  // From NVMe all that an update touches moves. From the host, the gradients go out, and the
  // saved slots come in for the device's share of the updates.
  const double share = residency.device_share;
  const double moved = residency.optimizer == Offload::nvme ? updated : kGradient + saved * share;
  const Cost on_host = prices_.host_kernel(update);
  costs.offload += std::max(fetch_seconds(residency.optimizer, moved * shard),
                            (1 - share) * on_host.seconds * std::max(1.0, on_host.load));
  costs.update *= share;
  return costs;
}

Estimate::Seconds Estimate::seconds(const Residency& residency) const {
  const Costs dense = costs_of(residency, MeshView::dense);
  const Costs experts = costs_of(residency, MeshView::experts);
  // A link carries both ways at once, and a drive does not.
  const double ways = residency.activations == Offload::nvme ? 2 : 1;
  const double activations = fetch_seconds(
      residency.activations, ways * idle_share_ * static_cast<double>(fullest_.produced));
  const double traffic = std::max(dense.collectives + experts.collectives,
                                  dense.offload + experts.offload + activations);
  const double update = dense.update + experts.update;
  // The rest of the traffic may be bound by the host's cores, which slow links leave as they are.
  const double on_links = std::max(dense.collectives + experts.collectives, activations);
  return {std::max(pipeline_seconds_ + update, traffic), traffic,
          std::max({slowdown_ * pipeline_seconds_ + update, traffic, 2 * on_links})};
}

}  // namespace sennit::planner

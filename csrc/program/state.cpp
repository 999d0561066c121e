#include "program/state.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/packing.h"
#include "graph/qk_clip.h"

namespace sennit {
namespace {

/// Large enough to keep a disk busy, and small enough to be in the cache still when it is hashed.
constexpr std::int64_t kCpuStagingBytes = 4 * kMiB;
/// A GPU copies into one buffer while the other is written.
constexpr int kGpuStagingBuffers = 2;

int add(State& state, Buffer buffer) {
  state.buffers.push_back(buffer);
  return static_cast<int>(state.buffers.size() - 1);
}

void assign_elements(GroupState& state, const ParameterGroup& group, const Layout& layout,
                     int rank) {
  const Mesh& mesh = layout.mesh;
  state.shard = layout.shard_of(rank, group.sharded_over, group.elements());
  const Levels replicas{mesh.size(group.replicated_over)};
  state.portion = replicas.own_part(state.shard, mesh.index(rank, group.replicated_over));

  // Of copies along any other axis, the first owns the elements.
  const MeshPlace place = layout.place_of(rank);
  const MeshAxes dividing = group.sharded_over.with(group.replicated_over);
  for (const Member& member : group.members) {
    const auto is_first_along = [&](MeshAxis axis) {
      const AxisPlace& own = place.axes[axis];
      return !axes_of(group.view).contains(axis) || dividing.contains(axis) ||
             own.rank % own.copies(member.placements[axis]) == 0;
    };
    const bool is_first = mesh.index(rank, MeshAxis::pipeline) == state.holders[0] &&
                          std::ranges::all_of(kMeshAxes, is_first_along);
    state.owned.push_back(is_first ? intersect(member.elements, state.portion) : Range{});
  }
}

void add_stores(State& all, GroupState& state, const ParameterGroup& group, const Layout& layout,
                int rank) {
  for (const StateSlot& slot : group.slots) {
    const Range held = layout.shard_of(rank, slot.sharded_over, group.elements());
    const std::int64_t bytes = checked_multiply(held.size(), size_of(slot.dtype));
    const Store store{add(all, {slot.role, bytes, slot.tier, state.group, held.begin}), slot.dtype,
                      held.begin};
    state.stores.push_back(store);
    if (slot.role == Role::weights) state.weights = store;
    if (slot.role == Role::gradients) state.gradients = store;
  }
}

bool needs_staging(const State& state, const Groups& groups, const Target& target) {
  return std::ranges::any_of(state.saved(groups), [&](const Segment& segment) {
    const Store& store = segment.store();
    return store.dtype != DType::f32 || !target.host_reaches(state.buffers[store.buffer].tier);
  });
}

std::int64_t batch_size(const Model& model, std::int64_t tokens) {
  if (!model.routers.empty()) {
    return shares_offset(model, 0, tokens) + 2 * model.routed_experts() * size_of(DType::f32);
  }
  const BatchColumn& last = model.batch_columns.back();
  return batch_offset(model, last.index, tokens) + tokens * size_of(last.dtype);
}

}  // namespace

void write_scalars(const Groups& groups, const OptimizerConfig& optimizer, double learning_rate,
                   std::int64_t updates, BatchHeader& header) {
  for (const UpdateRule* rule : groups.rules) {
    const Range own = groups.scalars_of(*rule);
    expect(own.end <= std::ssize(header.scalars), "the rules' scalars fit the batch's header");
    std::span<float> scalars = std::span(header.scalars).subspan(own.begin, own.size());
    for (const Betas& betas : groups.betas) {
      rule->write_scalars(optimizer, betas, learning_rate, updates,
                          scalars.first(rule->scalar_count));
      scalars = scalars.subspan(rule->scalar_count);
    }
  }
}

std::int64_t batch_offset(const Model& model, int column, std::int64_t tokens) {
  static_assert(sizeof(BatchHeader) <= kAlignment);
  std::int64_t offset = kAlignment;
  for (int before = 0; before < column; ++before) {
    offset += round_up(tokens * size_of(model.batch_columns[before].dtype), kAlignment);
  }
  return offset;
}

std::int64_t shares_offset(const Model& model, int router, std::int64_t tokens) {
  return batch_offset(model, static_cast<int>(model.batch_columns.size()), tokens) +
         2 * model.routers[router].first_expert * size_of(DType::f32);
}

std::int64_t bias_offset(const Model& model, int router, std::int64_t tokens) {
  return shares_offset(model, router, tokens) + model.routers[router].experts * size_of(DType::f32);
}

std::int64_t counts_offset(const Model& model, int router) {
  return metric_offset(std::ssize(model.metrics) + model.routers[router].first_expert);
}

const GroupState* State::find(int group) const {
  const auto found = std::ranges::lower_bound(groups, group, {}, &GroupState::group);
  return found != groups.end() && found->group == group ? &*found : nullptr;
}

Operand State::sum_squares(Access access) const {
  return flat(totals, DType::f64, offsetof(Totals, sum_squares) / sizeof(double), 1, access);
}

std::vector<Segment> State::saved(const Groups& declared) const {
  std::vector<Segment> segments;
  for (const GroupState& state : groups) {
    const ParameterGroup& group = declared.all[state.group];
    for (int member = 0; member < state.owned.size(); ++member) {
      if (state.owned[member].empty() || !group.members[member].is_saved) continue;
      for (int slot = 0; slot < group.slots.size(); ++slot) {
        if (group.slots[slot].is_saved) segments.push_back({&state, member, slot});
      }
    }
  }
  return segments;
}

State plan_state(const Model& model, const Layout& layout, const Groups& groups,
                 const CompiledBlocks& blocks, const std::vector<int>& block_ranks, int rank) {
  State state;
  for (int index = 0; index < groups.all.size(); ++index) {
    const ParameterGroup& group = groups.all[index];
    std::vector<int> holders;
    for (const int block : group.blocks) holders.push_back(block_ranks[block]);
    std::sort(holders.begin(), holders.end());
    holders.erase(std::unique(holders.begin(), holders.end()), holders.end());
    if (!std::ranges::binary_search(holders, layout.mesh.index(rank, MeshAxis::pipeline))) continue;
    GroupState& own = state.groups.emplace_back(GroupState{index, holders});
    assign_elements(own, group, layout, rank);
    add_stores(state, own, group, layout, rank);
  }

  if (needs_staging(state, groups, layout.target)) {
    const bool is_cpu = layout.target.is_host;
    const Buffer tile{Role::io, is_cpu ? kCpuStagingBytes : layout.tiers.tile_bytes, Tier::host};
    state.staging.resize(is_cpu ? 1 : kGpuStagingBuffers);
    for (int& buffer : state.staging) buffer = add(state, tile);
  }
  for (const Constant& constant : model.constants) {
    state.constants.push_back(add(state, {Role::io, constant.shape.size() * 4}));
  }
  const std::int64_t batch_bytes = batch_size(model, layout.tokens());
  std::int64_t totals_bytes = metric_offset(std::ssize(model.metrics) + model.routed_experts());
  if (layout.qk_clip) {
    state.peak_offsets = {totals_bytes};
    for (const Block& block : model.blocks) {
      totals_bytes += count_heads(block.graph) * size_of(DType::f64);
      state.peak_offsets.push_back(totals_bytes);
    }
  }
  state.batch = add(state, {Role::io, batch_bytes});
  state.host_batch = add(state, {Role::io, batch_bytes, Tier::host});
  state.totals = add(state, {Role::io, totals_bytes});
  state.host_totals = add(state, {Role::io, totals_bytes, Tier::host});

  state.caches.resize(blocks.size());
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    if (block_ranks[index] != layout.mesh.index(rank, MeshAxis::pipeline)) continue;
    const CompiledBlock& block = *blocks[index];
    for (std::size_t i = 0; i < block.caches.size(); ++i) {
      state.caches[index].push_back({add(state, {Role::io, block.caches[i].bytes()}),
                                     add(state, {Role::io, block.cache_updates[i].bytes()})});
    }
    if (index + 1 < blocks.size() || block.outputs.empty()) continue;
    state.output = add(state, {Role::io, block.outputs[0].bytes() * layout.schedule.micro_batches});
  }
  return state;
}

}  // namespace sennit

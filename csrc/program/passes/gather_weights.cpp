// Makes a group's weights whole on the device for the calls that read them. ZeRO 0 to 3 (FSDP),
// hybrid sharding (HSDP) and offload are all this one plan. Under ZeRO-3 the groups take turns in a
// window, here of two blocks, so each gather runs beside the block before:
//
//     F 0, F 1, F 2, B 2, B 1, B 0    ->    gather 0, gather 1, F 0, gather 2, F 1, F 2,
//                                           B 2, gather 0, B 1, B 0
//
// Under ZeRO 1 and 2 the group's own state is whole, and is gathered in place once a step.
// Offloaded weights are copied to the device before their gather.
//
// With `parallel.keep_in_node` (hpZ), a rank keeps what it has gathered across nodes until the
// group's last use in the step, so that the later gathers stay within the node.
//
// NCCL starts its transfers in the order of their issue, whatever their channels. A row of gathers
// would hold up the tensor collective behind it until the last had begun, so there they are spread:
//
//     gather 0, gather 1, gather 2,    ->    gather 0, gather 1, F 0,
//     F 0, F 1, F 2                          gather 2, F 1, F 2

#include <algorithm>
#include <map>

#include "program/passes/residency.h"

namespace sennit::passes {
namespace {

/// How many calls come before the rank's second action, if it has to wait for its first.
std::int64_t calls_after_bubble(const PassContext& context) {
  const Compiler& compiler = context.compiler;
  const int rank = context.pipeline_rank;
  if (compiler.timeline[rank].empty() || compiler.timeline[rank][0].begin == 0) return 0;
  return compiler.stages[compiler.schedule.ranks[rank][0].stage].size();
}

/// Groups that have space from the same position on enter evenly among the calls up to the last
/// one's use, and each at least a call ahead of its own. Those that the bubble hides do not move.
void spread_entries(const ResidencyEditor& editor, std::vector<Residence>& residences) {
  const std::vector<Instruction>& instructions = editor.program.instructions;
  std::vector<int> calls;  // their positions
  for (int at = 0; at < instructions.size(); ++at) {
    if (std::holds_alternative<Call>(instructions[at].action)) calls.push_back(at);
  }
  const auto call_at = [&](int at) { return std::ranges::lower_bound(calls, at) - calls.begin(); };
  const std::int64_t hidden = calls_after_bubble(editor.context);

  int latest = 0;
  for (auto first = residences.begin(), end = first; first != residences.end(); first = end) {
    end = std::find_if(first, residences.end(),
                       [&](const Residence& other) { return other.enter != first->enter; });
    const std::int64_t from = call_at(first->enter), span = call_at(end[-1].first_use) - from;
    for (auto each = first; each != end; ++each) {
      const std::int64_t use = call_at(each->first_use);
      const std::int64_t call = std::min(from + span * (each - first) / (end - first), use - 1);
      if (call > from && use >= hidden) latest = std::max(latest, calls[call]);
      each->enter = latest = std::max(latest, each->enter);
    }
  }
}

class WeightGatherer {
 public:
  explicit WeightGatherer(ResidencyEditor& editor)
      : editor_(editor),
        layout_(editor.layout),
        offloaded_(layout_.tiers.weights != Tier::device) {}

  void run() {
    PerView<std::int64_t> windows;
    for (const MeshView view : kMeshViews) {
      windows[view] = is_windowed(view) ? editor_.device_window(view) : ResidencyEditor::kUnbounded;
    }
    std::vector<Residence> residences = editor_.residences(Slot::Kind::weight, windows);
    const auto is_sharded = [&](const ParameterGroup& group) {
      return layout_.mesh.size(group.sharded_over) > 1;
    };
    if (layout_.target.uses_nccl && std::ranges::any_of(editor_.compiler.groups.all, is_sharded)) {
      spread_entries(editor_, residences);
    }
    for (const Residence& residence : residences) ++visits_[residence.group];
    for (const Residence& residence : residences) {
      const Store whole = gather(residence, *editor_.context.state.find(residence.group));
      editor_.bind_calls(residence, Slot::Kind::weight, whole);
      if (layout_.fp8) quantize_weights(editor_, residence, whole);
    }
  }

 private:
  bool is_windowed(MeshView view) const {
    return offloaded_ || (layout_.shards_weights && layout_.shards(view) > 1);
  }

  /// Returns where the group's weights are whole.
  Store gather(const Residence& residence, const GroupState& state) {
    GroupTransfers shards = editor_.among_shards(state);
    const auto make_store = [&](Range elements) {
      return editor_.make_store(state.group, state.weights.dtype, elements);
    };
    const bool keeps = layout_.keeps_in_node && layout_.shards_weights &&
                       shards.levels.across > 1 && visits_[state.group] > 1;
    const bool is_kept = kept_.contains(state.group);
    if (keeps && !is_kept) kept_[state.group] = make_store(shards.node_part);
    Store whole = state.weights;
    if (keeps && shards.levels.within == 1) {
      whole = kept_[state.group];
    } else if (is_windowed(editor_.group(state.group).view)) {
      whole = make_store(shards.whole);
    }

    // The first level gathers into this, and the second from it.
    const Store part = keeps ? kept_[state.group] : whole;
    std::vector<Instruction>* added = &editor_.before(residence.enter).prefetches;
    Store source = is_kept ? part : state.weights;
    if (offloaded_ && !is_kept) {
      added->push_back(editor_.copy(source, part, state.shard));
      source = part;
    }
    if (shards.levels.across > 1 && !is_kept) {
      // Below ZeRO-3, a gather's result is the rank's own state, which must not be rounded.
      shards.gather_across_nodes(
          source, part, layout_.shards_weights ? layout_.compression : Compression::none, *added);
      source = part;
      if (holds_up_routines()) {
        const int later = std::max(editor_.call_before(residence.first_use),
                                   editor_.after_next_call(residence.enter));
        added = &editor_.before(std::min(later, residence.first_use)).prefetches;
      }
    }
    shards.gather_within_node(source, whole, *added);
    return whole;
  }

  /// Whether a transfer that waits for the network would keep the routines' own from starting.
  bool holds_up_routines() const {
    const Mesh& mesh = layout_.mesh;
    return layout_.target.uses_nccl &&
           mesh.size({MeshAxis::context, MeshAxis::tensor}) * mesh.size(MeshAxis::expert) > 1;
  }

  ResidencyEditor& editor_;
  const Layout& layout_;
  const bool offloaded_;
  std::map<int, int> visits_;  // by group: its residences
  std::map<int, Store> kept_;  // by group: this rank's part of its node's copy
};

}  // namespace

void gather_weights(ResidencyEditor& editor) { WeightGatherer(editor).run(); }

}  // namespace sennit::passes

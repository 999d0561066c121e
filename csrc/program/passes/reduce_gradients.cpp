// Sums each group's gradients over micro-batches and over ranks. One group's step under ZeRO-2,
// with two replicas of each shard and a window too small to keep it from one micro-batch to the
// next:
//
//     B of micro-batch 0    ->    clear a window, B
//                                 reduce_scatter the window into the group's gradients
//     B of micro-batch 1          clear a window, B
//                                 reduce_scatter the window in place
//                                 add its shard to the group's gradients
//                                 all_reduce those over the replicas
//                                 add their squares to the norm
//
// Each stretch from a clearing to a reduce-scatter is a round, and ZeRO alone decides the rounds.
// Under ZeRO 0 and 1 there is one, in the group's own whole gradients.
//
// With an offloaded optimizer the group's gradients lie off the device. So each round's shard is
// totalled in its window and then copied out, and the next round fetches it. Offload may also break
// a round into several residences, between which the unfinished sum waits off the device. Neither
// changes the traffic among ranks, or any bit.
//
// A weight that is tied across pipeline stages is summed over them last, at the step's end.

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "program/passes/residency.h"

namespace sennit::passes {
namespace {

constexpr Slot::Kind kGradient = Slot::Kind::weight_gradient;
constexpr std::int64_t kElementBytes = size_of(DType::f32);
constexpr int kNever = std::numeric_limits<int>::max();

/// How far the sum of one group's gradients has come.
struct GroupSum {
  const GroupState* state = nullptr;
  std::deque<Residence> rounds;  ///< those that have not ended
  bool has_earlier_rounds = false;
  Store unfinished;  ///< where a round waits between its residences

  Store total;  ///< the shard's sum so far, which is on the device until `leave`
  int last_use = kNever, leave = 0;

  bool is_tied() const { return state->holders.size() > 1; }
};

class GradientReducer {
 public:
  explicit GradientReducer(ResidencyEditor& editor)
      : editor_(editor),
        layout_(editor.layout),
        offloaded_(layout_.tiers.optimizer != Tier::device),
        sums_(editor.compiler.groups.all.size()) {}

  void run() {
    for (const GroupState& state : editor_.context.state.groups) {
      if (state.gradients) sums_[state.group].state = &state;
    }
    PerView<std::int64_t> windows;
    for (const MeshView view : kMeshViews) {
      windows[view] = is_sharded(view) ? editor_.zero_window(view) : ResidencyEditor::kUnbounded;
    }
    std::vector<Residence> residences = editor_.residences(kGradient, windows);
    for (const Residence& round : residences) sums_[round.group].rounds.push_back(round);
    if (offloaded_) {
      // What a smaller window holds, a larger one does too: so each of these lies within a round.
      for (const MeshView view : kMeshViews) {
        windows[view] = std::min(windows[view], editor_.device_window(view));
      }
      residences = editor_.residences(kGradient, windows);
    }
    for (const Residence& residence : residences) {
      GroupSum& sum = sums_[residence.group];
      leave(residence, enter(residence, sum), sum);
    }

    std::erase_if(sums_, [](const GroupSum& sum) { return sum.state == nullptr; });
    for (GroupSum& sum : sums_) {
      if (sum.is_tied() || sum.last_use == kNever) finish_at_end(sum);
    }
    // The order in which reductions end. It is the same under any offload, as a sum's bits need.
    std::ranges::stable_sort(sums_, {}, &GroupSum::last_use);
    int latest = editor_.end();  // the two views' windows are not freed in that order
    for (auto sum = sums_.rbegin(); sum != sums_.rend(); ++sum) {
      sum->leave = latest = std::min(latest, sum->leave);
    }
    for (const GroupSum& sum : sums_) add_squares(sum);
  }

 private:
  bool is_sharded(MeshView view) const {
    return layout_.shards_gradients && layout_.shards(view) > 1;
  }

  /// Returns where the calls add to the whole group's gradients.
  Store enter(const Residence& residence, const GroupSum& sum) {
    const Range all = editor_.group(residence.group).elements();
    const bool windowed = is_sharded(editor_.group(residence.group).view) || offloaded_;
    const Store whole =
        windowed ? editor_.make_store(residence.group, DType::f32, all) : sum.state->gradients;
    editor_.bind_calls(residence, kGradient, whole);
    if (residence.first_use == sum.rounds.front().first_use) {
      begin_round(residence, whole);
    } else {
      editor_.before(residence.enter)
          .prefetches.push_back(editor_.copy(sum.unfinished, whole, all));
    }
    return whole;
  }

  void leave(const Residence& residence, const Store& whole, GroupSum& sum) {
    keep_until(residence.leave, whole);
    if (residence.last_use == sum.rounds.front().last_use) return end_round(residence, whole, sum);

    const Range all = editor_.group(residence.group).elements();
    const Tier tier = layout_.tiers.gradients(residence.group);
    sum.unfinished = sum.state->shard == all
                         ? sum.state->gradients
                         : editor_.make_store(residence.group, DType::f32, all, tier);
    after_last_use(residence).push_back(editor_.copy(whole, sum.unfinished, all));
  }

  /// No other buffer takes the store's memory before then, so compute waits for the transfers that
  /// read it only when the window's space is wanted.
  void keep_until(int position, const Store& store) {
    editor_.before(position).releases.push_back({Hold{}, {store.at({}, Access::read)}});
  }

  std::vector<Instruction>& after_last_use(const Residence& residence) {
    return editor_.before(residence.last_use + 1).prefetches;
  }

  /// Where a weight's first term is a matmul's, that writes the gradient instead of adding to it,
  /// which the call's operand says by its access. All other elements are filled with zeros.
  void begin_round(const Residence& residence, const Store& whole) {
    std::map<std::int64_t, std::int64_t> written;  // by each weight's first element: how many
    for (int at = residence.first_use; at <= residence.last_use; ++at) {
      Instruction& instruction = editor_.program.instructions[at];
      const auto* call = std::get_if<Call>(&instruction.action);
      for (std::size_t i = 0; call != nullptr && i < instruction.operands.size(); ++i) {
        const Routine::Need& need = call->routine->frame[i];
        Operand& operand = instruction.operands[i];
        if (need.slot.kind != kGradient || operand.buffer != whole.buffer) continue;
        const auto [weight, is_first] = written.try_emplace(operand.view.offset / kElementBytes);
        if (!is_first || need.setter < 0) continue;
        operand.access = Access::write;
        weight->second = need.bytes / kElementBytes;
      }
    }
    std::int64_t end = 0;
    const auto clear_up_to = [&](std::int64_t begin) {
      if (begin <= end) return;
      editor_.before(residence.first_use).initializations.push_back(clear(whole, {end, begin}));
    };
    for (const auto& [first, count] : written) {
      if (count == 0) continue;
      clear_up_to(first);
      end = first + count;
    }
    clear_up_to(editor_.group(residence.group).size);
  }

  void end_round(const Residence& residence, const Store& whole, GroupSum& sum) {
    const GroupState& state = *sum.state;
    sum.rounds.pop_front();
    sum.last_use = residence.last_use;
    sum.total = offloaded_ ? whole : state.gradients;
    sum.leave = offloaded_ ? residence.leave : editor_.end();

    int position = residence.last_use + 1;
    std::vector<Instruction>* next = &editor_.before(position).prefetches;
    sum_copies(state.group, whole, *next);
    editor_.among_shards(state).reduce_scatter(whole, sum.has_earlier_rounds ? whole : sum.total,
                                               *next);
    if (sum.has_earlier_rounds && offloaded_) {
      add_offloaded_rounds(residence, whole, state);
    } else if (sum.has_earlier_rounds) {
      // The compute stream adds, so it does that late, when the reduction has had time to end.
      next = &editor_.before(position = residence.leave).releases;
      next->push_back(add(state, whole, sum.total));
    }
    sum.has_earlier_rounds = true;
    // A transfer that waits for the network would hold up those behind it, so it comes a call
    // later.
    bool has_begun = false;
    const auto next_stage = [&]() -> std::vector<Instruction>& {
      if (std::exchange(has_begun, true) && position < sum.leave) {
        position = std::min(editor_.after_next_call(position), sum.leave);
        next = &editor_.before(position).prefetches;
      }
      return *next;
    };
    if (sum.rounds.empty()) editor_.among_replicas(state).all_reduce(sum.total, next_stage);

    const bool awaits_ties = sum.rounds.empty() && sum.is_tied() && sum.leave == editor_.end();
    if (offloaded_ && !awaits_ties) {
      next->push_back(editor_.copy(sum.total, state.gradients, state.shard));
    }
  }

  /// Fetches the sum of the earlier rounds, and adds it to this one's beside the next block.
  void add_offloaded_rounds(const Residence& residence, const Store& whole,
                            const GroupState& state) {
    const Store earlier = editor_.make_store(state.group, DType::f32, state.shard);
    editor_.before(residence.enter)
        .prefetches.push_back(editor_.copy(state.gradients, earlier, state.shard));
    Instruction& addition = after_last_use(residence).emplace_back(add(state, earlier, whole));
    addition.stream = editor_.program.stream(side_kernels(Tier::device));
    keep_until(residence.leave, earlier);
  }

  /// For a group that other stages have too, or that gets no term here and is still updated.
  void finish_at_end(GroupSum& sum) {
    const GroupState& state = *sum.state;
    std::vector<Instruction>& end = editor_.before(editor_.end()).releases;
    if (!sum.has_earlier_rounds || sum.leave != editor_.end()) {
      sum.total =
          offloaded_ ? editor_.make_store(state.group, DType::f32, state.shard) : state.gradients;
      end.push_back(sum.has_earlier_rounds ? editor_.copy(state.gradients, sum.total, state.shard)
                                           : clear(sum.total, state.shard));
    }
    if (sum.is_tied()) {
      Channel channel{"tied"};
      for (const int holder : state.holders) {
        channel.ranks.push_back(editor_.compiler.rank_at(holder));
      }
      end.push_back(all_reduce(channel, sum.total, state.shard));
    }
    if (offloaded_) end.push_back(editor_.copy(sum.total, state.gradients, state.shard));
    sum.last_use = kNever;
    sum.leave = editor_.end();
  }

  void add_squares(const GroupSum& sum) {
    const std::vector<Range>& owned = sum.state->owned;
    for (auto range = owned.begin(); range != owned.end(); ++range) {
      if (range->empty()) continue;
      Range elements = *range;  // the padding between members is zero, and may be summed too
      while (range + 1 != owned.end() && !range[1].empty()) elements.end = (++range)->end;
      Instruction squares =
          launch(ops::sum, {sum.total.at(elements, Access::read)},
                 {editor_.context.state.sum_squares(Access::update)}, {{"squared", true}});
      squares.origin.group = sum.state->group;
      editor_.before(sum.leave).releases.push_back(std::move(squares));
    }
  }

  /// Tensor ranks with copies of a weight each have a term of its gradient, unless it is
  /// replicated.
  void sum_copies(int group, const Store& whole, std::vector<Instruction>& to) {
    const std::vector<Member>& members = editor_.group(group).members;
    const AxisPlace tensor = editor_.compiler.place.tensor();
    const auto placement_of = [](const Member& member) {
      return member.placements[MeshAxis::tensor];
    };
    for (auto member = members.begin(); member != members.end(); ++member) {
      const Placement placement = placement_of(*member);
      const int copies = tensor.copies(placement);
      if (copies == 1 || placement == kReplicated) continue;
      Range elements = member->elements;
      while (placement == kShared && member + 1 != members.end() &&
             placement_of(member[1]) == kShared) {
        elements.end = (++member)->elements.end;
      }
      const std::vector<int> ranks = layout_.mesh.group(editor_.program.rank, MeshAxis::tensor);
      const auto first = ranks.begin() + (tensor.rank - tensor.rank % copies);
      to.push_back(all_reduce({"copies", {first, first + copies}, kLinkCtas}, whole, elements));
    }
  }

  Instruction all_reduce(const Channel& channel, const Store& store, Range elements) {
    return {Transfer::all_reduce,
            {store.at(elements, Access::read), store.at(elements, Access::write)},
            editor_.program.stream(channel),
            {.group = editor_.program.buffers[store.buffer].group}};
  }

  static Instruction add(const GroupState& state, const Store& term, const Store& sum) {
    Instruction addition =
        launch(ops::add, {sum.at(state.shard, Access::read), term.at(state.shard, Access::read)},
               {sum.at(state.shard, Access::write)});
    addition.origin.group = state.group;
    return addition;
  }

  Instruction clear(const Store& store, Range elements) const {
    Instruction fill = launch(ops::fill, {}, {store.at(elements, Access::write)}, {{"value", 0}});
    fill.origin.group = editor_.program.buffers[store.buffer].group;
    return fill;
  }

  ResidencyEditor& editor_;
  const Layout& layout_;
  const bool offloaded_;
  std::vector<GroupSum> sums_;  // by group, until all residences have been seen
};

}  // namespace

void reduce_gradients(ResidencyEditor& editor) { GradientReducer(editor).run(); }

}  // namespace sennit::passes

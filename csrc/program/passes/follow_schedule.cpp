// Turns a rank's row of the schedule into calls of its blocks' routines, and transfers between
// stages. For the first of two ranks, which has blocks 0 and 1:
//
//     F of micro-batch 0, B of it    ->    F 0, F 1, send, receive, B 1, B 0
//
// Every action and every transfer between stages has a moment in the nominal timeline, and each
// rank takes its own in that order. All ranks' orders are thus parts of one global order, which is
// why they cannot deadlock even if each transfer blocks until its peer arrives.
//
// A receive whose sender ends during an action here comes after that action, and starts whenever
// its buffer is free. Under NCCL it would spin on SMs all that while. So there it comes before the
// block during which its sender ends, and is paced:
//
//     F 4, F 5, F 6, F 7, receive    ->    F 4, F 5, paced receive, F 6, F 7

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

/// An action of this rank, or the transfer of an action's result to or from it.
struct Moment {
  enum class Kind : std::uint8_t { receive, send, action };

  Range time;  ///< a transfer's is empty
  Kind kind;
  Action action;
  int from, to;

  /// A transfer comes before the actions that start when it does, and both its ends agree on ties.
  auto order() const { return std::tuple(time.begin, kind == Kind::action, from); }
};

class ScheduleFollower {
 public:
  ScheduleFollower(const PassContext& context, Program& program)
      : context_(context), compiler_(context.compiler), program_(program), ahead_(moments()) {}

  void run() {
    mark_action();
    while (!ahead_.empty()) {
      if (const Moment moment = next(); moment.kind == Moment::Kind::action) {
        mark_action();
        act(moment.action, moment.time);
      } else {
        transfer(moment);
      }
    }
    // What was sent before the last action, and what was sent after it, both live to the end.
    mark_action();
    mark_action();
  }

 private:
  /// The block before which an action's result lies, or -1 if no other stage wants that.
  int boundary_after(const Action& action) const {
    const Range blocks = compiler_.stages[action.stage];
    if (action.phase == Phase::forward) {
      return action.stage + 1 < compiler_.stages.size() ? static_cast<int>(blocks.end) : -1;
    }
    const bool passes = action.phase == Phase::backward && action.stage > 0 &&
                        compiler_.blocks[blocks.begin]->passes_gradient;
    return passes ? static_cast<int>(blocks.begin) : -1;
  }

  bool paces() const { return compiler_.layout.target.uses_nccl; }

  Moment next() {
    const Moment moment = ahead_.front();
    ahead_.pop_front();
    return moment;
  }

  std::deque<Moment> moments() const {
    const Schedule& schedule = compiler_.schedule;
    const int self = context_.pipeline_rank;
    std::deque<Moment> found;
    for (int rank = 0; rank < schedule.ranks.size(); ++rank) {
      for (std::size_t i = 0; i < schedule.ranks[rank].size(); ++i) {
        const Action& action = schedule.ranks[rank][i];
        const Range time = compiler_.timeline[rank][i];
        if (rank == self) found.push_back({time, Moment::Kind::action, action, rank, rank});
        if (boundary_after(action) < 0) continue;
        const int to = schedule.owners[action.stage + (action.phase == Phase::forward ? 1 : -1)];
        if ((rank == self) == (to == self)) continue;
        const Moment::Kind kind = to == self ? Moment::Kind::receive : Moment::Kind::send;
        found.push_back({{time.end, time.end}, kind, action, rank, to});
      }
    }
    std::sort(found.begin(), found.end(),
              [](const Moment& a, const Moment& b) { return a.order() < b.order(); });
    return found;
  }

  /// The buffer for a slot of one block and micro-batch. `fresh` replaces one that has been sent
  /// away, for values that pass an empty stage elsewhere and come back.
  int buffer(Slot slot, int block, int micro_batch, std::int64_t bytes, bool fresh = false) {
    const auto [entry, added] = buffers_.try_emplace({slot.kind, slot.index, block, micro_batch});
    if (added || fresh) entry->second = program_.add({Role::activations, bytes});
    return entry->second;
  }

  /// Puts a hold before the next action. A transfer runs beside a neighbouring action, and would
  /// have to wait for it, or hold it up, if the two shared memory. So holds lengthen lifetimes:
  ///
  ///     hold x, action 1, receive x      x is alive throughout the action before its receive
  ///     send y, action 2, hold y         y is alive throughout the action after its send
  ///
  /// The mark that follows a send comes before action 2, so y is named by the one after that.
  void mark_action() {
    last_mark_ = program_.instructions.size();
    program_.instructions.push_back({Hold{}, std::move(sent_before_last_mark_)});
    sent_before_last_mark_ = std::exchange(sent_since_last_mark_, {});
  }

  void transfer(const Moment& moment) {
    const Action& action = moment.action;
    const bool sends = moment.kind == Moment::Kind::send;
    const int stream =
        program_.stream({fmt::format("pipeline {} to {}", moment.from, moment.to),
                         {compiler_.rank_at(moment.from), compiler_.rank_at(moment.to)},
                         kLinkCtas});
    const int block = boundary_after(action);
    const std::vector<View>& views = compiler_.blocks[block]->inputs;
    const Slot::Kind kind =
        action.phase == Phase::forward ? Slot::Kind::input : Slot::Kind::input_gradient;
    for (int i = 0; i < views.size(); ++i) {
      const Operand operand{buffer({kind, i}, block, action.micro_batch, views[i].bytes(), !sends),
                            views[i], sends ? Access::read : Access::write};
      if (sends) {
        sent_since_last_mark_.push_back(operand);
      } else if (!paces()) {
        program_.instructions[last_mark_].operands.push_back(operand);
      }
      program_.instructions.push_back({.action = sends ? Transfer::send : Transfer::receive,
                                       .operands = {operand},
                                       .stream = stream,
                                       .origin = {block, action.micro_batch, action.phase},
                                       .paced = !sends && paces()});
    }
  }

  void receive_until(std::int64_t time) {
    while (!ahead_.empty() && ahead_.front().kind == Moment::Kind::receive &&
           ahead_.front().time.begin <= time) {
      transfer(next());
    }
  }

  void act(const Action& action, Range time) {
    const Range stage = compiler_.stages[action.stage];
    const Layout& layout = compiler_.layout;
    const std::int64_t first_sequence =
        layout.mesh.index(program_.rank, kDataAxes) * layout.sequences() +
        std::int64_t{action.micro_batch} * layout.micro_batch;
    for (std::int64_t i = 0; i < stage.size(); ++i) {
      // Blocks get equal shares of the time, on which all tensor ranks agree.
      if (paces()) receive_until(time.begin + time.size() * (i + 1) / stage.size());
      const auto block =
          static_cast<int>(action.phase == Phase::forward ? stage.begin + i : stage.end - 1 - i);
      const Routine& routine = compiler_.blocks[block]->routines[index_of(action.phase)];
      if (routine.steps.empty()) continue;
      Instruction call{.action = Call{&routine, first_sequence * layout.seq_len},
                       .origin = {block, action.micro_batch, action.phase}};
      for (const Routine::Need& need : routine.frame) {
        call.operands.push_back(supply(need, block, action.micro_batch));
      }
      program_.instructions.push_back(std::move(call));
    }
  }

  Operand supply(const Routine::Need& need, int block, int micro_batch) {
    const State& state = context_.state;
    const Model& model = compiler_.model;
    const std::vector<int>& routers = model.blocks[block].routers;
    const std::int64_t tokens = compiler_.layout.tokens();
    const auto [kind, index] = need.slot;
    const auto at = [](int id, std::int64_t offset = 0) { return Operand{id, {.offset = offset}}; };
    switch (kind) {
      using enum Slot::Kind;
      case weight:
      case weight_codes:
      case weight_scales:
      case transposed_codes:
      case transposed_scales:
      case weight_gradient: return {};
      case constant: return at(state.constants[index]);
      case loss: return at(state.totals, offsetof(Totals, loss));
      case spare_loss: return at(state.totals, offsetof(Totals, spare_loss));
      case metric: return at(state.totals, metric_offset(index));
      case dropout_key: return at(state.batch, offsetof(BatchHeader, dropout_key));
      case batch:
        return at(state.batch, batch_offset(model, index, tokens) + micro_batch * need.bytes);
      case router_shares: return at(state.batch, shares_offset(model, routers[index], tokens));
      case router_bias: return at(state.batch, bias_offset(model, routers[index], tokens));
      case expert_counts: return at(state.totals, counts_offset(model, routers[index]));
      case logit_peaks:
        return at(state.totals, state.peak_offsets[block] + index * size_of(DType::f64));
      case cache: return at(state.caches[block][index].kept);
      case output:
        if (const auto passed = std::ssize(compiler_.blocks[block]->outputs); index >= passed) {
          return at(state.caches[block][index - passed].update);
        }
        if (block + 1 == compiler_.blocks.size()) return at(state.output, micro_batch * need.bytes);
        return at(buffer({input, index}, block + 1, micro_batch, need.bytes));
      case output_gradient:
        return at(buffer({input_gradient, index}, block + 1, micro_batch, need.bytes));
      default: return at(buffer(need.slot, block, micro_batch, need.bytes));
    }
  }

  const PassContext& context_;
  const Compiler& compiler_;
  Program& program_;
  std::deque<Moment> ahead_;
  std::map<std::tuple<Slot::Kind, int, int, int>, int> buffers_;
  std::size_t last_mark_ = 0;
  std::vector<Operand> sent_since_last_mark_, sent_before_last_mark_;
};

}  // namespace

void follow_schedule(const PassContext& context, Program& program) {
  ScheduleFollower(context, program).run();
}

}  // namespace sennit::passes

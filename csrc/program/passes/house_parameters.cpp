// ZeRO 0 to 3 and hybrid sharding are all one plan. Weights are gathered before a stay and
// gradients reduced after one. A group that its home holds whole has one stay a step, in that home;
// one whose home is a shard takes turns in a window.

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "core/text.h"
#include "program/passes/passes.h"
#include "program/passes/window.h"

namespace sennit::passes {
namespace {

class Residency {
 public:
  Residency(const Context& context, Program& program)
      : context_(context),
        compiler_(context.compiler),
        layout_(compiler_.layout),
        program_(program),
        before_(program.instructions.size() + 1),
        after_(program.instructions.size() + 1) {}

  void run() {
    const std::int64_t window = layout_.shards_gradients ? window_size() : 0;
    constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();
    for (const Stay& stay :
         stays(Slot::Kind::weight, layout_.shards_weights ? window : kUnbounded)) {
      house_weights(stay);
    }
    const std::vector<Stay> gradient_stays =
        stays(Slot::Kind::weight_gradient, layout_.shards_gradients ? window : kUnbounded);
    std::vector<const Stay*> first(compiler_.groups.all.size()), last = first;
    for (const Stay& stay : gradient_stays) {
      if (first[stay.group] == nullptr) first[stay.group] = &stay;
      last[stay.group] = &stay;
    }
    for (const Stay& stay : gradient_stays) {
      house_gradients(stay, first[stay.group] == &stay, last[stay.group] == &stay);
    }
    for (const Home& home : context_.state.homes) {
      // A group that gets no term on this rank is still updated, and summed with its ties.
      if (compiler_.purpose == Purpose::train && home.gradients && first[home.group] == nullptr) {
        before_[0].push_back(clear(home.gradients, home.shard));
      }
    }
    splice();
  }

 private:
  /// Two neighbouring stages of this rank, or without a pipeline two neighbouring blocks.
  std::int64_t window_size() const {
    std::vector<Range> units;
    for (int stage = 0; stage < compiler_.stages.size(); ++stage) {
      const Range blocks = compiler_.stages[stage];
      if (compiler_.stages.size() == 1) {
        for (std::int64_t block = 0; block < blocks.end; ++block)
          units.push_back({block, block + 1});
      } else if (compiler_.schedule.owners[stage] == context_.at.pipeline) {
        units.push_back(blocks);
      }
    }
    if (layout_.window_bytes) return checked_window(*layout_.window_bytes);
    std::int64_t size = 0;
    for (std::size_t i = 0; i < units.size(); ++i) {
      size = std::max(size, size_of_blocks({units[i], units[std::min(i + 1, units.size() - 1)]}));
    }
    return size;
  }

  std::int64_t checked_window(std::int64_t bytes) const {
    const std::int64_t element = size_of(layout_.target.dtype);
    for (std::int64_t block = 0; block < compiler_.blocks.size(); ++block) {
      const std::int64_t needed = size_of_blocks({{block, block + 1}}) * element;
      if (needed <= bytes) continue;
      refuse("parallel.window is {}, but the weights of {} alone take {} ({} bytes)",
             format_bytes(bytes), compiler_.model.blocks[block].name, format_bytes(needed), needed);
    }
    return bytes / element;
  }

  std::int64_t size_of_blocks(std::initializer_list<Range> ranges) const {
    std::set<int> groups;
    for (const Range range : ranges) {
      for (std::int64_t block = range.begin; block < range.end; ++block) {
        for (const int parameter : compiler_.model.blocks[block].parameters) {
          groups.insert(compiler_.groups.places[parameter].group);
        }
      }
    }
    std::int64_t size = 0;
    for (const int group : groups) size += compiler_.groups.all[group].size;
    return size;
  }

  /// Calls `visit` with each of an instruction's operands of one kind, and its place in its group.
  template <class Visit>
  void visit_slots(Instruction& instruction, Slot::Kind kind, const Visit& visit) const {
    const auto* call = std::get_if<Call>(&instruction.action);
    for (std::size_t i = 0; call != nullptr && i < instruction.operands.size(); ++i) {
      const Slot slot = call->routine->frame[i].slot;
      if (slot.kind != kind) continue;
      const int parameter = compiler_.model.blocks[instruction.origin.block].parameters[slot.index];
      visit(instruction.operands[i], compiler_.groups.places[parameter]);
    }
  }

  std::vector<Stay> stays(Slot::Kind kind, std::int64_t capacity) const {
    std::vector<std::vector<int>> uses;
    for (Instruction& instruction : program_.instructions) {
      std::vector<int>& groups = uses.emplace_back();
      visit_slots(instruction, kind, [&](Operand&, Groups::Place place) {
        if (std::count(groups.begin(), groups.end(), place.group) == 0)
          groups.push_back(place.group);
      });
    }
    std::vector<std::int64_t> sizes;
    sizes.reserve(compiler_.groups.all.size());
    for (const ParameterGroup& group : compiler_.groups.all) sizes.push_back(group.size);
    return plan_stays(uses, sizes, capacity);
  }

  /// The whole group's memory for a stay, which the stay's calls are pointed at.
  Store occupy(const Stay& stay, Slot::Kind kind, const Store& home, bool windowed) {
    Store store = home;
    if (windowed) {
      const std::int64_t bytes = compiler_.groups.all[stay.group].size * size_of(home.dtype);
      store = {program_.add({.role = Role::window, .bytes = bytes, .group = stay.group}),
               home.dtype};
    }
    for (int at = stay.first_use; at <= stay.last_use; ++at) {
      visit_slots(program_.instructions[at], kind, [&](Operand& operand, Groups::Place place) {
        if (place.group == stay.group)
          operand = store.at({place.offset, place.offset}, Access::read);
      });
    }
    return store;
  }

  Instruction collective(Transfer transfer, const Channel& channel, Operand from, Operand to) {
    return {transfer,
            {from, to},
            program_.stream(channel),
            {.group = program_.buffers[to.buffer].group}};
  }

  Instruction all_reduce(const Channel& channel, const Store& store, Range elements) {
    return collective(Transfer::all_reduce, channel, store.at(elements, Access::read),
                      store.at(elements, Access::write));
  }

  Instruction clear(const Store& gradients, Range elements) const {
    Instruction fill = launch("fill", {}, {gradients.at(elements, Access::write)}, {{"value", 0}});
    fill.origin.group = program_.buffers[gradients.buffer].group;
    return fill;
  }

  Channel shard_channel() const {
    return {"shards", layout_.mesh.team(context_.at, &Coordinates::data, layout_.shards)};
  }

  void house_weights(const Stay& stay) {
    const Home& home = *context_.state.home_of(stay.group);
    const Store whole = occupy(stay, Slot::Kind::weight, home.weights, layout_.shards_weights);
    if (layout_.shards == 1) return;
    after_[stay.enter].push_back(
        collective(Transfer::all_gather, shard_channel(), home.weights.at(home.shard, Access::read),
                   whole.at({0, compiler_.groups.all[stay.group].size}, Access::write)));
  }

  void house_gradients(const Stay& stay, bool is_first, bool is_last) {
    const ParameterGroup& group = compiler_.groups.all[stay.group];
    const Home& home = *context_.state.home_of(stay.group);
    const Store whole =
        occupy(stay, Slot::Kind::weight_gradient, home.gradients, layout_.shards_gradients);
    before_[stay.first_use].push_back(clear(whole, {0, group.size}));

    std::vector<Instruction>* next = &after_[stay.last_use + 1];
    sum_copies(group, whole, *next);
    if (layout_.shards > 1) {
      next->push_back(collective(
          Transfer::reduce_scatter, shard_channel(), whole.at({0, group.size}, Access::read),
          (is_first ? home.gradients : whole).at(home.shard, Access::write)));
    }
    // Compute meets the reduction as late as it can: when the window's room is wanted.
    if (is_first) {
      before_[stay.leave].push_back({Hold{}, {whole.at({}, Access::read)}});
    } else {
      next = &before_[stay.leave];
      next->push_back(launch(
          "add", {home.gradients.at(home.shard, Access::read), whole.at(home.shard, Access::read)},
          {home.gradients.at(home.shard, Access::write)}));
      next->back().origin.group = stay.group;
    }
    if (is_last && layout_.replicas() > 1) {
      const Channel replicas{"replicas", layout_.mesh.team(context_.at, &Coordinates::data,
                                                           layout_.replicas(), layout_.shards)};
      next->push_back(all_reduce(replicas, home.gradients, home.shard));
    }
  }

  /// Tensor ranks with copies of a weight each have a term of its gradient, unless it is
  /// replicated.
  void sum_copies(const ParameterGroup& group, const Store& gradients,
                  std::vector<Instruction>& to) {
    for (auto member = group.members.begin(); member != group.members.end(); ++member) {
      const Placement placement = member->placement;
      const int copies = layout_.tensor_axis(context_.at.tensor).copies(placement);
      if (copies == 1 || placement == kReplicated) continue;
      Range elements = member->elements;
      while (placement == kShared && member + 1 != group.members.end() &&
             member[1].placement == kShared) {
        elements.end = (++member)->elements.end;
      }
      const Channel channel{"copies", layout_.mesh.team(context_.at, &Coordinates::tensor, copies)};
      to.push_back(all_reduce(channel, gradients, elements));
    }
  }

  void splice() {
    std::vector<Instruction> old = std::exchange(program_.instructions, {});
    for (std::size_t at = 0; at <= old.size(); ++at) {
      for (std::vector<Instruction>* added : {&after_[at], &before_[at]}) {
        std::move(added->begin(), added->end(), std::back_inserter(program_.instructions));
      }
      if (at < old.size()) program_.instructions.push_back(std::move(old[at]));
    }
  }

  const Context& context_;
  const Compiler& compiler_;
  const Layout& layout_;
  Program& program_;
  // What is added ahead of each instruction: first that which follows from the one before it.
  std::vector<std::vector<Instruction>> before_, after_;
};

}  // namespace

void house_parameters(const Context& context, Program& program) {
  Residency(context, program).run();
}

}  // namespace sennit::passes

// Follows weights and optimizer state from their own buffers, through windows, staging and updates,
// and back again.

#include <algorithm>

#include "program/verifier/checks.h"
#include "program/verifier/interval_map.h"

namespace sennit::verifier {
namespace {

/// What a buffer has for an element of its group.
struct Tracked {
  int source = -1;  ///< the buffer in which it lasts
  int updates = 0;
  bool is_guessed = false;  ///< one of them went without the norm
};

class WeightCheck {
 public:
  explicit WeightCheck(const Subject& subject)
      : subject_(subject),
        groups_(subject.compiler.groups.all),
        values_(subject.program.buffers.size()) {}

  void run() {
    // The last step's updates left current only the rank's own shard.
    for (const GroupState& state : subject_.state.groups) {
      for (const Store& store : followed(state)) {
        values_[store.buffer].assign(state.shard, {store.buffer});
      }
    }
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = subject_.program.instructions[index_];
      if (is_step(instruction) || is(instruction, ops::quantize)) {
        use(instruction);
      } else if (is(instruction, Transfer::all_gather)) {
        gather(instruction);
      } else if (is_update(instruction)) {
        update(instruction);
      } else if (subject_.is_move(instruction) && subject_.group_of(instruction.operands[0]) >= 0) {
        const Operand &from = instruction.operands[0], &to = instruction.operands[1];
        values_[to.buffer].copy(subject_.elements_of(from), values_[from.buffer]);
      } else {
        overwrite(instruction);
      }
    }
    for (const GroupState& state : subject_.state.groups) check_end(state);
  }

 private:
  /// Gradients have a check of their own.
  static std::vector<Store> followed(const GroupState& state) {
    std::vector<Store> stores = state.stores;
    std::erase_if(stores,
                  [&](const Store& store) { return store.buffer == state.gradients.buffer; });
    return stores;
  }

  /// Whether the operand has values of this store, and for these elements.
  bool holds(const Operand& operand, const GroupState& state, const Store& store, Range elements) {
    if (subject_.group_of(operand) != state.group || operand.view.shape.dtype != store.dtype ||
        subject_.elements_of(operand) != elements) {
      return false;
    }
    bool all = true;
    values_[operand.buffer].visit(
        elements, [&](Range, const Tracked& value) { all = all && value.source == store.buffer; });
    return all;
  }

  void check_not_updated(const Operand& weights) {
    values_[weights.buffer].visit(subject_.elements_of(weights), [&](Range, const Tracked& value) {
      if (value.updates > 0) subject_.reject(index_, "reads weights that this step has updated");
    });
  }

  void use(const Instruction& step) {
    for (const Operand& operand : step.operands) {
      const GroupState* state = subject_.state.find(subject_.group_of(operand));
      if (state == nullptr || adds_to(step, operand.buffer)) continue;
      check_not_updated(operand);
      if (!holds(operand, *state, state->weights, subject_.elements_of(operand))) {
        subject_.reject(index_, "reads weights of parameter group {} that have not been gathered",
                        state->group);
      }
    }
    overwrite(step);
  }

  static bool adds_to(const Instruction& step, int buffer) {
    return std::any_of(step.operands.begin(), step.operands.end(), [&](const Operand& operand) {
      return operand.buffer == buffer && operand.access != Access::read;
    });
  }

  void gather(const Instruction& instruction) {
    const Operand &from = instruction.operands[0], &to = instruction.operands[1];
    const GroupState* state = subject_.state.find(subject_.group_of(to));
    // The replicas' gathers finish a sum of gradients, which has a check of its own.
    if (state != nullptr &&
        subject_.is_level(instruction, groups_[state->group].replicated_over, state->shard)) {
      return overwrite(instruction);
    }
    if (state == nullptr || !holds(from, *state, state->weights, subject_.elements_of(from)) ||
        (to.buffer != from.buffer && subject_.buffer_of(to).role != Role::window) ||
        !subject_.is_level(instruction, groups_[state->group].sharded_over,
                           groups_[state->group].elements())) {
      subject_.reject(index_, "does not gather the shards of one group's weights");
    }
    check_not_updated(from);
    values_[to.buffer].assign(subject_.elements_of(to), {state->weights.buffer});
  }

  void require_update(bool holds) const {
    if (!holds) subject_.reject(index_, "does not update the elements whose gradients it reads");
  }

  /// It has to be a kernel that the group's slots name, and to take those in the declared order.
  void update(const Instruction& instruction) {
    const std::vector<Operand>& operands = instruction.operands;
    require_update(operands.size() > UpdateOperands::kInputs);
    const Operand& input = operands[UpdateOperands::kGradients];
    const GroupState* state = subject_.state.find(subject_.group_of(input));
    require_update(state != nullptr);
    const ParameterGroup& group = groups_[state->group];
    require_update(std::ranges::count(group.slots, op_of(instruction), &StateSlot::updated_by) > 0);

    const Range tile = subject_.elements_of(input);
    const bool is_guessed = is_early(instruction);
    auto output = operands.begin() + UpdateOperands::kInputs;
    for (std::size_t slot = 0; slot < group.slots.size(); ++slot) {
      if (group.slots[slot].updated_by != op_of(instruction)) continue;
      require_update(output != operands.end() && holds(*output, *state, state->stores[slot], tile));
      values_[output++->buffer].visit(tile, [&](Range, Tracked& value) {
        value = {value.source, value.updates + 1, is_guessed};
      });
    }
    if (is(instruction, averaging_rule().kernel)) return check_averaged(input, *state);
    require_update(operands.end() - output == 1);
    if (output->buffer < 0) return;
    require_update(subject_.group_of(*output) == state->group &&
                   subject_.elements_of(*output) == tile);
    if (!is(instruction, group.rule->kernel)) return overwrite(*output);
    values_[output->buffer].assign(tile, {state->weights.buffer, 1, is_guessed});
  }

  void check_averaged(const Operand& weights, const GroupState& state) {
    const std::vector<StateSlot>& slots = groups_[state.group].slots;
    const auto master = std::ranges::find(slots, slot_names::weight, &StateSlot::name);
    const int source = state.stores[master - slots.begin()].buffer;
    values_[weights.buffer].visit(subject_.elements_of(weights), [&](Range, const Tracked& value) {
      if (value.source != source || value.updates != 1) {
        subject_.reject(index_, "does not average the weights that this step has made");
      }
    });
  }

  void overwrite(const Operand& operand) {
    if (subject_.group_of(operand) < 0 || operand.access == Access::read) return;
    const Role role = subject_.buffer_of(operand).role;
    if (role == Role::weights || role == Role::optimizer) {
      subject_.reject(index_, "writes weights or optimizer state, and is no update");
    }
    values_[operand.buffer] = {};
  }

  void overwrite(const Instruction& instruction) {
    for (const Operand& operand : instruction.operands) overwrite(operand);
  }

  void check_end(const GroupState& state) {
    const int right = learns(subject_, state) ? 1 : 0;
    for (const Store& store : followed(state)) {
      values_[store.buffer].visit(state.shard, [&](Range run, const Tracked& value) {
        if (value.source != store.buffer) {
          subject_.reject(-1, "buffer {} ends the step with values of another", store.buffer);
        }
        if (value.is_guessed && subject_.guess != Guess::held) {
          subject_.reject(-1, "parameter group {} keeps an early update after a wrong guess",
                          state.group);
        }
        if (value.updates == right) return;
        subject_.reject(-1, "element {} of parameter group {} is updated {} times instead of {}",
                        run.begin, state.group, value.updates, right);
      });
    }
  }

  const Subject& subject_;
  const std::vector<ParameterGroup>& groups_;
  std::vector<IntervalMap<Tracked>> values_;  // by buffer
  int index_ = 0;
};

}  // namespace

void check_weights(const Subject& subject) { WeightCheck(subject).run(); }

}  // namespace sennit::verifier

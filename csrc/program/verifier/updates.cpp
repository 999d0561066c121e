// Follows weights and optimizer state from their homes, through windows, staging and updates, and
// back again.

#include <algorithm>

#include "program/verifier/checks.h"
#include "program/verifier/spans.h"

namespace sennit::verifier {
namespace {

/// What a buffer has for an element of its group.
struct Value {
  int home = -1;  ///< the buffer in which it lasts
  int updates = 0;
};

class WeightCheck {
 public:
  explicit WeightCheck(const Subject& subject)
      : subject_(subject),
        groups_(subject.compiler.groups.all),
        values_(subject.program.buffers.size()) {}

  void run() {
    // The last step's updates left current only the rank's own shard.
    for (const Home& home : subject_.state.homes) {
      for (const Store& store : stores_of(home)) {
        if (store) values_[store.buffer].assign(home.shard, {store.buffer});
      }
    }
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = subject_.program.instructions[index_];
      if (is_step(instruction)) {
        use(instruction);
      } else if (is(instruction, Transfer::all_gather)) {
        gather(instruction.operands[0], instruction.operands[1], subject_.team_of(instruction));
      } else if (is(instruction, "adamw")) {
        update(instruction.operands);
      } else if (subject_.is_move(instruction) && subject_.group_of(instruction.operands[0]) >= 0) {
        const Operand &from = instruction.operands[0], &to = instruction.operands[1];
        values_[to.buffer].copy(subject_.elements_of(from), values_[from.buffer]);
      } else {
        overwrite(instruction);
      }
    }
    for (const Home& home : subject_.state.homes) check_home(home);
  }

 private:
  static std::array<Store, 4> stores_of(const Home& home) {
    return {home.master, home.mean, home.variance, home.weights};
  }

  /// Whether the operand has values of this store, and for these elements.
  bool holds(const Operand& operand, const Home& home, const Store& store, Range elements) {
    if (!store || subject_.group_of(operand) != home.group ||
        operand.view.shape.dtype != store.dtype || subject_.elements_of(operand) != elements) {
      return false;
    }
    bool all = true;
    values_[operand.buffer].visit(
        elements, [&](Range, const Value& value) { all = all && value.home == store.buffer; });
    return all;
  }

  void check_not_updated(const Operand& weights) {
    values_[weights.buffer].visit(subject_.elements_of(weights), [&](Range, const Value& value) {
      if (value.updates > 0) subject_.reject(index_, "reads weights that this step has updated");
    });
  }

  void use(const Instruction& step) {
    for (const Operand& operand : step.operands) {
      const Home* home = subject_.state.home_of(subject_.group_of(operand));
      if (home == nullptr || adds_to(step, operand.buffer)) continue;
      check_not_updated(operand);
      if (!holds(operand, *home, home->weights, subject_.elements_of(operand))) {
        subject_.reject(index_, "reads weights of parameter group {} that have not been gathered",
                        home->group);
      }
    }
    overwrite(step);
  }

  static bool adds_to(const Instruction& step, int buffer) {
    return std::any_of(step.operands.begin(), step.operands.end(), [&](const Operand& operand) {
      return operand.buffer == buffer && operand.access != Access::read;
    });
  }

  void gather(const Operand& from, const Operand& to, const std::vector<int>& team) {
    const Home* home = subject_.state.home_of(subject_.group_of(to));
    if (home == nullptr || !holds(from, *home, home->weights, home->shard) ||
        (to.buffer != from.buffer && subject_.buffer_of(to).role != Role::window) ||
        subject_.elements_of(to) != Range{0, groups_[home->group].size} ||
        !subject_.is_team(team, &Coordinates::data, subject_.compiler.layout.shards)) {
      subject_.reject(index_, "does not gather the shards of one group's weights");
    }
    check_not_updated(from);
    values_[to.buffer].assign(subject_.elements_of(to), {home->weights.buffer});
  }

  void update(const std::vector<Operand>& operands) {
    const Home* home =
        operands.size() == 7 ? subject_.state.home_of(subject_.group_of(operands[0])) : nullptr;
    const auto reject = [&] {
      subject_.reject(index_, "does not update the elements whose gradients it reads");
    };
    if (home == nullptr) return reject();
    const Range tile = subject_.elements_of(operands[0]);
    for (int i = 0; i < 3; ++i) {
      if (!holds(operands[3 + i], *home, stores_of(*home)[i], tile)) reject();
      values_[operands[3 + i].buffer].visit(tile, [](Range, Value& value) { ++value.updates; });
    }
    const Operand& narrowed = operands[6];
    if (narrowed.buffer < 0) return;
    if (subject_.group_of(narrowed) != home->group || subject_.elements_of(narrowed) != tile) {
      reject();
    }
    values_[narrowed.buffer].assign(tile, {home->weights.buffer, 1});
  }

  void overwrite(const Instruction& instruction) {
    for (const Operand& operand : instruction.operands) {
      if (subject_.group_of(operand) < 0 || operand.access == Access::read) continue;
      const Role role = subject_.buffer_of(operand).role;
      if (role == Role::weights || role == Role::optimizer) {
        subject_.reject(index_, "writes weights or optimizer state, and is no update");
      }
      values_[operand.buffer] = {};
    }
  }

  void check_home(const Home& home) {
    const int right = learns(subject_, home) ? 1 : 0;
    for (const Store& store : stores_of(home)) {
      if (!store) continue;
      values_[store.buffer].visit(home.shard, [&](Range run, const Value& value) {
        if (value.home != store.buffer) {
          subject_.reject(-1, "buffer {} ends the step with values of another", store.buffer);
        }
        if (value.updates == right) return;
        subject_.reject(-1, "element {} of parameter group {} is updated {} times instead of {}",
                        run.begin, home.group, value.updates, right);
      });
    }
  }

  const Subject& subject_;
  const std::vector<ParameterGroup>& groups_;
  std::vector<Spans<Value>> values_;  // by buffer
  int index_ = 0;
};

}  // namespace

void check_weights(const Subject& subject) { WeightCheck(subject).run(); }

}  // namespace sennit::verifier

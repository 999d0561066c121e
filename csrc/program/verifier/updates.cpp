// The ends of a step: the weights that it starts from, and the totals and updates that close it.

#include <algorithm>
#include <cstddef>

#include "program/verifier/checks.h"
#include "program/verifier/spans.h"

namespace sennit::verifier {
namespace {

/// How many times something has been done to each element of each group.
class Census {
 public:
  Census(const Subject& subject, std::string_view what)
      : subject_(subject), what_(what), counts_(subject.compiler.groups.all.size()) {}

  void count(const Operand& operand) {
    counts_[subject_.group_of(operand)].visit(subject_.elements_of(operand),
                                              [](Range, int& count) { ++count; });
  }

  /// Of the member, `wanted` has to have been counted once, and the rest never.
  void check(int group, const Member& member, Range wanted) {
    counts_[group].visit(wanted, [](Range, int) {});  // so that runs end where it does
    counts_[group].visit(member.elements, [&](Range run, int count) {
      const int right = contains(wanted, run) ? 1 : 0;
      if (count == right) return;
      subject_.reject(
          -1, "element {} of {} is {} {} times instead of {}", run.begin - member.elements.begin,
          subject_.compiler.model.parameters[member.parameter].name, what_, count, right);
    });
  }

 private:
  const Subject& subject_;
  std::string_view what_;
  std::vector<Spans<int>> counts_;
};

bool learns(const Subject& subject, const Home& home) {
  return subject.compiler.purpose == Purpose::train &&
         !subject.compiler.groups.all[home.group].frozen;
}

class WeightCheck {
 public:
  explicit WeightCheck(const Subject& subject)
      : subject_(subject),
        groups_(subject.compiler.groups.all),
        whole_(subject.program.buffers.size()),
        updated_(groups_.size()),
        updates_(subject, "updated") {}

  void run() {
    // The last step's updates left current only the rank's own shard.
    for (const Home& home : subject_.state.homes) {
      whole_[home.weights.buffer] = home.shard == Range{0, groups_[home.group].size};
    }
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = subject_.program.instructions[index_];
      if (is_step(instruction)) {
        use(instruction);
      } else if (is(instruction, Transfer::all_gather)) {
        gather(instruction);
      } else if (is(instruction, "adamw")) {
        update(instruction);
      } else {
        overwrite(instruction);
      }
    }
    for (const Home& home : subject_.state.homes) {
      for (const Member& member : groups_[home.group].members) {
        updates_.check(home.group, member,
                       learns(subject_, home) ? intersect(member.elements, home.shard) : Range{});
      }
    }
  }

 private:
  bool is_at(const Operand& operand, const Store& store, Range elements) const {
    return store && operand.buffer == store.buffer && operand.view.shape.dtype == store.dtype &&
           subject_.elements_of(operand) == elements;
  }

  void use(const Instruction& step) {
    for (const Operand& operand : step.operands) {
      const int group = subject_.group_of(operand);
      if (group < 0 || adds_to(step, operand.buffer)) continue;
      if (updated_[group]) subject_.reject(index_, "reads weights that this step has updated");
      if (!whole_[operand.buffer]) {
        subject_.reject(index_, "reads weights of parameter group {} that have not been gathered",
                        group);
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
    const int group = subject_.group_of(to);
    const Home* home = subject_.state.home_of(group);
    if (home == nullptr || !is_at(from, home->weights, home->shard) ||
        (to.buffer != from.buffer && subject_.buffer_of(to).role != Role::window) ||
        subject_.elements_of(to) != Range{0, groups_[group].size} ||
        !subject_.is_team(subject_.team_of(instruction), &Coordinates::data,
                          subject_.compiler.layout.shards)) {
      subject_.reject(index_, "does not gather the shards of one group's weights");
    }
    whole_[to.buffer] = true;
  }

  void update(const Instruction& adamw) {
    const std::vector<Operand>& operands = adamw.operands;
    const Home* home =
        operands.size() == 7 ? subject_.state.home_of(subject_.group_of(operands[0])) : nullptr;
    const Range tile = home == nullptr ? Range{} : subject_.elements_of(operands[0]);
    if (home == nullptr || !is_at(operands[3], home->master, tile) ||
        !is_at(operands[4], home->mean, tile) || !is_at(operands[5], home->variance, tile) ||
        (home->weights.buffer == home->master.buffer ? operands[6].buffer >= 0
                                                     : !is_at(operands[6], home->weights, tile))) {
      subject_.reject(index_, "does not update the elements whose gradients it reads");
    }
    updated_[home->group] = true;
    updates_.count(operands[0]);
  }

  void overwrite(const Instruction& instruction) {
    for (const Operand& operand : instruction.operands) {
      if (operand.buffer < 0 || operand.access == Access::read) continue;
      const Role role = subject_.buffer_of(operand).role;
      if (role == Role::weights || role == Role::optimizer) {
        subject_.reject(index_, "writes weights or optimizer state, and is no update");
      }
      whole_[operand.buffer] = false;
    }
  }

  const Subject& subject_;
  const std::vector<ParameterGroup>& groups_;
  std::vector<bool> whole_;    // by buffer: whether it has all its group's weights
  std::vector<bool> updated_;  // by group
  Census updates_;
  int index_ = 0;
};

}  // namespace

void check_weights(const Subject& subject) { WeightCheck(subject).run(); }

void check_totals(const Subject& subject) {
  const State& state = subject.state;
  const int ranks = subject.compiler.layout.mesh.size();
  const auto is_totals = [&](const Operand& operand, std::int64_t offset, std::int64_t bytes) {
    return operand.buffer == state.totals && operand.view.offset == offset &&
           operand.view.bytes() == bytes;
  };
  const auto is_norm = [&](const Operand& operand) {
    return is_totals(operand, offsetof(Totals, sum_squares), sizeof(double));
  };
  const auto is_whole = [&](const Operand& operand) {
    return is_totals(operand, 0, sizeof(Totals));
  };

  Census squares(subject, "counted in the norm");
  bool cleared = false, closed = false, delivered = false;
  for (int index = 0; index < subject.length(); ++index) {
    const Instruction& instruction = subject.program.instructions[index];
    const std::vector<Operand>& operands = instruction.operands;
    if (std::none_of(operands.begin(), operands.end(),
                     [&](const Operand& operand) { return operand.buffer == state.totals; })) {
      if (is(instruction, "adamw")) subject.reject(index, "does not read the gradients' norm");
      continue;
    }
    const bool downloads = std::holds_alternative<Copy>(instruction.action) &&
                           operands[1].buffer == state.host_totals && is_whole(operands[0]);
    if (downloads || (is(instruction, "adamw") && is_norm(operands[2]))) {
      if (!closed && ranks > 1) {
        subject.reject(index, "reads the totals before they are summed over all ranks");
      }
      closed = true;
      delivered = delivered || downloads;
    } else if (closed) {
      subject.reject(index, "changes the totals when they are already complete");
    } else if (is(instruction, Transfer::all_reduce) && is_whole(operands[0]) &&
               is_whole(operands[1]) && subject.team_of(instruction).size() == ranks) {
      closed = true;
    } else if (is(instruction, "fill") && !cleared &&
               attributes_of(instruction).get<double>("value") == 0) {
      cleared = true;
    } else if (is(instruction, "sum") && subject.group_of(operands[0]) >= 0 &&
               is_norm(operands[1]) && attributes_of(instruction).get<bool>("squared")) {
      squares.count(operands[0]);
    } else if (!is_step(instruction)) {
      subject.reject(index, "has no business with the totals");
    }
  }
  if (!delivered) subject.reject(-1, "the totals never reach the host");
  for (const Home& home : state.homes) {
    const std::vector<Member>& members = subject.compiler.groups.all[home.group].members;
    for (std::size_t i = 0; i < members.size(); ++i) {
      squares.check(home.group, members[i], learns(subject, home) ? home.owned[i] : Range{});
    }
  }
}

}  // namespace sennit::verifier

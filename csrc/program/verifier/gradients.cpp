// Runs the program on symbols. An element of a gradient is a sum of terms, one for each step of a
// routine that adds to it, and each term remembers the axes over which it has been summed. The
// other ranks of a process group run the same program on their own data, so one rank's view speaks
// for all.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/random.h"
#include "program/verifier/checks.h"
#include "program/verifier/interval_map.h"

namespace sennit::verifier {
namespace {

/// A multiset of terms, as its size and the sum of its members' hashes.
struct TermSet {
  std::int64_t count = 0;
  std::uint64_t digest = 0;

  static TermSet of(int instruction) { return {1, random::fold(0, instruction)}; }
  void operator+=(const TermSet& other) {
    count += other.count;
    digest += other.digest;
  }
  friend bool operator==(const TermSet&, const TermSet&) = default;
};

/// Over how many ranks of each axis some terms have been summed.
using SummedOver = PerAxis<int>;

struct SymbolicSum {
  bool from_zero = false;  // otherwise it holds something that is no term of this step
  bool tied = false;       // whether the other pipeline ranks' sums have joined it
  std::vector<std::pair<SummedOver, TermSet>> parts;

  void add(const SummedOver& summed, TermSet terms) {
    auto part = std::find_if(parts.begin(), parts.end(),
                             [&](const auto& known) { return known.first == summed; });
    if (part == parts.end()) part = parts.emplace(part, summed, TermSet{});
    part->second += terms;
  }
};

using RunSums = std::vector<std::pair<Range, SymbolicSum>>;

/// The weight slots on which a block's outputs depend.
std::vector<int> live_weights(const Graph& graph) {
  std::vector<bool> live(graph.values.size());
  for (const ValueId output : graph.outputs) live[output] = true;
  std::vector<int> slots;
  for (auto value = static_cast<ValueId>(live.size()); value-- > 0;) {
    if (!live[value]) continue;
    const auto& [shape, producer, slot] = graph.values[value];
    if (slot.kind == Slot::Kind::weight) slots.push_back(slot.index);
    if (producer < 0 || !is_float(shape.dtype) || graph.nodes[producer].op == &ops::detach)
      continue;
    const Node& node = graph.nodes[producer];
    for (int i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] == kNone || node.op->without_gradient.contains(i)) continue;
      live[node.inputs[i]] = true;
    }
  }
  return slots;
}

class Ledger {
 public:
  explicit Ledger(const Subject& subject)
      : subject_(subject),
        compiler_(subject.compiler),
        wanted_(compiler_.model.parameters.size()),
        sums_(subject.program.buffers.size()) {}

  void run() {
    if (compiler_.purpose == Purpose::train) list_terms();
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = subject_.program.instructions[index_];
      const std::vector<Operand>& operands = instruction.operands;
      const bool on_group = !operands.empty() && subject_.group_of(operands[0]) >= 0;
      const auto scattered = std::ranges::find_if(
          operands, [&](const Operand& operand) { return scattered_.contains(operand.buffer); });
      if (scattered != operands.end()) {
        finish_all_reduce(instruction, scattered->buffer);
      } else if (is_step(instruction)) {
        add_terms(instruction);
      } else if (on_group &&
                 (takes_gradients(subject_, instruction) || is(instruction, ops::sum))) {
        check_complete(operands[0], true);
      } else if (on_group && is(instruction, ops::add)) {
        add(operands[0], operands[1], operands[2]);
      } else if (on_group && transfer_of(instruction).sums) {
        reduce(instruction);
      } else if (on_group && subject_.is_move(instruction)) {
        sums_[operands[1].buffer].copy(subject_.elements_of(operands[0]),
                                       sums_[operands[0].buffer]);
      } else {
        overwrite(instruction);
      }
    }
  }

 private:
  bool is_gradient(const Operand& of_step) const {
    return subject_.group_of(of_step) >= 0 && of_step.access != Access::read;
  }

  /// Calls `visit(member, elements)` for each member of its group that the operand reaches.
  template <class Visit>
  void visit_members(const Operand& operand, const Visit& visit) const {
    const Range elements = subject_.elements_of(operand);
    const std::vector<Member>& members = compiler_.groups.all[subject_.group_of(operand)].members;
    auto member = std::partition_point(members.begin(), members.end(), [&](const Member& other) {
      return other.elements.end <= elements.begin;
    });
    for (; member != members.end() && member->elements.begin < elements.end; ++member) {
      visit(*member, intersect(member->elements, elements));
    }
  }

  /// Each step is known to run once for each micro-batch, so the program's terms are those wanted,
  /// provided that no block lacks one.
  void list_terms() {
    std::set<std::pair<int, int>> served;  // block and parameter
    for (int index = 0; index < subject_.length(); ++index) {
      const Instruction& step = subject_.program.instructions[index];
      if (!is_step(step)) continue;
      for (const Operand& operand : step.operands) {
        if (!is_gradient(operand)) continue;
        visit_members(operand, [&](const Member& member, Range) {
          wanted_[member.parameter] += TermSet::of(index);
          if (step.origin.micro_batch == 0) served.emplace(step.origin.block, member.parameter);
        });
      }
    }
    const Model& model = compiler_.model;
    for (int block = 0; block < model.blocks.size(); ++block) {
      if (!subject_.runs_block(block)) continue;
      for (const int slot : live_weights(model.blocks[block].graph)) {
        const int id = model.blocks[block].parameters[slot];
        if (model.parameters[id].frozen || served.contains({block, id})) continue;
        subject_.reject(-1, "block {} gives {} no gradient", block, model.parameters[id].name);
      }
    }
  }

  void add_terms(const Instruction& step) {
    for (const Operand& operand : step.operands) {
      if (!is_gradient(operand)) continue;
      const Operand& first = step.operands[0];
      if (operand.access == Access::write && op_of(step) != nullptr && op_of(step)->may_set) {
        // The end would not miss a term that is lost from another rank's shard.
        sums_[operand.buffer].visit(subject_.elements_of(operand),
                                    [&](Range, const SymbolicSum& sum) {
                                      if (!sum.parts.empty())
                                        subject_.reject(index_, "overwrites terms of a gradient");
                                    });
        sums_[operand.buffer].assign(subject_.elements_of(operand), {.from_zero = true});
      } else if (operand.access != Access::update &&
                 !(is(step, ops::add) && first.buffer == operand.buffer &&
                   subject_.elements_of(first) == subject_.elements_of(operand))) {
        subject_.reject(index_, "overwrites a gradient instead of adding to it");
      }
      sums_[operand.buffer].visit(subject_.elements_of(operand), [&](Range, SymbolicSum& sum) {
        check_open(sum);
        sum.add(SummedOver(1), TermSet::of(index_));
      });
    }
  }

  void check_open(const SymbolicSum& sum) const {
    if (!sum.from_zero) subject_.reject(index_, "uses gradients that did not start from zero");
    if (sum.tied) subject_.reject(index_, "changes gradients after their sum across stages");
  }

  /// The sums of `from`, at the elements of `to`.
  RunSums read(const Operand& from, const Operand& to) {
    if (to.buffer < 0 || subject_.group_of(from) != subject_.group_of(to) ||
        !contains(subject_.elements_of(from), subject_.elements_of(to)) ||
        from.view.shape.dtype != DType::f32) {
      subject_.reject(index_, "mixes up the gradients of different elements");
    }
    RunSums sums;
    sums_[from.buffer].visit(subject_.elements_of(to), [&](Range run, const SymbolicSum& sum) {
      check_open(sum);
      sums.emplace_back(run, sum);
    });
    return sums;
  }

  void write(const Operand& to, const RunSums& sums) {
    for (const auto& [run, sum] : sums) sums_[to.buffer].assign(run, sum);
  }

  void add(const Operand& a, const Operand& b, const Operand& to) {
    if (a.view.shape != to.view.shape || b.view.shape != to.view.shape) {
      subject_.reject(index_, "mixes up the gradients of different elements");
    }
    const RunSums addends = read(b, to);
    write(to, read(a, to));
    for (const auto& addend : addends) {
      sums_[to.buffer].visit(addend.first, [&](Range, SymbolicSum& sum) {
        for (const auto& [summed, terms] : addend.second.parts) sum.add(summed, terms);
      });
    }
  }

  void reduce(const Instruction& reduction) {
    const Operand &from = reduction.operands[0], &to = reduction.operands[1];
    const GroupState& state = *subject_.state.find(subject_.group_of(from));
    const ParameterGroup& group = compiler_.groups.all[state.group];
    if (is(reduction, Transfer::reduce_scatter) && from.buffer == to.buffer &&
        subject_.elements_of(from) == state.shard &&
        subject_.is_level(reduction, group.replicated_over, state.shard)) {
      scattered_[to.buffer] = {&reduction};
      return sum_scattered(reduction);
    }
    const std::optional<PerAxis<AxisSpan>>& extents = subject_.extents(reduction, group.view);
    RunSums sums = read(from, to);
    if (!transfer_of(reduction).gathers &&
        !subject_.is_level(reduction, group.sharded_over, group.elements())) {
      subject_.reject(index_, "does not scatter a group's gradients to its shards");
    }
    if (!transfer_of(reduction).gathers) check_not_summed(group.replicated_over, sums);
    if (subject_.ranks_of(reduction) == subject_.holders_of(group)) {
      // The holders' programs differ, so each has to bring a sum that needs nothing more.
      check_complete(from, false);
      for (auto& [run, sum] : sums) sum.tied = true;
    } else if (extents && (*extents)[MeshAxis::pipeline].count == 1) {
      const auto has_other_elements = [&](MeshAxis axis) {
        return group.sharded_over.contains(axis) && (*extents)[axis].count > 1;
      };
      if (transfer_of(reduction).gathers && std::ranges::any_of(kMeshAxes, has_other_elements)) {
        subject_.reject(index_, "sums the gradients of different shards");
      }
      for (auto& [run, sum] : sums) sum_over(*extents, sum);
    } else {
      subject_.reject(index_, "sums gradients over ranks that do not share them");
    }
    write(to, sums);
  }

  /// Each rank sums only its own shard over the replicas, so others' terms would lack that.
  void check_not_summed(MeshAxes replicas, const RunSums& sums) const {
    for (const auto& [run, sum] : sums) {
      for (const auto& part : sum.parts) {
        const auto is_summed = [&](MeshAxis axis) {
          return replicas.contains(axis) && part.first[axis] > 1;
        };
        if (std::ranges::none_of(kMeshAxes, is_summed)) continue;
        subject_.reject(index_, "scatters gradients that are summed over the replicas already");
      }
    }
  }

  /// An all-reduce in two levels scatters a shard among its replicas, and gathers it again. What
  /// this rank does to its own part meanwhile, the others do to theirs.
  void sum_scattered(const Instruction& reduction) {
    const Operand& shard = scattered_[reduction.operands[0].buffer].front()->operands[0];
    const MeshView view = compiler_.groups.all[subject_.group_of(shard)].view;
    const std::optional<PerAxis<AxisSpan>>& extents = subject_.extents(reduction, view);
    if (!extents) subject_.reject(index_, "sums gradients over ranks that do not share them");
    RunSums sums = read(shard, shard);
    for (auto& [run, sum] : sums) sum_over(*extents, sum);
    write(shard, sums);
  }

  void finish_all_reduce(const Instruction& next, int buffer) {
    std::vector<const Instruction*>& scatters = scattered_[buffer];
    const Operand& part = scatters.back()->operands[1];
    const GroupState& state = *subject_.state.find(subject_.group_of(part));
    const MeshAxes replicas = compiler_.groups.all[state.group].replicated_over;
    const auto is_part = [&](const Operand& operand) {
      return operand.buffer == part.buffer &&
             subject_.elements_of(operand) == subject_.elements_of(part);
    };
    const bool continues = transfer_of(next).is_collective && next.operands.size() == 2 &&
                           is_part(next.operands[0]) && next.operands[1].buffer == part.buffer;
    if (continues && is(next, Transfer::all_gather) &&
        subject_.is_level(next, replicas, state.shard)) {
      scatters.pop_back();
      if (scatters.empty()) scattered_.erase(buffer);
    } else if (continues && is(next, Transfer::reduce_scatter) &&
               subject_.is_level(next, replicas, state.shard)) {
      scatters.push_back(&next);
      sum_scattered(next);
    } else if (continues && is(next, Transfer::all_reduce) && is_part(next.operands[1]) &&
               subject_.ranks_of(next) == subject_.levels(replicas, state.shard).back().ranks) {
      sum_scattered(next);
    } else {
      subject_.reject(index_, "comes while a sum of gradients lies scattered among the replicas");
    }
  }

  /// The ranks have to be one from each of the blocks over which the terms are summed already.
  void sum_over(const PerAxis<AxisSpan>& extents, SymbolicSum& sum) const {
    for (auto& [summed, terms] : sum.parts) {
      for (const MeshAxis axis : kMeshAxes) {
        const auto [count, step] = extents[axis];
        if (count == 1) continue;
        if (summed[axis] > step) {
          subject_.reject(index_, "sums gradients twice along the axis '{}'", name_of(axis));
        }
        if (summed[axis] < step) {
          subject_.reject(index_, "sums gradients across nodes that are not summed within them");
        }
        summed[axis] *= count;
      }
    }
  }

  void overwrite(const Instruction& instruction) {
    const bool zero =
        is(instruction, ops::fill) && attributes_of(instruction).get<double>("value") == 0;
    for (const Operand& operand : instruction.operands) {
      if (subject_.group_of(operand) < 0 || operand.access == Access::read) continue;
      if (zero && operand.view.shape.dtype == DType::f32) {
        sums_[operand.buffer].assign(subject_.elements_of(operand), {.from_zero = true});
      } else {
        sums_[operand.buffer] = {};
      }
    }
  }

  void check_complete(const Operand& operand, bool across_stages) {
    const ParameterGroup& group = compiler_.groups.all[subject_.group_of(operand)];
    const bool tied = across_stages && std::any_of(group.blocks.begin(), group.blocks.end(),
                                                   [&](int b) { return !subject_.runs_block(b); });
    IntervalMap<SymbolicSum>& sums = sums_[operand.buffer];
    sums.visit(subject_.elements_of(operand), [&](Range, const SymbolicSum& sum) {
      if (!sum.from_zero) subject_.reject(index_, "uses gradients that did not start from zero");
      if (sum.tied != tied) subject_.reject(index_, "uses gradients not summed across stages");
    });
    visit_members(operand, [&](const Member& member, Range elements) {
      sums.visit(elements, [&](Range, const SymbolicSum& sum) { check_terms(member, sum); });
    });
  }

  void check_terms(const Member& member, const SymbolicSum& sum) const {
    const std::string& name = compiler_.model.parameters[member.parameter].name;
    TermSet all;
    for (const auto& [summed, terms] : sum.parts) {
      for (const MeshAxis axis : kMeshAxes) {
        // The placement alone says which ranks have terms of the same elements.
        const Placement placement = member.placements[axis];
        const int wanted =
            placement == kReplicated ? 1 : subject_.mesh.size(axis) / placement.parts;
        if (summed[axis] == wanted) continue;
        subject_.reject(index_,
                        "uses a gradient of {} summed over {} ranks of the axis '{}', not {}", name,
                        summed[axis], name_of(axis), wanted);
      }
      all += terms;
    }
    if (const TermSet& wanted = wanted_[member.parameter]; all != wanted) {
      subject_.reject(index_, "uses a gradient of {} with {} terms, not once each of its {}", name,
                      all.count, wanted.count);
    }
  }

  const Subject& subject_;
  const Compiler& compiler_;
  std::vector<TermSet> wanted_;                 // by parameter
  std::vector<IntervalMap<SymbolicSum>> sums_;  // by buffer
  /// By buffer: the scatters among replicas that a gather has yet to undo.
  std::map<int, std::vector<const Instruction*>> scattered_;
  int index_ = 0;
};

}  // namespace

void check_gradients(const Subject& subject) { Ledger(subject).run(); }

}  // namespace sennit::verifier

#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/error.h"
#include "graph/ops.h"
#include "program/compiler.h"

// The checks of one rank's program. Each relies on those before it.
namespace sennit::verifier {

/// The ranks of a process group along one axis: so many, so far apart.
struct AxisSpan {
  int count = 1, step = 1;
};

/// One collective of the way from some elements to a rank's own part of them.
struct ShardingLevel {
  std::vector<int> ranks;
  Range whole, part;
};

/// A linked program, and the statement of what it has to do.
class Subject {
 public:
  Subject(const Compiler& compiler, const State& state, const Program& program,
          Guess guess = Guess::none);

  const Compiler& compiler;
  const Mesh& mesh;
  const State& state;
  const Program& program;
  const Guess guess;  ///< of the step that is checked

  bool runs_block(int block) const { return block_ranks_[block] == program.rank; }
  /// The ranks of this pipeline that use the group, in order.
  std::vector<int> holders_of(const ParameterGroup& group) const;

  int length() const { return static_cast<int>(program.instructions.size()); }
  const Buffer& buffer_of(const Operand& operand) const { return program.buffers[operand.buffer]; }
  /// The parameter group whose elements the operand holds, or -1.
  int group_of(const Operand& operand) const {
    return operand.buffer < 0 ? -1 : buffer_of(operand).group;
  }
  /// Which of its group's elements those are.
  Range elements_of(const Operand& operand) const;
  /// Whether the instruction copies values between tiers, where they keep their meaning.
  bool is_move(const Instruction& instruction) const {
    return std::holds_alternative<Copy>(instruction.action) &&
           instruction.stream != kComputeStream && !program.is_in_snapshot(instruction);
  }
  const std::vector<int>& ranks_of(const Instruction& transfer) const {
    return program.streams[transfer.stream].ranks;
  }
  /// How many ranks the transfer spans along each axis of a view. Nothing unless they are a block
  /// of the mesh, of the kind that cuts each axis evenly, or one rank of each of such blocks.
  const std::optional<PerAxis<AxisSpan>>& extents(const Instruction& transfer,
                                                  MeshView view) const {
    return extents_[transfer.stream][view];
  }
  /// Whether it spans these axes wholly, and no other.
  bool runs_along(const Instruction& transfer, MeshAxes axes) const;
  /// How the ranks along the axes divide the elements: within nodes, and then across them.
  std::array<ShardingLevel, 2> levels(MeshAxes axes, Range elements) const;
  /// Whether the collective is one of those two, from `whole` to `part` or back.
  bool is_level(const Instruction& collective, MeshAxes axes, Range elements) const;

  /// `instruction` is the one at fault, or -1 where the fault is that one is missing.
  template <class... Args>
  [[noreturn]] void reject(int instruction, fmt::format_string<Args...> message,
                           Args&&... args) const {
    fail("internal error: the program of rank {} is unsound: {}{}", program.rank,
         instruction < 0 ? "" : program.describe(instruction) + " ",
         fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  std::vector<int> block_ranks_;                                    // within this rank's pipeline
  std::vector<PerView<std::optional<PerAxis<AxisSpan>>>> extents_;  // by stream
};

using sennit::is;

/// Null unless the instruction launches a kernel.
inline const Op* op_of(const Instruction& instruction) {
  const auto* launch = std::get_if<Launch>(&instruction.action);
  return launch != nullptr ? launch->op : nullptr;
}

inline bool is(const Instruction& instruction, const Op& op) { return op_of(instruction) == &op; }

inline bool is_update(const Instruction& instruction) {
  return op_of(instruction) != nullptr && op_of(instruction)->kind == Op::Kind::update;
}

/// Whether an update goes without the norm, as it may in a step that guesses that.
inline bool is_early(const Instruction& update) {
  return update.runs_if == kIfGuessing && update.operands[UpdateOperands::kSumSquares].buffer < 0;
}

/// All false unless the instruction is a transfer.
inline TransferTraits transfer_of(const Instruction& instruction) {
  const auto* transfer = std::get_if<Transfer>(&instruction.action);
  return transfer != nullptr ? traits_of(*transfer) : TransferTraits{};
}

inline bool is_copy(const Instruction& instruction) {
  return std::holds_alternative<Copy>(instruction.action);
}

inline bool is_link(const Instruction& instruction) {
  return std::holds_alternative<Transfer>(instruction.action) &&
         !transfer_of(instruction).is_collective;
}

/// Whether the instruction is a step of a block's routine.
inline bool is_step(const Instruction& instruction) {
  return instruction.origin.block >= 0 && !is_link(instruction);
}

inline const Attributes& attributes_of(const Instruction& kernel) {
  return std::get<Launch>(kernel.action).attributes;
}

/// Whether it is a test's, which overwrites a dead buffer with NaN.
inline bool is_poison(const Instruction& instruction) {
  return is(instruction, ops::fill) && std::isnan(attributes_of(instruction).get<double>("value"));
}

inline bool learns(const Subject& subject, const GroupState& state) {
  return subject.compiler.purpose == Purpose::train &&
         !subject.compiler.groups.all[state.group].is_frozen();
}

/// Whether it is the first kernel of its group's rule.
inline bool takes_gradients(const Subject& subject, const Instruction& instruction) {
  if (!is_update(instruction)) return false;
  const int group = subject.group_of(instruction.operands[UpdateOperands::kGradients]);
  const UpdateRule* rule = group < 0 ? nullptr : subject.compiler.groups.all[group].rule;
  return rule != nullptr &&
         is(instruction, rule->matrix_step ? rule->matrix_step->direction : rule->kernel);
}

inline bool contains(Range outer, Range inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

/// The rank keeps the groups that it uses, and has the shards and the owned elements that follow
/// from their placements.
void check_ownership(const Subject& subject);

/// Indices are in range, operands lie within buffers and buffers within arenas, state shares its
/// bytes with nothing, each transfer's operands fit its process group, and a move keeps elements in
/// place.
void check_form(const Subject& subject);

/// Conflicting accesses are ordered, within an iteration and from one to the next, and so are the
/// host's. Under NCCL no receive starts ahead of its place, and a matmul leaves SMs only to
/// transfers that can be running.
void check_order(const Subject& subject);

// What is left holds for any order that the waits allow if it holds for the program's own. It is
// shown for an iteration that may assume nothing of the one before, and so for every iteration.
// A program with early updates is checked for each guess, without what it would then leave out.

/// Whatever is read has been written, and is still there.
void check_memory(const Subject& subject);

/// Checks each collective of int8 codes, and returns the program with exact ones in their places,
/// which is what the remaining checks see. Nothing if there is none.
std::optional<Program> without_compression(const Subject& subject);

/// Each step of each of the rank's routines runs once for each micro-batch, on the right values.
void check_routines(const Subject& subject);

/// Routines read whole and current weights, and each learning element is updated once and is back
/// in its own buffer at the end.
void check_weights(const Subject& subject);

/// Under a rule on whole matrices, each direction becomes part of its own matrix, is transformed
/// with all of that, and comes back to its place before it changes a weight.
void check_matrices(const Subject& subject);

/// The norm and the updates see every term of every gradient once.
void check_gradients(const Subject& subject);

/// The totals count each owned element once, and are summed over all ranks before they are used.
void check_totals(const Subject& subject);

/// The snapshot comes last, and writes what the rank owns: all of it, once, and in order.
void check_snapshot(const Subject& subject);

}  // namespace sennit::verifier

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/box.h"
#include "core/mesh.h"
#include "core/phase.h"
#include "core/transfer.h"
#include "graph/routine.h"

namespace sennit {

enum class Role : std::uint8_t {
  // State, which lasts from step to step and is the same memory in all of a rank's programs.
  weights,
  gradients,
  optimizer,
  io,  ///< the batch, constants and the step's totals
  // Memory that lives within a step, and is reused.
  window,  ///< gathered weights and unreduced gradients
  activations,
  staging,  ///< tiles on their way between tiers
};

struct Buffer {
  Role role = Role::activations;
  std::int64_t bytes = 0;
  Tier tier = Tier::device;
  /// For a parameter group's weights, gradients or optimizer state: which, and from which element.
  int group = -1;
  std::int64_t first_element = 0;
  /// Staging buffers take turns in places that nothing else uses. This is the first in its place.
  int place = -1;
  std::int64_t offset = 0;  ///< in its tier's arena, once memory is planned

  bool is_state() const { return role < Role::window; }
};

/// A view of a buffer. One that is left out has none.
struct Operand {
  int buffer = -1;
  View view;
  Access access = Access::read;
  int alias_id = 0;  ///< tells apart the values that take turns in the same bytes of one buffer

  Operand as(Access other) const { return {buffer, view, other, alias_id}; }
};

/// A kernel. The instruction's operands are its inputs and then its outputs.
struct Launch {
  const Op* op = nullptr;
  int inputs = 0;
  Attributes attributes;
  bool has_dead_rows = false;  ///< which hold anything, as those of experts may
};

/// From the first operand to the second, which may lie in another tier.
struct Copy {};

/// Hands fp32 values that the host can address, the first operand, to storage. Each other operand
/// is bf16 values within it, which are widened first, as `take_snapshot` explains.
struct Write {};

/// A whole routine, with an operand for each slot of its frame. Linking cuts it into its steps.
struct Call {
  const Routine* routine = nullptr;
  std::int64_t first_row = 0;  ///< the micro-batch's first token within the global batch
};

/// Does nothing, but keeps its operands' buffers alive, so that a transfer has time to overlap.
/// Linking removes it.
struct Hold {};

/// What an instruction is part of, where that applies.
struct Origin {
  int block = -1, micro_batch = -1;
  Phase phase = Phase::forward;
  int group = -1;
  std::string_view line;

  bool same_routine(const Origin& other) const {
    return block == other.block && micro_batch == other.micro_batch && phase == other.phase &&
           group == other.group;
  }
};

/// Where one operand of an exchange goes to, if it is read, or else comes from. Both ends also say
/// what it is, so that they can be held to each other.
struct Route {
  int peer = 0;  ///< an index into the stream's ranks
  int parameter = 0;
  /// Of the parameter's elements, when the parts of its tensor ranks lie end to end.
  std::int64_t first = 0;
};

/// A step may guess that its gradients will be finite and unclipped, and make updates early.
enum class Guess : std::uint8_t { none, held, failed };
using Guesses = SmallSet<Guess>;
inline constexpr std::array kGuesses = {Guess::none, Guess::held, Guess::failed};
inline constexpr Guesses kAlways = {Guess::none, Guess::held, Guess::failed};
inline constexpr Guesses kIfGuessing = {Guess::held, Guess::failed};
inline constexpr Guesses kUnlessHeld = {Guess::none, Guess::failed};

struct Instruction {
  /// A transfer is among the ranks of the stream, and moves whole rows, padding included. A
  /// collective has a source and a destination; a send and a receive have one operand.
  /// Between its two, an all-to-all may have the counts of the rows that it sends and receives.
  /// An exchange has any number, each with a route.
  std::variant<Launch, Transfer, Copy, Write, Call, Hold> action;
  std::vector<Operand> operands;
  int stream = 0;
  Origin origin;
  /// Instructions of other streams that have to end first. An index that is not below this
  /// instruction's own means that instruction in the iteration before.
  std::vector<int> waits;
  /// It also waits for the compute stream to reach its place in the program.
  bool paced = false;
  /// In other steps it does nothing, but keeps its place and its waits.
  Guesses runs_if = kAlways;
  std::vector<Route> routes = {};
  /// Of a routine's collective: which one it is, so that none can meet another of the same size.
  int serial = 0;
};

inline bool is(const Instruction& instruction, Transfer transfer) {
  const auto* own = std::get_if<Transfer>(&instruction.action);
  return own != nullptr && *own == transfer;
}

/// Of a copy, or of a transfer: the whole, where the ranks have parts. Of an exchange, the more of
/// what it sends to other ranks and what it receives from them, given the rank's own index.
std::int64_t moved_bytes(const Instruction& instruction, int self);

/// Such as "block 3, B of micro-batch 1, llama.py:31". Empty if the instruction is part of nothing.
std::string describe(const Origin& origin);

/// The kernel, the transfer, or else the kind of action.
std::string_view name_of(const Instruction& instruction);

/// The most thread blocks (CTAs), and so SMs, that NCCL may use for a channel. Sixteen drive a
/// node's links or eight network adapters, four drive one adapter, and one sums a few numbers.
inline constexpr int kCollectiveCtas = 16, kLinkCtas = 4, kTotalsCtas = 1;

/// A stream and its communicator. A link of the pipeline runs from its first rank to its second.
struct Channel {
  std::string name;
  std::vector<int> ranks;
  int max_ctas = kCollectiveCtas;

  int index_of(int rank) const {
    return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  }
  friend auto operator<=>(const Channel&, const Channel&) = default;
};

/// The channel of a rank's process group along some axes of the mesh.
Channel channel_along(const Mesh& mesh, int rank, MeshAxes axes);

/// Every routine's kernels run on this stream. It has no ranks, and nor have those of the snapshot
/// and of offload. A kernel whose operands lie in the host tier runs on the host's cores.
inline constexpr int kComputeStream = 0;

/// The stream of the kernels that run beside the routines, on the device or on the host.
inline Channel side_kernels(Tier tier) { return {tier == Tier::device ? "side" : "host"}; }

using TierBytes = std::array<std::int64_t, kTiers>;

/// One rank's step, as the body of a loop. Each stream runs its instructions in this order.
struct Program {
  int rank = 0;
  std::vector<Channel> streams = {{"compute"}};
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  TierBytes arena_bytes{};
  std::int64_t window_bytes = 0;  ///< the most that the device's windows hold at once
  /// When this instruction has ended, the host may read the totals and write the next batch.
  int result = -1;
  /// The streams of the snapshot's writes and of its copies, which may be one, if there is a
  /// snapshot. Their instructions end the program, and run only after a step that is saved.
  int snapshot_stream = -1, snapshot_copy_stream = -1;

  int add(Buffer buffer);
  int stream(const Channel& channel);
  bool is_in_snapshot(const Instruction& instruction) const {
    return instruction.stream == snapshot_stream || instruction.stream == snapshot_copy_stream;
  }
  /// The bytes of its tier's arena that an operand may touch.
  Range addresses(const Operand& operand) const;
  /// Such as "#412 linear (block 3, B of micro-batch 1, llama.py:31)".
  std::string describe(int instruction) const;
};

/// `count` elements in one row, from the buffer's element `first`.
Operand flat(int buffer, DType dtype, std::int64_t first, std::int64_t count, Access access);

/// Whether a step has to know how its guess came out before it can issue the instruction.
inline bool awaits_norm(const Instruction& instruction) {
  return instruction.runs_if.contains(Guess::held) != instruction.runs_if.contains(Guess::failed);
}

Instruction launch(const Op& op, std::vector<Operand> inputs, const std::vector<Operand>& outputs,
                   Attributes attributes = {});

}  // namespace sennit

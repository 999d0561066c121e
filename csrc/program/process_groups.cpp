#include "program/process_groups.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace sennit {
namespace {

/// From NCCL 2.28's source. A CTA has a connection of 10 MiB for its ring and up to three for its
/// tree, or fewer and 16 MiB for NVLS. The rest is each communicator's tables, and once in a
/// process the code and the stacks of NCCL's kernels.
constexpr std::int64_t kCtaBytes = 48 * kMiB, kCommunicatorBytes = 32 * kMiB,
                       kProcessBytes = 256 * kMiB;
/// An allowance for the connections to and from one peer of an all-to-all or an exchange.
constexpr std::int64_t kPeerBytes = 24 * kMiB;
/// Over NVLink, each CTA has a connection of its own to each peer of a shift.
constexpr std::int64_t kPeerCtaBytes = 12 * kMiB;

std::int64_t widening_bytes(const RoutineStep& collective) {
  const View& terms = collective.inputs[0].view;
  const bool widens = traits_of(collective.op->transfer).sums && terms.shape.dtype == DType::bf16;
  return widens ? 2 * terms.bytes() : 0;
}

}  // namespace

void add_process_groups(const Compiler& compiler, const Program& program, ProcessGroups& groups) {
  for (const Channel& channel : program.streams) {
    if (!channel.ranks.empty()) groups.try_emplace(channel);
  }
  for (const Instruction& instruction : program.instructions) {
    const Channel& channel = program.streams[instruction.stream];
    if (is(instruction, Transfer::all_to_all)) groups[channel].all_pairs = true;
    if (!is(instruction, Transfer::exchange) || instruction.origin.block >= 0) continue;
    std::set<int>& peers = groups[channel].peers;
    peers.insert(channel.index_of(program.rank));
    for (const Route& route : instruction.routes) peers.insert(route.peer);
  }
  // An outline has no streams yet for the collectives of its routines.
  const Layout& layout = compiler.layout;
  std::map<MeshAxis, Connection*> along;
  for_each_routine(compiler.blocks, [&](const Routine& routine) {
    for (const RoutineStep& step : routine.steps) {
      if (!step.is_collective()) continue;
      Connection*& known = along[step.axis()];
      if (known == nullptr) known = &groups[channel_along(layout.mesh, program.rank, step.axis())];
      if (step.op->transfer == Transfer::all_to_all || step.op == &ops::shift)
        known->all_pairs = true;
      if (step.op == &ops::shift) known->shifts = true;
      if (!layout.widened_sums.contains(step.axis())) continue;
      known->widening_bytes = std::max(known->widening_bytes, widening_bytes(step));
    }
  });
}

std::int64_t nccl_bytes(const ProcessGroups& groups) {
  std::int64_t bytes = groups.empty() ? 0 : kProcessBytes;
  for (const auto& [channel, connection] : groups) {
    const std::int64_t members =
        connection.all_pairs ? std::ssize(channel.ranks) : std::ssize(connection.peers);
    bytes += std::max<std::int64_t>(members - 1, 0) *
             (connection.shifts ? channel.max_ctas * kPeerCtaBytes : kPeerBytes);
    bytes = checked_add(bytes + kCommunicatorBytes + channel.max_ctas * kCtaBytes,
                        connection.widening_bytes);
  }
  return bytes;
}

}  // namespace sennit

#include "program/demand.h"

#include "core/arithmetic.h"

namespace sennit {
namespace {

/// Above what was measured, with a share for the program of evaluations. The verifier holds an
/// outline of each pipeline rank.
constexpr std::int64_t kBytesLinked = 1536, kBytesOutlined = 1024;

}  // namespace

std::int64_t Demand::beside_arenas() const { return checked_add(program, checkpoints); }

TierBytes Demand::total() const {
  TierBytes bytes = arenas;
  std::int64_t& host = bytes[static_cast<int>(Tier::host)];
  host = checked_add(host, beside_arenas());
  return bytes;
}

Demand demand_of(const State& state, const CheckpointConfig& checkpoint) {
  Demand demand;
  for (const Buffer& buffer : state.buffers) {
    std::int64_t& sum = demand.arenas[static_cast<int>(buffer.tier)];
    sum = checked_add(sum, buffer.bytes);
  }
  if (!checkpoint.memory) return demand;
  // Shared memory holds the last step while the next is written.
  for (const Segment& segment : state.saved()) {
    demand.checkpoints += 2 * size_of(DType::f32) * segment.home->owned[segment.member].size();
  }
  return demand;
}

Demand demand_of(const Compiler& compiler, const Program& outline,
                 const CheckpointConfig& checkpoint) {
  const Mesh& mesh = compiler.layout.mesh;
  Demand demand = demand_of(compiler.state(mesh.locate(outline.rank).pipeline), checkpoint);
  demand.arenas = outline.arena_bytes;
  for (const Instruction& instruction : outline.instructions) {
    const auto* call = std::get_if<Call>(&instruction.action);
    demand.program += kBytesLinked * (call != nullptr ? std::ssize(call->routine->steps) : 1) +
                      kBytesOutlined * mesh.pipeline;
  }
  return demand;
}

}  // namespace sennit

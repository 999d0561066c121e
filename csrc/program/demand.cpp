#include "program/demand.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "program/gpu_workspace.h"
#include "program/process_groups.h"

namespace sennit {
namespace {

/// Above what was measured, with a share for the program of evaluations. The verifier holds an
/// outline of each pipeline rank.
constexpr std::int64_t kBytesLinked = 1536, kBytesOutlined = 1024;

/// Of an instruction of an outline, which is linked into `steps`.
std::int64_t instruction_bytes(const Compiler& compiler, std::int64_t steps) {
  return kBytesLinked * steps + kBytesOutlined * compiler.layout.mesh.size(MeshAxis::pipeline);
}

}  // namespace

TierBytes Demand::beside_arenas() const {
  return {checked_add(nccl, workspaces), checked_add(program, checkpoints + anchor), 0};
}

TierBytes Demand::total() const {
  TierBytes bytes = beside_arenas();
  for (int tier = 0; tier < kTiers; ++tier) bytes[tier] = checked_add(bytes[tier], arenas[tier]);
  return bytes;
}

Demand demand_of(const State& state, const Groups& groups, const Config& config) {
  Demand demand;
  for (const Buffer& buffer : state.buffers) {
    std::int64_t& sum = demand.arenas[static_cast<int>(buffer.tier)];
    sum = checked_add(sum, buffer.bytes);
  }
  // The shared weights, their momentum, and a change.
  for (const GroupState& group : state.groups) {
    if (config.islands.count == 1 || !group.gradients) continue;
    demand.anchor += 3 * size_of(DType::f32) * group.portion.size();
  }
  if (!config.checkpoint.memory) return demand;
  // Shared memory holds the last step while the next is written.
  for (const Segment& segment : state.saved(groups)) {
    demand.checkpoints += 2 * size_of(DType::f32) * segment.elements().size();
  }
  return demand;
}

std::int64_t workspace_bytes(const Compiler& compiler) {
  const std::optional<GpuTraits>& gpu = compiler.layout.target.gpu;
  if (!gpu) return 0;
  std::int64_t bytes = 0;
  for_each_routine(compiler.blocks, [&](const Routine& routine) {
    bytes = std::max(bytes, gpu_workspace_bytes(routine, *gpu));
  });
  return bytes;
}

std::int64_t least_program_bytes(const Compiler& compiler, int pipeline_rank) {
  std::int64_t bytes = 0;
  for (const Action& action : compiler.schedule.ranks[pipeline_rank]) {
    const Range stage = compiler.stages[action.stage];
    for (auto block = static_cast<int>(stage.begin); block < stage.end; ++block) {
      const Routine& routine = compiler.blocks[block]->routines[index_of(action.phase)];
      if (!routine.steps.empty()) bytes += instruction_bytes(compiler, std::ssize(routine.steps));
    }
  }
  return bytes;
}

Demand demand_of(const Compiler& compiler, const Program& outline, const Config& config) {
  const Mesh& mesh = compiler.layout.mesh;
  Demand demand = demand_of(compiler.state(mesh.index(outline.rank, MeshAxis::pipeline)),
                            compiler.groups, config);
  demand.arenas = outline.arena_bytes;
  demand.workspaces = workspace_bytes(compiler);
  for (const Instruction& instruction : outline.instructions) {
    const auto* call = std::get_if<Call>(&instruction.action);
    demand.program +=
        instruction_bytes(compiler, call != nullptr ? std::ssize(call->routine->steps) : 1);
  }
  if (compiler.layout.target.uses_nccl) {
    ProcessGroups groups;
    add_process_groups(compiler, outline, groups);
    demand.nccl = nccl_bytes(groups);
  }
  return demand;
}

}  // namespace sennit

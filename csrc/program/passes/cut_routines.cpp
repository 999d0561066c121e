// Replaces each call by its routine's steps, on the buffers that the call supplies:
//
//     call F of block 1    ->    norm, all_gather on tensor, linear, ..., reduce_scatter on tensor

#include <span>
#include <utility>

#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

/// A routine serves every equal block and every micro-batch, and dropout has to tell them apart.
Attributes locate(const RoutineStep& step, const Instruction& call) {
  const Attributes& attributes = step.attributes;
  if (!step.op->is_random) return attributes;
  constexpr std::int64_t kSitesPerBlock = 1 << 20;
  return attributes.with("site", attributes.get("site") + call.origin.block * kSitesPerBlock)
      .with("first_row", attributes.get("first_row") + std::get<Call>(call.action).first_row);
}

Instruction instantiate(const RoutineStep& step, const Instruction& call) {
  Instruction instruction{.origin = call.origin};
  instruction.origin.line = step.line;
  instruction.operands.reserve(step.inputs.size() + step.outputs.size());
  for (const auto* references : {&step.inputs, &step.outputs}) {
    for (const Reference& reference : *references) {
      Operand& operand = instruction.operands.emplace_back();
      if (reference.slot < 0) continue;
      const Operand& supplied = call.operands[reference.slot];
      operand = {supplied.buffer, reference.view, reference.access, reference.alias_id};
      operand.view.offset += supplied.view.offset;
    }
  }
  if (step.is_collective()) {
    instruction.action = step.op->transfer;
    instruction.serial = step.attributes.get<int>("serial");
  } else {
    instruction.action =
        Launch{step.op, static_cast<int>(step.inputs.size()), locate(step, call), step.load < 1};
  }
  return instruction;
}

/// Those of a shift's two operands.
std::vector<Route> routes_of(const RoutineStep& shift, const Mesh& mesh, int rank) {
  const int ranks = mesh.size(shift.axis()), self = mesh.index(rank, shift.axis());
  const int distance = shift.attributes.get<int>("distance");
  return {{(self + distance) % ranks}, {(self - distance + ranks) % ranks}};
}

/// Gives beta 0 to the matmuls that begin a gradient's sum. `steps` are those of the call.
void overwrite_gradients(const Instruction& call, std::span<Instruction> steps) {
  const std::vector<Routine::Need>& frame = std::get<Call>(call.action).routine->frame;
  for (std::size_t slot = 0; slot < frame.size(); ++slot) {
    if (call.operands[slot].access != Access::write) continue;
    Instruction& matmul = steps[frame[slot].setter];
    Attributes& attributes = std::get<Launch>(matmul.action).attributes;
    attributes = attributes.with("accumulate", false);
    matmul.operands.back().access = Access::write;
  }
}

}  // namespace

void cut_routines(Program& program, const Mesh& mesh) {
  PerAxis<int> streams(-1);
  const auto stream_along = [&](MeshAxis axis) {
    if (streams[axis] < 0) streams[axis] = program.stream(channel_along(mesh, program.rank, axis));
    return streams[axis];
  };
  std::vector<Instruction>& linked = program.instructions;
  for (Instruction& instruction : std::exchange(linked, {})) {
    if (const auto* call = std::get_if<Call>(&instruction.action)) {
      for (const RoutineStep& step : call->routine->steps) {
        linked.push_back(instantiate(step, instruction));
        if (step.is_collective()) linked.back().stream = stream_along(step.axis());
        if (step.op == &ops::shift) linked.back().routes = routes_of(step, mesh, program.rank);
      }
      overwrite_gradients(instruction, std::span(linked).last(call->routine->steps.size()));
    } else if (!std::holds_alternative<Hold>(instruction.action)) {
      // The totals reach the host by the compute stream's one copy into the host's state.
      if (instruction.stream == kComputeStream &&
          std::holds_alternative<Copy>(instruction.action)) {
        const Buffer& to = program.buffers[instruction.operands[1].buffer];
        if (to.tier == Tier::host && to.is_state())
          program.result = static_cast<int>(linked.size());
      }
      linked.push_back(std::move(instruction));
    }
  }
}

}  // namespace sennit::passes

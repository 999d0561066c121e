#include "fixture.h"

#include "program/passes/passes.h"
#include "program/verifier/verifier.h"

namespace sennit::test {
namespace {

Layout layout_of(const Job& job, const Model& model) {
  Layout layout = resolve_layout(model, job.config(), job.ranks(), job.target, job.table);
  layout.tiers.first_spilled = job.first_spilled;
  layout.tiers.tile_bytes = job.tile_bytes;
  return layout;
}

}  // namespace

Config Job::config() const {
  return {.run = run,
          .data = {.seq_len = seq_len, .document_mask = document_mask},
          .train = {.global_batch = data * micro_batch * micro_batches,
                    .micro_batch = micro_batch,
                    .recompute = recompute},
          .optimizer = optimizer,
          .parallel = parallel,
          .offload = offload};
}

Model Job::model() const {
  Model made = trace(shape);
  freeze(made, frozen);
  return made;
}

Compiled::Compiled(Job job_)
    : job(std::move(job_)), model(job.model()), layout(layout_of(job, model)) {}

const Compiler& Compiled::column(int data, int tensor) {
  const Mesh& mesh = layout.mesh;
  return compiler_of(mesh.rank_at(mesh.rank_at(0, kTokenAxes, data), MeshAxis::tensor, tensor));
}

const Compiler& Compiled::compiler_of(int rank) {
  const int column = layout.mesh.index(rank, kStageAxes);
  return columns_.try_emplace(column, model, layout, job.optimizer, job.purpose, rank)
      .first->second;
}

Program Compiled::link(int rank) {
  return compiler_of(rank).link(layout.mesh.index(rank, MeshAxis::pipeline), job.poison);
}

std::vector<Program> Compiled::link_all() {
  std::vector<Program> programs;
  programs.reserve(job.ranks());
  for (int rank = 0; rank < job.ranks(); ++rank) programs.push_back(link(rank));
  return programs;
}

Filter kernel(std::string_view name) {
  return [name](const Instruction& instruction) {
    const auto* launch = std::get_if<Launch>(&instruction.action);
    return launch != nullptr && launch->op->name == name;
  };
}

Filter transfer(const Program& program, Transfer kind, std::string_view channel) {
  return [&program, kind, channel](const Instruction& instruction) {
    const auto* own = std::get_if<Transfer>(&instruction.action);
    return own != nullptr && *own == kind &&
           program.streams[instruction.stream].name.starts_with(channel);
  };
}

std::vector<int> select(const Program& program, const Filter& filter) {
  std::vector<int> found;
  for (int index = 0; index < program.instructions.size(); ++index) {
    if (filter(program.instructions[index])) found.push_back(index);
  }
  return found;
}

Filter matmuls_of(const Origin& call) {
  return [call](const Instruction& it) {
    const auto* launch = std::get_if<Launch>(&it.action);
    return launch != nullptr && launch->op->name.starts_with("linear") &&
           it.origin.block == call.block && it.origin.micro_batch == call.micro_batch &&
           it.origin.phase == call.phase;
  };
}

Program without(Program program, int index) {
  program.instructions.erase(program.instructions.begin() + index);
  if (index <= program.result) --program.result;
  passes::derive_waits(program);
  return program;
}

Program doubling(Program program, int index) {
  const Instruction twin = program.instructions[index];
  program.instructions.insert(program.instructions.begin() + index, twin);
  if (index <= program.result) ++program.result;
  passes::derive_waits(program);
  return program;
}

Program swapping(Program program, int first, int second) {
  std::swap(program.instructions[first], program.instructions[second]);
  passes::derive_waits(program);
  return program;
}

std::string fault_of(Compiled& compiled, const Program& program) {
  try {
    verify_rank(compiled.compiler_of(program.rank), program);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace sennit::test

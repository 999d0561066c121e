#include "fixture.h"

namespace sennit::test {

Config Job::config() const {
  return {.data = {.seq_len = seq_len},
          .train = {.global_batch = data * micro_batch * micro_batches,
                    .micro_batch = micro_batch,
                    .recompute = recompute},
          .parallel = parallel};
}

Model Job::model() const {
  Model made = trace(shape);
  freeze(made, frozen);
  return made;
}

Compiled::Compiled(Job job_)
    : job(std::move(job_)),
      model(job.model()),
      layout(resolve_layout(model, job.config(), job.ranks(), job.target, job.table)) {}

const Compiler& Compiled::column(int data, int tensor) {
  return columns_
      .try_emplace({data, tensor}, model, layout, OptimizerConfig{}, job.purpose, data, tensor)
      .first->second;
}

const Compiler& Compiled::compiler_of(int rank) {
  const Coordinates at = layout.mesh.locate(rank);
  return column(at.data, at.tensor);
}

Program Compiled::link(int rank) {
  return compiler_of(rank).link(layout.mesh.locate(rank).pipeline, job.poison);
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
    return launch != nullptr && launch->kernel == name;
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

}  // namespace sennit::test

#include "program/verifier/verifier.h"

#include <algorithm>

#include "program/verifier/checks.h"

namespace sennit {
namespace verifier {

Subject::Subject(const Compiler& compiler, const Program& program)
    : compiler(compiler),
      program(program),
      at(compiler.layout.mesh.locate(program.rank)),
      state(compiler.state(at.pipeline)) {
  for (int stage = 0; stage < compiler.stages.size(); ++stage) {
    runs_block.resize(compiler.stages[stage].end, compiler.schedule.owners[stage] == at.pipeline);
  }
}

Range Subject::elements_of(const Operand& operand) const {
  const View& view = operand.view;
  const std::int64_t first =
      buffer_of(operand).first_element + view.offset / size_of(view.shape.dtype);
  return {first, first + view.shape.rows * view.stride};
}

bool Subject::is_team(const std::vector<int>& ranks, int Coordinates::*axis, int count,
                      int step) const {
  if (ranks.size() != count) return false;
  const int span = count * step;
  Coordinates member = at;
  member.*axis = at.*axis / span * span + at.*axis % step;
  return std::all_of(ranks.begin(), ranks.end(), [&](int rank) {
    const Mesh& mesh = compiler.layout.mesh;
    const bool fits = rank == mesh.rank_at(member) && mesh.locate(rank).*axis == member.*axis;
    member.*axis += step;
    return fits;
  });
}

}  // namespace verifier

void verify_rank(const Compiler& compiler, const Program& program) {
  const verifier::Subject subject(compiler, program);
  expect(compiler.layout.mesh.rank_at(compiler.coordinates(subject.at.pipeline)) == program.rank,
         "a program is verified against the compiler that made it");
  verifier::check_form(subject);
  verifier::check_order(subject);
  verifier::check_memory(subject);
  verifier::check_routines(subject);
  verifier::check_weights(subject);
  verifier::check_gradients(subject);
  verifier::check_totals(subject);
  verifier::check_snapshot(subject);
}

}  // namespace sennit

#include "program/verifier/verifier.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "program/verifier/checks.h"

namespace sennit {
namespace verifier {
namespace {

/// Nothing unless the ranks are in order, and are every combination of their places on the axes,
/// which on each axis are evenly spaced and fill an aligned stretch of it.
std::optional<PerAxis<AxisSpan>> extents_of(const Mesh& mesh, MeshView view,
                                            const std::vector<int>& ranks) {
  if (ranks.empty() || std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end() ||
      ranks.front() < 0 || ranks.back() >= mesh.size()) {
    return std::nullopt;
  }
  PerAxis<AxisSpan> extents;
  std::size_t combinations = 1;
  for (const MeshAxis axis : kMeshAxes) {
    if (!axes_of(view).contains(axis)) continue;
    const int first = mesh.index(ranks.front(), axis), last = mesh.index(ranks.back(), axis);
    int step = 0;
    for (const int rank : ranks) {
      const int index = mesh.index(rank, axis);
      if (index < first || index > last) return std::nullopt;
      step = std::gcd(step, index - first);
    }
    if (step == 0) continue;
    const int stretch = last - first + step;
    if (first % stretch >= step || mesh.size(axis) % stretch != 0) return std::nullopt;
    extents[axis] = {stretch / step, step};
    combinations *= extents[axis].count;
  }
  return combinations == ranks.size() ? std::optional(extents) : std::nullopt;
}

void check_meanings(const Subject& subject) {
  check_routines(subject);
  check_weights(subject);
  check_matrices(subject);
  check_gradients(subject);
  check_totals(subject);
  check_snapshot(subject);
}

void check_values(const Subject& subject) {
  check_memory(subject);
  const std::optional<Program> exact = without_compression(subject);
  if (!exact) return check_meanings(subject);
  check_meanings({subject.compiler, subject.state, *exact, subject.guess});
}

/// What does not run is left blank, so that the others keep their numbers.
Program as_run_under(Program program, Guess guess) {
  for (Instruction& instruction : program.instructions) {
    if (!instruction.runs_if.contains(guess)) instruction = {Hold{}};
  }
  return program;
}

}  // namespace

Subject::Subject(const Compiler& compiler, const State& state, const Program& program, Guess guess)
    : compiler(compiler), mesh(compiler.layout.mesh), state(state), program(program), guess(guess) {
  for (int stage = 0; stage < compiler.stages.size(); ++stage) {
    block_ranks_.resize(compiler.stages[stage].end, mesh.rank_at(program.rank, MeshAxis::pipeline,
                                                                 compiler.schedule.owners[stage]));
  }
  for (const Channel& channel : program.streams) {
    extents_.push_back({extents_of(mesh, MeshView::dense, channel.ranks),
                        extents_of(mesh, MeshView::experts, channel.ranks)});
  }
}

std::vector<int> Subject::holders_of(const ParameterGroup& group) const {
  std::set<int> ranks;
  for (const int block : group.blocks) ranks.insert(block_ranks_[block]);
  return {ranks.begin(), ranks.end()};
}

Range Subject::elements_of(const Operand& operand) const {
  const View& view = operand.view;
  const std::int64_t first =
      buffer_of(operand).first_element + view.offset / size_of(view.shape.dtype);
  return {first, first + view.shape.rows * view.stride};
}

bool Subject::runs_along(const Instruction& transfer, MeshAxes axes) const {
  const std::optional<PerAxis<AxisSpan>>& extents = this->extents(transfer, view_of(axes));
  return extents && std::ranges::all_of(kMeshAxes, [&](MeshAxis axis) {
           return (*extents)[axis].count == (axes.contains(axis) ? mesh.size(axis) : 1);
         });
}

std::array<ShardingLevel, 2> Subject::levels(MeshAxes axes, Range elements) const {
  const std::vector<int> all = mesh.group(program.rank, axes);
  const std::int64_t own = std::ranges::find(all, program.rank) - all.begin();
  const int within = compiler.layout.levels(axes).within;
  std::array<ShardingLevel, 2> found;
  for (std::int64_t index = 0; index < std::ssize(all); ++index) {
    if (index / within == own / within) found[0].ranks.push_back(all[index]);
    if (index % within == own % within) found[1].ranks.push_back(all[index]);
  }
  for (auto& [ranks, whole, part] : found) {
    const std::int64_t place = std::ranges::find(ranks, program.rank) - ranks.begin();
    const Range run = part_of(elements.size(), std::ssize(ranks), place);
    whole = elements;
    part = elements = {elements.begin + run.begin, elements.begin + run.end};
  }
  return found;
}

bool Subject::is_level(const Instruction& collective, MeshAxes axes, Range elements) const {
  Range larger = elements_of(collective.operands[0]), smaller = elements_of(collective.operands[1]);
  if (transfer_of(collective).gathers) std::swap(larger, smaller);
  return std::ranges::any_of(levels(axes, elements), [&](const ShardingLevel& level) {
    return level.ranks == ranks_of(collective) && level.whole == larger && level.part == smaller;
  });
}

}  // namespace verifier

void verify_rank(const Compiler& compiler, const State& state, const Program& program) {
  const int pipeline_rank = compiler.layout.mesh.index(program.rank, MeshAxis::pipeline);
  expect(compiler.rank_at(pipeline_rank) == program.rank,
         "a program is verified against the compiler that made it");
  const verifier::Subject subject(compiler, state, program);
  verifier::check_ownership(subject);
  verifier::check_form(subject);
  verifier::check_order(subject);
  const auto always_runs = [](const Instruction& it) { return it.runs_if == kAlways; };
  if (std::ranges::all_of(program.instructions, always_runs))
    return verifier::check_values(subject);
  for (const Guess guess : kGuesses) {
    const Program as_run = verifier::as_run_under(program, guess);
    verifier::check_values({compiler, state, as_run, guess});
  }
}

void verify_rank(const Compiler& compiler, const Program& program) {
  const int pipeline_rank = compiler.layout.mesh.index(program.rank, MeshAxis::pipeline);
  verify_rank(compiler, compiler.state(pipeline_rank), program);
}

}  // namespace sennit

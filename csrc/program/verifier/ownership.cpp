// Works out, from the placements alone, which elements a rank has to update, count and save. The
// other checks then rely on what the rank's state says of that.

#include <algorithm>

#include "program/verifier/checks.h"

namespace sennit::verifier {
namespace {

/// The ranks along `axes` cut `elements` into runs, in the order of their numbers.
Range own_run(const Subject& subject, MeshAxes axes, Range elements) {
  const std::vector<int> ranks = subject.mesh.group(subject.program.rank, axes);
  const auto own = std::ranges::find(ranks, subject.program.rank) - ranks.begin();
  const Range run = part_of(elements.size(), std::ssize(ranks), own);
  return {elements.begin + run.begin, elements.begin + run.end};
}

/// Whether the rank is the lowest of those that have the member's elements, apart from the ranks
/// along `dividing`, which share them out.
bool has_first_copy(const Subject& subject, const ParameterGroup& group, const Member& member,
                    MeshAxes dividing) {
  const Parameter& parameter = subject.compiler.model.parameters[member.parameter];
  const int rank = subject.program.rank;
  const MeshAxes others = axes_of(group.view).without(dividing).without(MeshAxis::pipeline);
  for (const MeshAxis axis : kMeshAxes) {
    const int index = subject.mesh.index(rank, axis);
    if (!others.contains(axis) || index == 0) continue;
    const MeshPlace before =
        subject.compiler.layout.place_of(subject.mesh.rank_at(rank, axis, index - 1));
    if (before.box(parameter.shape(), member.placements) == member.box) return false;
  }
  return subject.holders_of(group).front() == rank;
}

void check_group(const Subject& subject, const GroupState& state) {
  const ParameterGroup& group = subject.compiler.groups.all[state.group];
  const MeshAxes dividing = group.sharded_over.with(group.replicated_over);
  const Range shard = subject.levels(group.sharded_over, group.elements()).back().part;
  if (state.shard != shard) {
    subject.reject(-1, "it has the wrong shard of parameter group {}", state.group);
  }
  const Range portion = own_run(subject, group.replicated_over, shard);
  if (state.portion != portion) {
    subject.reject(-1, "it saves and loads the wrong part of parameter group {}", state.group);
  }
  for (std::size_t i = 0; i < group.members.size(); ++i) {
    const Member& member = group.members[i];
    const std::string& name = subject.compiler.model.parameters[member.parameter].name;
    for (const MeshAxis axis : kMeshAxes) {
      if (!dividing.contains(axis) || member.placements[axis].parts == 1) continue;
      subject.reject(-1,
                     "{} is shared out along the axis '{}', whose ranks have different parts of it",
                     name, name_of(axis));
    }
    const Range owned = has_first_copy(subject, group, member, dividing)
                            ? intersect(member.elements, portion)
                            : Range{};
    if (state.owned[i] != owned && !(state.owned[i].empty() && owned.empty())) {
      subject.reject(-1, "it owns the wrong elements of {}", name);
    }
  }
}

}  // namespace

void check_ownership(const Subject& subject) {
  const std::vector<ParameterGroup>& groups = subject.compiler.groups.all;
  for (int index = 0; index < groups.size(); ++index) {
    const bool is_used = std::ranges::any_of(groups[index].blocks,
                                             [&](int block) { return subject.runs_block(block); });
    const GroupState* state = subject.state.find(index);
    if (is_used != (state != nullptr)) {
      subject.reject(-1, "it should {}keep parameter group {}", is_used ? "" : "not ", index);
    }
    if (is_used) check_group(subject, *state);
  }
}

}  // namespace sennit::verifier

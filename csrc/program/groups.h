#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "core/box.h"
#include "program/layout.h"
#include "program/state_slots.h"

namespace sennit {

using CompiledBlocks = std::vector<std::shared_ptr<const CompiledBlock>>;

/// Calls `visit` for each routine of the blocks. Equal blocks share theirs, which are visited once.
template <class Visit>
void for_each_routine(const CompiledBlocks& blocks, const Visit& visit) {
  std::set<const CompiledBlock*> seen;
  for (const auto& block : blocks) {
    if (!seen.insert(block.get()).second) continue;
    for (const Routine& routine : block->routines) visit(routine);
  }
}

/// One tensor rank's part of a parameter, which lies row after row within its group.
struct Member {
  int parameter = 0;
  Placements placements;
  Box box;         ///< of the logical parameter
  Range elements;  ///< of the group
  bool is_saved = true;
};

/// Parameters that are stored, gathered, reduced and updated as one flat array, like FSDP's flat
/// parameter: those of a block that have one update rule and one view of the mesh, or one that
/// several blocks use.
struct ParameterGroup {
  std::vector<Member> members;
  std::vector<int> blocks;
  const UpdateRule* rule = nullptr;  ///< null if the parameters are frozen
  MeshView view = MeshView::dense;
  /// The ranks that have all of the group's members alike. Along the first axes they divide its
  /// elements, and reduce-scatter its gradients. Along the others they repeat, and all-reduce.
  MeshAxes sharded_over, replicated_over;
  std::vector<StateSlot> slots;
  /// Padded, so that its shards are equal, and so that copies of an element have the same place on
  /// every tensor rank. The order of a sum over data ranks depends on that place, and so its bits.
  std::int64_t size = 0;

  bool is_frozen() const { return rule == nullptr; }
  /// Whether routines read a narrower copy of the weights that are updated.
  bool narrows() const { return !slots.front().is_saved; }
  Range elements() const { return {0, size}; }
};

struct Groups {
  /// Where a parameter begins.
  struct Position {
    int group = 0;
    std::int64_t offset = 0;
  };

  std::vector<ParameterGroup> all;       ///< in the order of their first use
  std::vector<Position> positions;       ///< by parameter
  std::vector<const UpdateRule*> rules;  ///< those of the groups, each once, and the average's
  std::vector<Betas> betas;              ///< the optimizer's, and any others of `optimizer.groups`

  /// The rules' scalars lie end to end in the batch's header. A rule has them for each of `betas`.
  Range scalars_of(const UpdateRule& rule) const;
};

/// `rules` are those of the parameters.
Groups group_parameters(const Model& model, const std::vector<const UpdateRule*>& rules,
                        const CompiledBlocks& blocks, const Layout& layout,
                        const OptimizerConfig& optimizer, const MeshPlace& place);

}  // namespace sennit

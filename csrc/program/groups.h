#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/box.h"
#include "graph/compile_blocks.h"

namespace sennit {

using CompiledBlocks = std::vector<std::shared_ptr<const CompiledBlock>>;

/// One tensor rank's part of a parameter, which lies row after row within its group.
struct Member {
  int parameter = 0;
  Placement placement;
  Box box;         ///< of the logical parameter
  Range elements;  ///< of the group
};

/// Parameters that are stored, gathered, reduced and updated as one flat array: those of a block,
/// or one that several blocks use. Frozen parameters keep apart from the others.
struct ParameterGroup {
  std::vector<Member> members;
  std::vector<int> blocks;
  bool frozen = false;
  /// Padded, so that its shards are equal, and so that copies of an element have the same place on
  /// every tensor rank. The order of a sum over data ranks depends on that place, and so its bits.
  std::int64_t size = 0;
};

struct Groups {
  struct Place {
    int group = 0;
    std::int64_t offset = 0;
  };

  std::vector<ParameterGroup> all;  ///< in the order of their first use
  std::vector<Place> places;        ///< by parameter
};

Groups group_parameters(const Model& model, const CompiledBlocks& blocks, TensorAxis tensor,
                        int shards);

}  // namespace sennit

#pragma once

#include <limits>
#include <vector>

#include "program/passes/group_transfers.h"
#include "program/passes/passes.h"
#include "program/passes/window.h"

namespace sennit::passes {

/// What `gather_weights` and `reduce_gradients` share. Both work out when each parameter group is
/// resident on the device, and add instructions around those intervals, as FSDP does. Positions are
/// those of the program as it came, until `splice` puts the additions in.
class ResidencyEditor {
 public:
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

  /// What is added before one instruction, in this order.
  struct Additions {
    /// Transfers and copies that may start as soon as the instruction before has ended: the
    /// prefetch of later weights, and the reduction of finished gradients.
    std::vector<Instruction> prefetches;
    /// What has to end before a window's memory is freed for the next group.
    std::vector<Instruction> releases;
    /// What prepares that memory, such as zeros for a gradient.
    std::vector<Instruction> initializations;
  };

  ResidencyEditor(const PassContext& context, Program& program);

  /// Dense groups and experts' are sharded over different ranks, so each view has its own window.
  /// In elements: two neighbouring stages of this rank, or without a pipeline two blocks.
  std::int64_t zero_window(MeshView view) const {
    return window(view, compiler.stages.size() == 1);
  }
  /// The same, but two blocks whenever the weights are offloaded.
  std::int64_t device_window(MeshView view) const;

  /// Of the groups whose weights, or gradients, take turns in windows of so many elements.
  std::vector<Residence> residences(Slot::Kind kind, const PerView<std::int64_t>& capacities) const;
  /// The positions of the calls of its group's blocks, in order.
  std::vector<int> calls_within(const Residence& residence) const;
  /// Points the calls within the residence at `whole`.
  void bind_calls(const Residence& residence, Slot::Kind kind, const Store& whole);
  /// A buffer that lives within the step, for some of a group's elements.
  Store make_store(int group, DType dtype, Range elements, Tier tier = Tier::device);
  const ParameterGroup& group(int index) const { return compiler.groups.all[index]; }

  /// Among the ranks that shard a group, and among the replicas of this rank's shard.
  GroupTransfers among_shards(const GroupState& state);
  GroupTransfers among_replicas(const GroupState& state);
  Instruction copy(const Store& from, const Store& to, Range elements) const;

  /// The position of the last call before one, or that one if there is none.
  int call_before(int position) const;
  /// The position that follows the next call from one on, or the end.
  int after_next_call(int position) const;

  Additions& before(int position) { return added_[position]; }
  int end() const { return static_cast<int>(added_.size()) - 1; }
  void splice();

  const PassContext& context;
  const Compiler& compiler;
  const Layout& layout;
  Program& program;

 private:
  std::int64_t window(MeshView view, bool by_block) const;
  std::int64_t share_of_window(MeshView view, std::int64_t bytes) const;
  std::int64_t size_of_blocks(MeshView view, std::initializer_list<Range> ranges) const;

  std::vector<Additions> added_;
  CodePlaces code_places_;
  std::vector<std::vector<int>> calls_;  ///< by block, the positions of its calls
};

/// Binds the calls' weights, and fetches and gathers them before each residence.
void gather_weights(ResidencyEditor& editor);

/// Binds the FP8 codes that the calls within one of those residences read, and makes them.
void quantize_weights(ResidencyEditor& editor, const Residence& residence, const Store& whole);

/// Binds the calls' gradients, clears and reduces them, and adds their squares to the totals.
void reduce_gradients(ResidencyEditor& editor);

}  // namespace sennit::passes

#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "program/groups.h"
#include "program/layout.h"
#include "program/program.h"

namespace sennit {

/// A buffer that holds some of a group's elements.
struct Store {
  int buffer = -1;
  DType dtype = DType::f32;
  std::int64_t first = 0;

  explicit operator bool() const { return buffer >= 0; }
  Operand at(Range elements, Access access) const {
    return flat(buffer, dtype, elements.begin - first, elements.size(), access);
  }
};

/// What one rank keeps of a parameter group between steps.
struct GroupState {
  int group = 0;
  /// The pipeline ranks that have the group: more than one where it is tied across stages.
  std::vector<int> holders;
  /// The elements that this rank updates. Elsewhere its weights are stale until they are gathered.
  Range shard;
  /// A part of the shard. The replicas of a shard divide the work of saving and loading it.
  Range portion;
  /// By member: the elements that this rank, alone of all that have them, counts and saves.
  std::vector<Range> owned;
  std::vector<Store> stores;  ///< for each of the group's slots
  /// Those of them that routines read and add to. A frozen group has no gradients.
  Store weights, gradients;
};

/// The elements that a rank owns of one member of a group, in one of its slots.
struct Segment {
  const GroupState* state = nullptr;
  int member = 0, slot = 0;

  const Store& store() const { return state->stores[slot]; }
  Range elements() const { return state->owned[member]; }
};

/// What the host gives a step, as one buffer: this header, the model's batch columns, and then
/// each router's shares and bias.
struct BatchHeader {
  std::uint64_t dropout_key = 0;
  std::array<float, 56> scalars{};  ///< of the update rules
};

/// For the step that follows so many updates.
void write_scalars(const Groups& groups, const OptimizerConfig& optimizer, double learning_rate,
                   std::int64_t updates, BatchHeader& header);

/// Where a column begins in that buffer, for a rank's so many tokens.
std::int64_t batch_offset(const Model& model, int column, std::int64_t tokens);

/// Where a router's shares begin there, and its bias.
std::int64_t shares_offset(const Model& model, int router, std::int64_t tokens);
std::int64_t bias_offset(const Model& model, int router, std::int64_t tokens);

/// What a step gives the host, summed over all ranks. The sums of the model's metrics follow it,
/// then each router's counts, and then under QK-clip the peak of each attention head.
struct Totals {
  double sum_squares = 0;  ///< of the gradients
  double loss = 0, spare_loss = 0;
};

constexpr std::int64_t metric_offset(std::int64_t metric) {
  return std::int64_t{sizeof(Totals)} + metric * size_of(DType::f64);
}
std::int64_t counts_offset(const Model& model, int router);

/// What decoding keeps of earlier tokens for one op, and the rows that its last run would add.
struct CacheBuffers {
  int kept = -1, update = -1;
};

/// A rank's lasting memory. Each of its programs begins with these buffers.
struct State {
  std::vector<Buffer> buffers;
  std::vector<GroupState> groups;
  std::vector<int> constants;
  int batch = -1, host_batch = -1, totals = -1, host_totals = -1;
  /// Host buffers, through which a snapshot's tiles pass in turn. There are none if storage can
  /// take all that is saved from where it lives.
  std::vector<int> staging;
  /// Under QK-clip, where each block's peaks begin in the totals, and where the last block's end.
  std::vector<std::int64_t> peak_offsets;
  /// What the last block gives the host for each micro-batch, on the ranks that have that block.
  /// Unlike the others, it lasts only until another program runs.
  int output = -1;
  std::vector<std::vector<CacheBuffers>> caches;  ///< by block, on its own rank

  /// Null if the rank does not have the group.
  const GroupState* find(int group) const;
  /// In the device's totals.
  Operand sum_squares(Access access) const;
  /// What the rank's part of a checkpoint holds, end to end, in the order of the updates.
  std::vector<Segment> saved(const Groups& declared) const;
};

/// `block_ranks` is the pipeline rank of each block.
State plan_state(const Model& model, const Layout& layout, const Groups& groups,
                 const CompiledBlocks& blocks, const std::vector<int>& block_ranks, int rank);

}  // namespace sennit

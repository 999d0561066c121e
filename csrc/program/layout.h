#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "config/config.h"
#include "core/attention_route.h"
#include "core/fp8.h"
#include "core/mesh.h"
#include "graph/compile_blocks.h"
#include "program/levels.h"
#include "program/state_slots.h"
#include "schedule/schedule.h"

namespace sennit {

/// What a back end asks of the compiler.
struct Target {
  DType dtype = DType::f32;
  std::int64_t row_padding = 0;
  std::int64_t micro_batch_tokens = 2048;  ///< enough to keep it busy
  /// If not 0, an automatic micro-batch is instead the largest that fits, up to this many tokens.
  std::int64_t most_micro_batch_tokens = 0;
  std::int64_t loss_rows = 0;  ///< the most in a chunk of the logits; 0 chooses
  std::int64_t loss_row_multiple = 1;
  std::int64_t least_piece_rows = 64;  ///< with fewer, a matmul loses more than an overlap gains
  bool is_host = false;                ///< the device is the host's own cores
  /// Transfers are kernels that hold SMs while they wait, and start in the order of their issue.
  bool uses_nccl = false;
  std::optional<GpuTraits> gpu;
  int node_ranks = 0;  ///< how many neighbouring ranks share a node; 0 if all do

  bool host_reaches(Tier tier) const {
    return tier == Tier::host || (is_host && tier == Tier::device);
  }
};

/// Where state lives between its uses.
struct Tiers {
  Tier weights = Tier::device, optimizer = Tier::device, activations = Tier::device;
  /// Gradients follow the optimizer to the host. From this group on they lie on NVMe: the last
  /// groups', which are the first to be finished and the last to be wanted.
  int first_spilled = std::numeric_limits<int>::max();
  double device_share = 0, early_share = 0;
  std::int64_t tile_bytes = 0;  ///< whole pages of direct I/O, even when halved

  bool offloads() const { return std::max({weights, optimizer, activations}) != Tier::device; }
  Tier gradients(int group) const {
    if (optimizer == Tier::device) return Tier::device;
    return group < first_spilled ? Tier::host : Tier::nvme;
  }
};

/// The ranks that have the same weights of one view, and so sum their gradients.
struct HolderAxes {
  MeshAxes sharded_over, replicated_over;
};

/// Under ZeRO, context ranks divide the dense state as the shard axis does.
HolderAxes holder_axes(MeshView view, bool uses_zero);

/// The mesh with its data ranks as replicas of so many shards. Under ZeRO, experts are sharded over
/// the same ranks as dense weights are, with their tensor ranks, as far as those hold the same
/// ones.
Mesh with_shards(const Mesh& mesh, int shards, bool shards_experts);

/// How a step's work and state are shared out, with every `auto` settled.
struct Layout {
  Target target;
  Mesh mesh;
  bool sequence = false;
  MeshAxes widened_sums;  ///< along these, sums of bf16 travel as fp32
  bool experts_by_all_to_all = false;
  /// The collectives along these go in pieces, if those have at least so many of a rank's rows.
  MeshAxes overlapped;
  std::int64_t least_piece_rows = 1;
  int seq_len = 0, micro_batch = 0;
  bool document_mask = false;  ///< attention stops where the batch's positions restart
  Keep keep = Keep::all;
  Schedule schedule;
  std::vector<int> stage_layers;
  std::int64_t most_sequences = 0;  ///< of a data rank, if other steps have more than this one

  /// ZeRO 1, 2 and 3, where there is anything to shard.
  bool shards_optimizer = false, shards_gradients = false, shards_weights = false;
  std::optional<std::int64_t> window_bytes;
  Tiers tiers;

  /// ZeRO++, wherever the ranks that have the same weights lie on several nodes.
  bool has_two_levels = false, keeps_in_node = false;
  Compression compression = Compression::none;

  std::optional<Fp8Recipe> fp8;
  bool keeps_average = false;
  std::optional<double> qk_clip;

  /// As `run.precision` has it.
  std::string_view precision() const { return fp8 ? "fp8" : name_of(target.dtype); }
  /// One data rank's share of a step.
  std::int64_t sequences() const { return std::int64_t{micro_batch} * schedule.micro_batches; }
  /// The tokens that one context rank has of a sequence, of a micro-batch and of the largest step,
  /// which is what the batch's buffer holds.
  int own_length() const { return seq_len / mesh.size(MeshAxis::context); }
  std::int64_t micro_batch_tokens() const { return std::int64_t{micro_batch} * own_length(); }
  std::int64_t tokens() const { return std::max(sequences(), most_sequences) * own_length(); }

  MeshPlace place_of(int rank) const;
  HolderAxes holders(MeshView view) const { return holder_axes(view, shards_optimizer); }
  int shards(MeshView view) const { return mesh.size(holders(view).sharded_over); }
  /// Of the collectives of a parameter group. Flat ones count as within one node.
  Levels levels(MeshAxes axes) const {
    return levels_along(mesh, axes, has_two_levels ? target.node_ranks : 0);
  }
  /// The part of some elements that a rank has, where the ranks along `axes` shard them.
  Range shard_of(int rank, MeshAxes axes, Range elements) const {
    return levels(axes).own_part(elements, mesh.index(rank, axes));
  }
  StatePolicy state_policy(int group, MeshView view) const;
};

bool is_table_file(std::string_view schedule);

/// Refuses what cannot be done as asked, and names the key. `table` is the text of a schedule that
/// is a file. An automatic micro-batch is the largest that the target takes, whatever its memory.
Layout resolve_layout(const Model& model, const Config& config, int ranks, const Target& target,
                      std::string_view table = {});

/// The same layout for each smaller batch of `train.batch_schedule`. Only their schedules differ.
std::vector<Layout> smaller_batches(const Layout& layout, const Config& config);

/// Whether the micro-batch is left for `fit_micro_batch` to settle.
bool memory_sets_micro_batch(const Config& config, const Target& target);

/// The resolved layout with the largest automatic micro-batch that `fits`, or else the smallest.
/// A run and a plan both choose by this.
Layout fit_micro_batch(const Model& model, Layout layout, const Config& config,
                       const std::function<bool(const Layout&)>& fits);

}  // namespace sennit

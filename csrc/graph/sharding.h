#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/placement.h"

namespace sennit {

/// What turns a traced graph into one rank's.
struct ShardingOptions {
  MeshPlace place;
  DType dtype = DType::f32;
  int seq_len = 0;
  std::int64_t tokens = 0;  ///< of a micro-batch, on one data and context rank
  bool training = true;     ///< otherwise there is no dropout
  bool document_mask = false;
  bool experts_by_all_to_all = false;
  bool passes_to_host = false;  ///< and not to another block
};

/// How the tokens of one dispatch reach their experts' rows, as docs/kernels.md has these values.
struct Routing {
  Range tokens;  ///< of the rank's own
  ValueId places = kNone, offsets = kNone;
  // Of an all-to-all.
  ValueId rank_places = kNone, sent = kNone, received = kNone;
  double share_sent = 1;  ///< of the tokens, to any one rank
};

struct Placed {
  ValueId value = kNone;
  Placements placements;
};

/// The attributes of a collective along one axis.
Attributes along(MeshAxis axis, const MeshPlace& place);

/// What an op's sharding rule sees. The rule asks for each input in the placement that it needs,
/// and collectives appear wherever that is not the placement that the input has.
///
/// Most rules concern the tensor axis alone, and a lone `Placement` is the entry for that. On the
/// other axes a value then lies as usual: at rest if it has a row for each token, and else whole.
class Sharder {
 public:
  Sharder(const Graph& traced, const std::vector<Placements>& weights,
          const ShardingOptions& options);

  const ShardingOptions options;
  const AxisPlace tensor, context;
  Graph graph;
  std::map<std::int64_t, Routing> routings;  ///< by their traced rows

  /// Runs the node's rule.
  void shard(const Node& node);
  /// Any value of the traced graph, as it lies or in other placements.
  Placed find(ValueId traced);
  ValueId find(ValueId traced, const Placements& placements);
  Placements usual(ValueId traced, Placement on_tensor) const;

  // The rest concerns the node at hand, whose inputs and outputs go by their positions.

  const Attributes& attributes() const { return node_->attributes; }
  int inputs() const { return static_cast<int>(node_->inputs.size()); }
  /// The input's shape before the tensor ranks cut it.
  Shape logical(int input) const { return uncut_by_tensor(node_->inputs[input]); }
  Placements placements(int input) { return find(node_->inputs[input]).placements; }
  Placement placement(int input) { return placements(input)[MeshAxis::tensor]; }
  /// In the precision that the node runs in.
  ValueId input(int input, const Placements& placements);
  ValueId input(int input, Placement placement);
  ValueId input(int input, Placement placement, DType dtype);
  /// An input that lines up with a computation in `placement`: cut as that is, where it has the
  /// length to be, and otherwise whole.
  ValueId beside(int input, Placement placement);
  /// The placement nearest to the input's own that is no partial sum.
  Placement summed(int input);
  /// The placement nearest to the input's own in which each row is whole.
  Placement whole_rows(int input);

  /// Adds the node's own op, and places all of its outputs.
  void emit(std::vector<ValueId> inputs, Placement placement, const Attributes& attributes);
  void emit(std::vector<ValueId> inputs, Placement placement);
  /// Gives one of the node's outputs.
  void result(ValueId value, const Placements& placements, int output = 0);
  void result(ValueId value, Placement placement, int output = 0);
  /// Changes a value's placement along one axis. `uncut` is its shape where that axis cuts nothing.
  ValueId convert(MeshAxis axis, ValueId value, const Shape& uncut, Placement from, Placement to);

 private:
  struct Conversion {
    MeshAxis axis;
    ValueId from;
    Placement to;
    ValueId result;
  };

  /// Over all data and context ranks.
  Shape global_shape(ValueId traced) const;
  Shape uncut_by_tensor(ValueId traced) const;
  std::pair<ValueId, Placement> step_toward(MeshAxis axis, ValueId value, const Shape& uncut,
                                            Placement from, Placement to);

  const Graph& traced_;
  const std::vector<Placements>& weights_;
  const Node* node_ = nullptr;
  DType precision_ = DType::f32;  // the node's
  std::vector<Placed> placed_;
  std::vector<Conversion> conversions_;
};

/// One rank's graph, and how its outputs lie on the tensor axis.
struct ShardedGraph {
  Graph graph;
  std::vector<Placement> placements;
};

/// How a traced value will lie on the tensor axis, in words for its author.
std::string describe_placement(const Graph& traced, const std::vector<Placements>& weights,
                               const ShardingOptions& options, ValueId value);

/// Inputs arrive at rest, and the first `passed` outputs leave so, or for the host whole and in
/// fp32. The others, which are terms of the loss and metrics, stay where they lie on the tensor
/// axis and become fp32.
ShardedGraph shard(const Graph& traced, const std::vector<Placements>& weights,
                   const ShardingOptions& options, std::size_t passed);

}  // namespace sennit

#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"
#include "graph/placement.h"

namespace sennit {

/// What turns a traced graph into one rank's.
struct ShardingOptions {
  TensorAxis tensor;
  DType dtype = DType::f32;
  int seq_len = 0;
  std::int64_t tokens = 0;  ///< in a micro-batch
  bool training = true;     ///< otherwise there is no dropout
  bool document_mask = false;
};

struct Placed {
  ValueId value = kNone;
  Placement placement;
};

/// What an op's sharding rule sees. The rule asks for each input in the placement that it needs,
/// and collectives appear wherever that is not the placement that the input has.
class Sharder {
 public:
  Sharder(const Graph& traced, const std::vector<Placement>& weights,
          const ShardingOptions& options);

  const ShardingOptions options;
  Graph graph;

  /// Runs the node's rule.
  void shard(const Node& node);
  /// Any value of the traced graph, as it lies or in a placement.
  Placed find(ValueId traced);
  ValueId find(ValueId traced, Placement placement);

  // The rest concerns the node at hand, whose inputs and outputs go by their positions.

  const Attributes& attributes() const { return node_->attributes; }
  int inputs() const { return static_cast<int>(node_->inputs.size()); }
  Shape logical(int input) const { return logical_shape(node_->inputs[input]); }
  Placement placement(int input) { return find(node_->inputs[input]).placement; }
  /// In the precision that the node runs in.
  ValueId input(int input, Placement placement);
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
  /// Gives the node's first output.
  void result(Placed placed) { placed_[node_->outputs[0]] = placed; }
  ValueId convert(Placed from, const Shape& logical, Placement to);

 private:
  struct Conversion {
    ValueId from;
    Placement to;
    ValueId result;
  };

  Shape logical_shape(ValueId traced) const;
  Placed step_toward(Placed from, const Shape& logical, Placement to);

  const Graph& traced_;
  const std::vector<Placement>& weights_;
  const Node* node_ = nullptr;
  DType precision_ = DType::f32;  // the node's
  std::vector<Placed> placed_;
  std::vector<Conversion> conversions_;
};

/// One rank's graph, and how its outputs lie.
struct ShardedGraph {
  Graph graph;
  std::vector<Placement> placements;
};

/// Inputs arrive at rest, and the first `passed` outputs leave so. The others, which are terms of
/// the loss and metrics, stay where they lie and become fp32.
ShardedGraph shard(const Graph& traced, const std::vector<Placement>& weights,
                   const ShardingOptions& options, std::size_t passed);

}  // namespace sennit

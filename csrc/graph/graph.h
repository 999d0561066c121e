#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "graph/op.h"

namespace sennit {

using ValueId = int;
inline constexpr ValueId kNone = -1;

/// The row count of a traced value that has a row for each token. Sharding makes it a number.
inline constexpr std::int64_t kTokens = -1;
/// That of one with a row for each choice of an expert. Each dispatch, by its `site`, has its own.
constexpr std::int64_t routed_rows(std::int64_t site) { return kTokens - 1 - site; }
constexpr bool is_routed(const Shape& shape) { return shape.rows < kTokens; }

/// A number that the batch has for each token, and that any block may read.
struct BatchColumn {
  int index = 0;  ///< among the model's columns
  std::string_view name;
  DType dtype = DType::i32;
};

/// Those of every model.
namespace columns {
inline constexpr BatchColumn tokens{0, "tokens"}, targets{1, "targets"}, positions{2, "positions"};
inline constexpr BatchColumn loss_weights{3, "loss_weights", DType::f32};
/// 1 unless the caller weighs the tokens. The loss weights are these over the counted tokens.
inline constexpr BatchColumn token_weights{4, "token_weights", DType::f32};
}  // namespace columns

/// Memory that lies outside a block's graph, and that the program supplies.
struct Slot {
  enum class Kind : std::uint8_t {
    none,
    input,
    output,
    input_gradient,
    output_gradient,
    weight,  ///< indexed by the block's own list of parameters
    weight_gradient,
    // A weight in FP8, by the same index, and its transpose.
    weight_codes,
    weight_scales,
    transposed_codes,
    transposed_scales,
    batch,  ///< indexed by the model's columns
    dropout_key,
    constant,
    loss,        ///< the step's sum of the cross-entropy
    spare_loss,  ///< where a rank adds a term that another rank counts
    metric,      ///< the step's sum of one of the model's metrics
    // Indexed by the block's own list of routers.
    router_shares,  ///< each expert's share of the choices, in the step before
    router_bias,
    expert_counts,  ///< the step's count of each expert's choices
    logit_peaks,    ///< the step's, for QK-clip, from one of the block's attention heads on
    cache,          ///< what decoding keeps of earlier tokens, by the block's own list of caches
    saved,          ///< what one of a block's routines leaves for a later one
    scratch,        ///< what lives within one routine
  };

  Kind kind = Kind::none;
  int index = 0;

  bool is_quantized_weight() const {
    return kind >= Kind::weight_codes && kind <= Kind::transposed_scales;
  }
  friend bool operator==(const Slot&, const Slot&) = default;
};

/// Made by a node, or read from a slot.
struct Value {
  Shape shape;
  int producer = -1;
  Slot slot;

  friend bool operator==(const Value&, const Value&) = default;
};

/// One of the rounds in which a rank takes its experts' rows.
struct Round {
  int index = -1;
  ValueId live_rows = kNone;

  bool overflows() const { return index > 0; }
  friend bool operator==(const Round&, const Round&) = default;
};

/// Where a node came from. The nodes that passes derive from it inherit this.
struct Provenance {
  std::string line;  ///< the author's, as "model.py:12"
  int chunk = -1;    ///< the rows of the loss that it serves, if the loss is taken in chunks
  /// It serves a chunk too, but one whose gradient waits for all the others. The backward pass
  /// makes its wide values again.
  bool in_two_passes = false;
  Round round = {};
  double load = 1;  ///< the share of its rows that are live, if the experts' load is even

  friend bool operator==(const Provenance&, const Provenance&) = default;
};

struct Node {
  const Op* op = nullptr;
  std::vector<ValueId> inputs, outputs;
  Attributes attributes;
  Provenance provenance;

  friend bool operator==(const Node&, const Node&) = default;
};

/// One block's computation. Each value is assigned once, and nodes follow those that they read.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;
  Provenance provenance;  ///< given to the nodes that are added next

  ValueId read(Slot slot, Shape shape);
  ValueId read(BatchColumn column, std::int64_t tokens = kTokens);
  ValueId read_dropout_key();

  std::vector<ValueId> add(const Op& op, std::vector<ValueId> inputs, Attributes attributes = {});
  /// `add`, for the first output alone.
  ValueId apply(const Op& op, std::vector<ValueId> inputs, Attributes attributes = {});

  Shape shape(ValueId value) const { return value == kNone ? Shape{} : values[value].shape; }
  Shapes shapes(const std::vector<ValueId>& list) const;
  /// Null unless `op` makes the value.
  const Node* made_by(const Op& op, ValueId value) const;
  /// How many inputs of nodes, and outputs of the graph, each value is.
  std::vector<int> use_counts() const;

  friend bool operator==(const Graph&, const Graph&) = default;
};

/// Builds a new graph from an old one, node by node. What is not replaced is copied.
class Rewrite {
 public:
  explicit Rewrite(const Graph& from) : from_(from), mapped_(from.values.size(), kNone) {}

  Graph to;

  ValueId operator()(ValueId old);
  void replace(ValueId old, ValueId value);
  void replace(const std::vector<ValueId>& old, const std::vector<ValueId>& values);
  void copy(const Node& node);
  Graph finish() &&;

 private:
  const Graph& from_;
  std::vector<ValueId> mapped_;
};

}  // namespace sennit

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/mesh.h"
#include "graph/graph.h"
#include "graph/ops.h"

namespace sennit {

/// All that an author says of parallelism: how a weight is cut over the tensor ranks.
struct Split {
  Dim dim = Dim::rows;
  /// If not 0, the cut falls between this many heads; with more ranks than heads, ranks hold
  /// copies.
  int heads = 0;

  friend bool operator==(const Split&, const Split&) = default;
};

/// Of initial values. A uniform one reaches one deviation to each side, and a truncated one two.
enum class Distribution : std::uint8_t { normal, uniform, truncated_normal };

/// What a checkpoint has of a parameter.
enum class Saved : std::uint8_t {
  whole,
  by_name,  ///< its shape, since it is frozen, and `model.pretrained` has its values
  never,    ///< nothing, since it is a teacher's
};

struct Parameter {
  std::string name;
  std::vector<std::int64_t> dims;  ///< one or two
  std::optional<Split> split;
  float mean = 0, deviation = 0;  ///< of its initial values
  bool frozen = false;
  bool is_adapter = false;  ///< added to a trained model, whose weights may therefore lack it
  int experts = 0;  ///< if not 0, it is a matrix for each of so many experts, one below another
  Distribution distribution = Distribution::normal;
  bool is_stacked_bias = false;  ///< a matrix that weight decay skips all the same
  double lr_scale = 1;
  Saved saved = Saved::whole;

  Shape shape() const { return {DType::f32, dims.size() == 1 ? 1 : dims[0], dims.back()}; }
  MeshView view() const { return experts > 0 ? MeshView::experts : MeshView::dense; }
};

struct Constant {
  Shape shape;
  std::vector<float> values;
};

/// A column of the batch that follows from the others. A token that looks past the end of its
/// document gets the token 0, or a target that does not count.
struct DerivedColumn {
  enum class Kind : std::uint8_t { tokens_ahead, targets_ahead, row };

  Kind kind = Kind::row;
  int distance = 0;
  BatchColumn column;
};

/// A mean over the step's counted tokens, which is logged if it has a name.
struct Metric {
  std::string name;
  bool is_loss = false;  ///< whether it is a term of the loss
  /// Whether validation has it too. Such a term of the loss stands in for the cross-entropy there.
  bool is_validated = false;
};

/// A number for each token, which a block adds to one of the model's metrics.
struct Term {
  ValueId value = kNone;
  int metric = 0;

  friend bool operator==(const Term&, const Term&) = default;
};

/// What balances one choice among experts. A step counts the choices, and from the counts the host
/// makes the shares and the bias that the next step reads.
struct Router {
  std::string name;
  int experts = 0;
  bool has_bias = false;
  float bias_rate = 0;
  std::int64_t first_expert = 0;  ///< when the experts of all routers are counted through

  /// As if it were a parameter.
  std::string bias_name() const { return name + ".bias"; }
};

/// The unit of pipeline placement and of recomputation.
struct Block {
  std::string name;
  Graph graph;
  std::vector<int> parameters;  ///< the model's parameter behind each weight slot
  std::vector<Term> terms = {};
  std::vector<int> routers = {};  ///< the model's router behind each of their slots
};

/// Each block takes the outputs of the one before it, and the last gives the logits.
struct Model {
  std::vector<Parameter> parameters;
  std::vector<Constant> constants;
  std::vector<Block> blocks;
  std::vector<Metric> metrics = {};
  bool has_own_loss = false;  ///< otherwise the logits' cross-entropy is a term of the loss too
  std::vector<BatchColumn> batch_columns = {columns::tokens, columns::targets, columns::positions,
                                            columns::loss_weights, columns::token_weights};
  std::vector<Router> routers = {};
  std::vector<DerivedColumn> derived_columns = {};
  std::vector<BatchColumn> named_columns = {};  ///< which the data or the caller gives
  int teacher_blocks = 0;                       ///< those that come before the model's own
  /// If not 0, the model decodes: it takes a few tokens at a time, and remembers so many.
  std::int64_t cached_tokens = 0;

  /// Declares one more column of the batch, which the caller fills for each step.
  BatchColumn add_column(std::string_view name, DType dtype);
  /// The same for one that the batch's loader fills, unless the model has it already.
  BatchColumn derive_column(DerivedColumn::Kind kind, int distance);
  /// The same for one of fp32 that goes by its name.
  BatchColumn name_column(std::string_view name);
  void add_router(Router router);
  /// Of all routers together.
  std::int64_t routed_experts() const;
  bool has_experts() const;
  bool validates_own_loss() const;
  /// Refuses a name that the model does not have.
  const Parameter& parameter(std::string_view name) const;
  /// The blocks that use each parameter: more than one where weights are tied.
  std::vector<std::vector<int>> users() const;
  /// The number of ids that all of its embeddings of tokens have.
  std::int64_t embedded_ids() const;
  /// The number of ids that the model both takes and predicts.
  std::int64_t vocabulary() const;
  std::int64_t parameter_count() const;
};

/// Refuses a model whose blocks do not join up, or that has no place for `seq_len` positions.
void check_model(const Model& model, int seq_len);

/// Freezes the parameters whose names fit a pattern. Refuses a pattern that fits none.
void freeze(Model& model, const std::vector<std::string>& patterns);

/// Refuses a model whose parameters are all frozen.
void check_trainable(const Model& model);

}  // namespace sennit

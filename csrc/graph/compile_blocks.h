#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/fp8.h"
#include "graph/fusion.h"
#include "graph/model.h"
#include "graph/phases.h"
#include "graph/routine.h"
#include "graph/sharding.h"

namespace sennit {

enum class Purpose : std::uint8_t {
  train,     ///< the loss and the gradients
  evaluate,  ///< the loss
  score,     ///< each token's cross-entropy
  sample,    ///< the logits, or whatever else the last block gives
};

struct BlockOptions {
  Purpose purpose = Purpose::train;
  MeshPlace place;
  DType dtype = DType::f32;
  int seq_len = 0, micro_batch = 0;
  /// Whether attention stops where the batch's positions restart: a token at position p sees at
  /// most the p before it.
  bool document_mask = false;
  bool experts_by_all_to_all = false;  ///< otherwise the expert ranks gather their tokens
  Keep keep = Keep::all;
  bool split_backward = false;
  std::int64_t row_padding = 0;
  std::int64_t loss_rows = 0;  ///< the most in a chunk of the logits; 0 chooses
  std::int64_t loss_row_multiple = 1;
  /// By parameter, unless all have the same. Weights of different rules are not joined.
  std::vector<std::string_view> update_rules = {};
  std::optional<Fp8Recipe> fp8 = {};
  bool fuses_quantization = false;
  std::optional<double> qk_clip = {};
  /// The collectives along these go in pieces, if those have at least so many of a rank's rows.
  MeshAxes overlapped = {};
  std::int64_t least_piece_rows = 1;
  /// Whether no weight that tensor ranks repeat may be joined with one that they do not.
  bool separates_copies = false;
};

struct CompiledBlock {
  Routines routines;
  std::vector<View> inputs, outputs;  ///< as they lie between blocks, and so do their gradients
  bool passes_gradient = false;       ///< whether anything before this block learns
  /// For decoding. The rows that are to join each cache are further outputs, after those above.
  std::vector<View> caches, cache_updates;
  std::vector<WeightRun> runs;  ///< every weight slot, once
  MeshAxes in_pieces;           ///< along these, some collectives are cut, to overlap their matmuls
  std::vector<std::string> warnings;  ///< of logits that are stored whole, and why
};

/// One rank's routines for each block. Equal blocks are compiled once, and share the result.
std::vector<std::shared_ptr<const CompiledBlock>> compile_blocks(const Model& model,
                                                                 const BlockOptions& options);

/// The FLOPs of training on one sequence, as MFU counts them: three times the forward pass, less
/// the share of a step that frozen parameters spare, and with nothing recomputed.
double model_flops(const Model& model, int seq_len);

/// The blocks' warnings, each once.
std::vector<std::string> warnings_of(
    const std::vector<std::shared_ptr<const CompiledBlock>>& blocks);

}  // namespace sennit

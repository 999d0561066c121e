#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/box.h"
#include "core/error.h"

// docs/checkpoint-format.md specifies what these functions write and read.
namespace sennit {

class World;

/// The slot of a parameter's own values. An optimizer names its others.
inline constexpr std::string_view kWeightSlot = "weight";

/// A box of one slot of a logical parameter, in fp32.
struct Piece {
  std::string parameter, slot;
  Box box;
};

/// How far a run has read one data source.
struct SourcePosition {
  std::string path;
  std::uint64_t fingerprint = 0;
  int seq_len = 0;
  std::int64_t samples = 0;
};

/// All that a checkpoint holds beside its pieces.
struct RunRecord {
  std::int64_t step = 0;
  std::int64_t updates = 0;  ///< Adam's count: the steps that were not skipped
  std::int64_t skipped_in_a_row = 0;
  std::int64_t tokens = 0;
  std::vector<SourcePosition> sources;
  std::string precision;  ///< of the training that made it: "fp32" or "bf16"
  std::string config;     ///< resolved, as YAML
  std::string model;      ///< a JSON object: family and shape
  std::string tokenizer;  ///< a JSON object, or "null"
  std::map<std::string, std::string> attachments;  ///< small files by name, such as tokenizer.json
  std::map<std::string, std::vector<std::int64_t>> shapes;  ///< of one or two dimensions
};

/// Copies values of piece `index`, in row-major order from `first`, to the host.
using FetchPiece =
    std::function<void(std::size_t index, std::int64_t first, std::span<float> values)>;

/// Every rank writes its own pieces, which together cover each slot once, under
/// `run_dir`/checkpoints; the step is then committed, and all but the newest `keep` are removed.
/// A failure on any rank throws on all of them, and leaves the older checkpoints whole.
void save_checkpoint(World& world, const std::string& run_dir, const RunRecord& record,
                     std::span<const Piece> pieces, const FetchPiece& fetch,
                     std::optional<int> keep);

/// A checkpoint's file is missing, unreadable or not as it was written. The message names it.
class Damage : public Refusal {
 public:
  using Refusal::Refusal;
};

/// One committed step. Any box can be read, however the writers cut the tensor.
class Checkpoint {
 public:
  /// `run` is a run directory, for its newest step, or DIR@STEP.
  static Checkpoint open(const std::string& run);
  static Checkpoint open(const std::string& run_dir, std::int64_t step);

  const std::string& path() const;
  const RunRecord& record() const;
  bool has(std::string_view parameter, std::string_view slot) const;

  /// Reads and verifies only the ranges that the box touches. Damage throws, naming the file.
  void read(const Piece& piece, std::span<float> values) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

/// Calls `load`, on every rank, with the newest step that every rank loads without meeting damage,
/// and tells `warn` of each step passed over. Returns false if `run_dir` has no committed step, and
/// refuses if it has some and none is usable. Anything else that `load` throws, all ranks throw.
/// Every rank is warned alike. `load` does not communicate, and may run again after it failed.
bool resume_checkpoint(World& world, const std::string& run_dir,
                       const std::function<void(const Checkpoint&)>& load,
                       const std::function<void(const std::string&)>& warn);

}  // namespace sennit

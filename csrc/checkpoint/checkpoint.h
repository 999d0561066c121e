#pragma once

#include <cstdint>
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

/// The slot of a parameter's own values. An optimizer names its others.
inline constexpr std::string_view kWeightSlot = "weight";

/// A box of one slot of a logical parameter, in fp32.
struct Piece {
  std::string parameter, slot;
  Box box;
  /// If a save takes the values from where they live: how far that is from the start of a page.
  std::optional<std::int64_t> address;
};

/// By parameter. Each has one or two dimensions.
using ParameterShapes = std::map<std::string, std::vector<std::int64_t>>;

/// How far a run has read one data source.
struct SourcePosition {
  std::string path;
  std::uint64_t fingerprint = 0;
  int seq_len = 0;
  std::int64_t samples = 0;
};

/// What balances one router's experts. The bias is empty if it has none.
struct RouterState {
  std::vector<float> shares, bias;
};
using RouterStates = std::map<std::string, RouterState>;

/// All that a checkpoint holds beside its pieces.
struct RunRecord {
  std::int64_t step = 0;
  std::int64_t updates = 0;  ///< the steps that were not skipped
  std::int64_t skipped_in_a_row = 0;
  std::int64_t tokens = 0;
  std::vector<SourcePosition> sources;
  std::string precision;  ///< of the training that made it: "fp32" or "bf16"
  std::string config;     ///< resolved, as YAML
  std::string model;      ///< a JSON object: family and shape
  std::string tokenizer;  ///< a JSON object, or "null"
  std::map<std::string, std::string> attachments;  ///< small files by name, such as tokenizer.json
  ParameterShapes shapes;
  RouterStates routers = {};
};

/// A run directory, or DIR@STEP.
struct RunName {
  std::string dir;
  std::optional<std::int64_t> step;
};

RunName parse_run_name(const std::string& run);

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
  /// Whether it leaves out some weights, which are those of the model that the run began from.
  bool names_base() const;

  /// Reads and verifies only the ranges that the box touches. Damage throws, naming the file.
  void read(const Piece& piece, std::span<float> values) const;

  /// File names: of all the shards, and of those that `read` would open.
  std::vector<std::string> shards() const;
  std::vector<std::string> shards_of(const Piece& piece) const;

  /// Both throw Damage. With what `open` checks, they cover every byte of the step.
  void verify_index() const;
  void verify_shard(const std::string& directory, const std::string& name) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace sennit

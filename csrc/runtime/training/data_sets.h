#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "comm/world.h"
#include "config/config.h"
#include "data/blend.h"
#include "data/conversations.h"
#include "data/pairs.h"
#include "data/token_source.h"

namespace sennit {

/// What only the driver's tokenizer can tell of the data.
struct Tokenized {
  Delimiters delimiters;
  std::map<std::string, std::shared_ptr<const ConversationFile>> conversations;  ///< by path
};

/// `data.train`, and the way through it. How far a run has come is a list of `SourcePosition`: one
/// for each ingredient, and then those of sources that the run has left, and may come back to.
class TrainingData {
 public:
  TrainingData(Blend blend, int seq_len);

  const Blend& blend() const { return blend_; }

  /// The way on from `saved`, which may be that of another blend, or empty.
  std::vector<SourcePosition> resume(const std::vector<SourcePosition>& saved) const;
  /// Each ingredient's draws among the next `samples`. The next call overwrites them.
  std::span<const Range> next(std::span<const SourcePosition> progress, std::int64_t samples);
  /// Those among the `samples` that follow them, after a `gap`.
  std::span<const Range> after_next(std::span<const SourcePosition> progress, std::int64_t samples,
                                    std::int64_t gap = 0);
  /// As `next`, and counts them as consumed.
  std::span<const Range> advance(std::span<SourcePosition> progress, std::int64_t samples);
  double epochs(std::span<const SourcePosition> progress) const;
  /// A line for each source, with the epochs that it will have had after `samples` more.
  std::vector<std::string> describe(std::span<const SourcePosition> progress, std::int64_t samples);

 private:
  Blend blend_;
  int seq_len_;
  std::vector<Range> ahead_;
};

/// The samples taken so far, from all sources: the position of the next.
std::int64_t consumed(std::span<const SourcePosition> progress);

struct ValidationSet {
  std::string name;  ///< empty for the only one
  Blend blend;
};

struct DataSets {
  std::optional<TrainingData> training;
  std::vector<ValidationSet> validation;
  /// Of pairs. The sources read what is put here.
  std::shared_ptr<References> references = std::make_shared<References>();
};

/// All that the config names; but `data.train` only for training, or to take a fraction of.
/// Called by every rank. Rank 0 probes the token files, for all the ranks that share them.
DataSets open_data_sets(World& world, const Config& config, const Tokenized& tokenized,
                        bool for_training);

}  // namespace sennit

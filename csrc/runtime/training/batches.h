#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/blend.h"
#include "data/read_ahead.h"
#include "runtime/execution/engine.h"

namespace sennit {

/// A data rank's share of a batch, row after row. All but the first two may be empty.
struct CallersBatch {
  std::span<const std::int64_t> tokens, targets;
  std::span<const std::int64_t> documents = {};  ///< a new one begins wherever this changes
  std::span<const float> weights = {};
  std::map<std::string, std::span<const float>, std::less<>> columns = {};
  int first_position = 0;  ///< of each row, whose earlier tokens a cache has
};

/// What the loss is a mean of.
enum class Counted : std::uint8_t {
  tokens,
  samples,  ///< each of which is the mean of its own counted tokens
};

/// Puts batches where the engine takes them, with the columns that a purpose's program reads. Each
/// function is called by every rank, refuses bad tokens on all of them, and returns the number of
/// targets or samples that count in the global batch.
class BatchLoader {
 public:
  BatchLoader(Engine& engine, std::int64_t vocabulary, Counted counted = Counted::tokens);

  /// The global batch of these draws, an ingredient's after another's, of which each data rank has
  /// so many `rows`. Rows left over do not count.
  std::int64_t load(Purpose purpose, const Blend& blend, std::span<const Range> draws,
                    std::int64_t rows);
  std::int64_t load(Purpose purpose, const CallersBatch& given, std::int64_t rows);
  /// Begins to read this rank's share of these draws, and does not wait. It tells no other rank.
  void read_ahead(const Blend& blend, std::span<const Range> draws, std::int64_t rows);

  /// Whether any rank had been signalled to stop by the latest load. All ranks agree.
  bool stop_is_asked() const { return stop_is_asked_; }

 private:
  template <class Fill>
  std::int64_t fill_and_count(std::int64_t rows, const Fill& fill);
  /// Visits this rank's rows with their sources and samples, and returns how many have one.
  template <class Visit>
  std::int64_t for_each_row(const Blend& blend, std::span<const Range> draws, std::int64_t rows,
                            const Visit& visit) const;

  /// Has `fill` write a whole sequence, and puts this context rank's chunks of it in a batch's row.
  /// Its tokens weigh as `weight_at` says of each one's place. Returns what it adds to the count.
  template <class Fill, class WeightAt>
  std::int64_t fill_row(std::int64_t row, const Fill& fill, const WeightAt& weight_at);
  std::int64_t read_row(Purpose purpose, std::int64_t row, const Source& source, std::int64_t index,
                        float weight);
  /// Sets this rank's part of a row of a column to `value_at` each token's place in its sequence.
  template <class T, class ValueAt>
  void fill_own(std::span<T> column, std::int64_t row, const ValueAt& value_at) const;

  Engine& engine_;
  int data_rank_, context_rank_;
  bool counts_;  ///< one rank of those that have the same sequences does
  std::int64_t vocabulary_;
  Counted counted_;
  std::vector<std::int32_t> whole_;  ///< a sequence's tokens, targets and positions
  std::vector<float> whole_column_;
  bool stop_is_asked_ = false;
  std::optional<ReadAhead> ahead_;
};

}  // namespace sennit

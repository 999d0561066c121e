#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/saver.h"
#include "comm/world.h"

namespace sennit::testing {

using Strings = std::vector<std::string>;

/// Runs `work` on a thread for each rank. Returns what each threw: nothing, "refused: ..." or
/// "failed: ...". Catch's macros cannot be used in `work`.
Strings on_ranks(int ranks, const std::function<void(World&)>& work);

/// A grid of ranks over each matrix.
struct Cut {
  int rows = 1, cols = 1;

  int ranks() const { return rows * cols; }
};

/// A small model. "frozen" has only a weight; the others have a "moment" too.
RunRecord record_at(std::int64_t step);
std::vector<Piece> pieces_of(const RunRecord& record, Cut cut, int rank);

/// Copies values of piece `index`, in row-major order from `first`.
using FetchPiece =
    std::function<void(std::size_t index, std::int64_t first, std::span<float> values)>;

/// Every element of every slot has its own value, which changes with `record.tokens`.
FetchPiece fetch_from(const RunRecord& record, const std::vector<Piece>& pieces);
/// Reads the pieces, and fails unless they have those values.
void check_values(const Checkpoint& checkpoint, const std::vector<Piece>& pieces);

/// Gives a sink the values of the pieces, in parts that heed no boundary.
void feed(const Saver::Sink& sink, const std::vector<Piece>& pieces, const FetchPiece& fetch);
/// One rank's part in a job that saves once, to the shared level.
void save_checkpoint(World& world, const std::string& run_dir, const RunRecord& record,
                     const std::vector<Piece>& pieces, const FetchPiece& fetch,
                     Retention retention);

Strings try_save(const std::string& run_dir, const RunRecord& record, Cut cut = {},
                 std::optional<int> keep = {});
/// Throws unless every rank succeeds.
void save(const std::string& run_dir, const RunRecord& record, Cut cut = {},
          std::optional<int> keep = {});

struct Resumed {
  std::optional<RunRecord> record;
  std::string place;
  Strings warnings;
  std::string thrown;
};

/// Resumes and checks every value. Throws if the ranks do not all end alike.
Resumed resume(const std::function<Places(int rank)>& places_of, Cut cut);
Resumed resume(const std::string& run_dir, Cut cut = {});

}  // namespace sennit::testing

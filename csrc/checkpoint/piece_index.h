#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/manifest.h"

namespace sennit {

/// Where a piece lies. The index file is an array of these, as they are in memory.
struct IndexEntry {
  Box box;
  std::int64_t shard = 0;   ///< in the manifest's list
  std::int64_t offset = 0;  ///< from the start of that file
};
static_assert(sizeof(IndexEntry) == 48);

/// One rank's pieces and their offsets, as a message to `build_index`. Empty if it has none.
std::string list_pieces(std::span<const Piece> pieces, std::span<const std::int64_t> offsets);

struct PieceIndex {
  std::string contents;  ///< of the index file
  ParameterPages pages;
};

/// Joins every rank's list. Fails unless the pieces cover exactly once each parameter's weight, and
/// each other slot that any of them names.
PieceIndex build_index(const ParameterShapes& shapes, std::span<const std::string> lists);

/// The entries of a page that has passed its checksum. Damage names `path`.
std::vector<IndexEntry> decode_page(std::string_view contents, const Box& bounds,
                                    std::int64_t shards, const std::string& path);

/// Describes an element of `box` that the entries miss or hold twice, if there is one.
std::optional<std::string> find_coverage_fault(std::span<const IndexEntry> entries, const Box& box);

}  // namespace sennit

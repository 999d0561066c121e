#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "comm/world.h"
#include "config/config.h"

// What an island's weights have moved by in a round, as logical, checksummed pieces. Any layout
// reads it. docs/checkpoint-format.md has the files.
namespace sennit {

using RouterBiases = std::map<std::string, std::vector<float>>;

/// A box's values as they are stored: 4 bytes each, or with int8 one each and 2 for each block.
std::int64_t encoded_bytes(const Box& box, Compression compression);
std::string encode_values(const Box& box, std::span<const float> values, Compression compression);
std::vector<float> decode_values(const Box& box, std::string_view bytes, Compression compression);

/// One rank's part of a change.
class ChangeWriter {
 public:
  explicit ChangeWriter(Compression compression) : compression_(compression) {}

  void add(const std::string& parameter, const Box& box, std::span<const float> values);
  /// Called by every rank. Makes the new directory `path`, frees the values, and returns the bytes
  /// that all ranks wrote. Rank 0's `header` and `biases` go with it.
  std::int64_t write(World& world, const std::string& path, const std::string& header,
                     const RouterBiases& biases);

 private:
  struct EncodedPiece {
    std::string parameter;
    Box box;
    std::string bytes;
  };

  Compression compression_;
  std::vector<EncodedPiece> pieces_;
};

std::string header_path(const std::string& change);

/// Anything that is missing or not as it was written throws Damage.
class ChangeReader {
 public:
  /// Called by every rank.
  ChangeReader(World& world, std::string path);

  const RouterBiases& biases() const { return biases_; }
  void read(const Piece& piece, std::span<float> values);
  /// Of values, by this rank.
  std::int64_t bytes_read() const { return bytes_read_; }

  struct StoredPiece {
    Box box;
    std::int64_t rank = 0;
    FileExtent extent;
  };

 private:
  std::string path_;
  Compression compression_ = Compression::none;
  RouterBiases biases_;
  std::map<std::string, std::vector<StoredPiece>> pieces_;
  // A piece often reaches into the next box too.
  const StoredPiece* last_ = nullptr;
  std::vector<float> last_values_;
  std::int64_t bytes_read_ = 0;
};

}  // namespace sennit

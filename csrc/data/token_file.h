#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "storage/file.h"

namespace sennit {

/// Megatron's indexed dataset, as its documents joined end to end. Opening one takes constant time
/// and memory, so the index is checked at its ends and at a fixed number of places between.
class TokenFile {
 public:
  /// `path` is the prefix of a .bin and .idx pair, or either file.
  explicit TokenFile(const std::string& path);

  /// Of the .bin file.
  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }
  /// A hash of the sizes and of evenly spaced stretches of the tokens.
  std::uint64_t fingerprint() const { return fingerprint_; }

  /// Copies the tokens from `first` on. Refuses one outside [0, vocabulary).
  void read(std::int64_t first, std::int64_t vocabulary, std::span<std::int32_t> tokens) const;

 private:
  struct Opened;
  explicit TokenFile(const Opened& opened);

  template <class Token>
  void read_as(std::int64_t first, std::int64_t vocabulary, std::span<std::int32_t> tokens) const;

  std::string path_;
  std::uint8_t dtype_code_;
  std::int64_t size_;
  std::uint64_t fingerprint_;
  MemoryMap map_;
};

}  // namespace sennit

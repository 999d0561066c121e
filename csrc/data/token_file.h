#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "data/token_header.h"
#include "data/token_index.h"
#include "storage/file.h"

namespace sennit {

/// The tokens of one file, in any format, read in place. Opening takes constant time and memory.
class TokenFile {
 public:
  /// A .bin file with an .idx beside it is read by that. `bare` is the type of a file that has
  /// neither an index nor a header. The file is checked and hashed at `probes` places.
  TokenFile(const std::string& path, std::optional<TokenType> bare, std::int64_t probes);

  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }
  /// A hash of the sizes and of evenly spaced stretches of the file.
  std::uint64_t fingerprint() const { return fingerprint_; }
  const std::optional<TokenIndex>& index() const { return index_; }

  /// Copies the tokens from `first` on. Refuses one outside [0, vocabulary).
  void read(std::int64_t first, std::int64_t vocabulary, std::span<std::int32_t> tokens) const;

 private:
  template <class Token>
  void read_as(std::int64_t first, std::int64_t vocabulary, std::span<std::int32_t> tokens) const;

  std::string path_;
  std::optional<TokenIndex> index_;
  TokenHeader header_{};
  std::int64_t size_ = 0;
  std::uint64_t fingerprint_ = 0;
  std::optional<MemoryMap> map_;
};

}  // namespace sennit

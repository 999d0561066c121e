#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace sennit {

class TokenFile;

/// A token file as an endless sequence of samples. The order is a function of the seed and the
/// position, so there is no index to build and any rank can read any sample.
class Samples {
 public:
  /// `path` is the prefix of a .bin and .idx pair, or either file. No seed keeps the file's order.
  Samples(const std::string& path, int seq_len, std::optional<std::uint64_t> shuffle_seed);

  std::int64_t per_epoch() const;
  /// Equal for copies of one data set, wherever they lie. Takes constant time.
  std::uint64_t fingerprint() const;

  /// Where in the file the sample at `position` begins.
  std::int64_t first_token(std::int64_t position) const;
  /// Fills `seq_len + 1` tokens without allocating. Refuses a token outside [0, vocabulary).
  void read(std::int64_t position, std::int64_t vocabulary, std::span<std::int32_t> tokens) const;

 private:
  std::shared_ptr<const TokenFile> file_;
  int seq_len_;
  std::optional<std::uint64_t> shuffle_seed_;
};

}  // namespace sennit

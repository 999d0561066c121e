#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace sennit {

/// A target that does not count.
inline constexpr std::int32_t kIgnored = -100;

/// One row of a batch. Each column has `seq_len` values.
struct Sample {
  std::span<std::int32_t> tokens, targets, positions;
};

/// Data that is cut into numbered samples.
class Source {
 public:
  virtual ~Source() = default;

  /// As the user wrote it.
  virtual const std::string& path() const = 0;
  virtual std::int64_t samples() const = 0;
  /// Equal for copies of one data set, wherever they lie. Checkpoints know a source by it.
  virtual std::uint64_t fingerprint() const = 0;
  /// For people: what the source holds, and where in it a sample lies.
  virtual std::string describe() const = 0;
  virtual std::string locate(std::int64_t index) const = 0;

  /// Allocates nothing. Refuses a token outside [0, vocabulary).
  virtual void read(std::int64_t index, std::int64_t vocabulary, const Sample& sample) const = 0;
  /// A further number for each token of a sample. False if the source has no such column.
  virtual bool read_column(std::string_view /*name*/, std::int64_t /*index*/,
                           std::span<float> /*values*/) const {
    return false;
  }
};

}  // namespace sennit

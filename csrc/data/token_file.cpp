#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "core/arithmetic.h"
#include "storage/checksum.h"

namespace sennit {
namespace {

constexpr std::int64_t kProbeBytes = 4 * kKiB;

// Checkpoints hold this value, so its definition cannot change.
std::uint64_t fingerprint_of(const File& data, TokenType type, std::int64_t sequences,
                             std::int64_t probes) {
  const std::int64_t size = data.size();
  const std::array<std::int64_t, 3> sizes = {static_cast<std::int64_t>(type), sequences, size};
  std::uint64_t hash = checksum(std::as_bytes(std::span(sizes)));
  for (std::int64_t probe = 0; probe < probes; ++probe) {
    const Range part = part_of(size, probes, probe);
    hash = checksum(bytes_of(data.read_text(part.begin, std::min(part.size(), kProbeBytes))), hash);
  }
  return hash;
}

}  // namespace

TokenFile::TokenFile(const std::string& path, std::optional<TokenType> bare, std::int64_t probes)
    : path_(path) {
  const File data = File::open_input(path, "check the path, or copy the data again");
  const std::string index = path.ends_with(".bin") ? path.substr(0, path.size() - 4) + ".idx" : "";
  if (!index.empty() && path_exists(index)) {
    header_ = {index_.emplace(index, data, probes).type()};
  } else {
    header_ = read_token_header(data, bare);
  }
  size_ = (data.size() - header_.bytes) / width_of(header_.type);
  if (size_ == 0) refuse("{} holds no tokens; copy it again, or leave it out", path);
  fingerprint_ = fingerprint_of(data, header_.type, index_ ? index_->sequences() : 0, probes);
  map_.emplace(data);
}

void TokenFile::read(std::int64_t first, std::int64_t vocabulary,
                     std::span<std::int32_t> tokens) const {
  expect(first >= 0 && first <= size_ - std::ssize(tokens), "the tokens lie within the file");
  expect(vocabulary - 1 <= std::numeric_limits<std::int32_t>::max(), "tokens fit 32 bits");
  with_token_type(header_.type,
                  [&](auto token) { read_as<decltype(token)>(first, vocabulary, tokens); });
}

template <class Token>
void TokenFile::read_as(std::int64_t first, std::int64_t vocabulary,
                        std::span<std::int32_t> tokens) const {
  const std::byte* stored = map_->bytes().data() + header_.bytes + first * sizeof(Token);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    Token narrow = 0;
    std::memcpy(&narrow, stored + i * sizeof narrow, sizeof narrow);
    const auto token = +narrow;
    if (std::cmp_less(token, 0) || std::cmp_greater_equal(token, vocabulary)) {
      refuse(
          "token {} of {} is {}, outside the model's vocabulary of {}; prepare the data with the "
          "model's tokenizer, or raise model.vocab",
          first + i, path_, token, vocabulary);
    }
    tokens[i] = static_cast<std::int32_t>(token);
  }
}

}  // namespace sennit

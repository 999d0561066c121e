#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <string_view>

#include "core/arithmetic.h"
#include "core/box.h"
#include "storage/checksum.h"

namespace sennit {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMagic = "MMIDIDX\0\0"sv;
constexpr std::int64_t kVersionAt = 9, kDTypeAt = 17, kSequencesAt = 18, kBoundariesAt = 26;
constexpr std::int64_t kHeaderBytes = 34;
constexpr std::int64_t kProbes = 64, kProbeBytes = 4 * kKiB;
constexpr std::string_view kRemedy = "copy the data again, or make it with `sennit prepare`";

/// Calls `work` with a value of the type that a dtype code stands for, if that is an integer.
template <class Work>
void with_token_type(std::uint8_t code, const Work& work) {
  switch (code) {
    case 1: return work(std::uint8_t{});
    case 2: return work(std::int8_t{});
    case 3: return work(std::int16_t{});
    case 4: return work(std::int32_t{});
    case 5: return work(std::int64_t{});
    case 8: return work(std::uint16_t{});
    default: return;
  }
}

std::string prefix_of(const std::string& path) {
  const bool suffixed = path.ends_with(".bin") || path.ends_with(".idx");
  return suffixed && !path_exists(path + ".idx") ? path.substr(0, path.size() - 4) : path;
}

/// An .idx file whose header agrees with its size.
class Index {
 public:
  explicit Index(const std::string& path)
      : file_(File::open_input(path,
                               "token data is a .bin and .idx pair, as `sennit prepare` "
                               "makes")) {
    read_header();
  }

  std::uint8_t dtype_code() const { return dtype_code_; }
  std::int64_t token_bytes() const { return token_bytes_; }
  std::int64_t sequences() const { return sequences_; }

  /// Requires the sequences to fill `data`, one after another.
  void check_against(const File& data) const {
    if (sequences_ == 0) reject("holds no tokens");
    if (bytes_of_sequence(0).begin != 0) reject("does not start at the start of its data");
    const std::int64_t joints = sequences_ - 1, probes = std::min(joints, kProbes);
    for (std::int64_t probe = 0; probe < probes; ++probe) {
      const std::int64_t i = part_of(joints, probes, probe).end;
      if (bytes_of_sequence(i - 1).end != bytes_of_sequence(i).begin) {
        reject(fmt::format("has a length for sequence {} that disagrees with its offsets", i - 1));
      }
    }
    const std::int64_t described = bytes_of_sequence(sequences_ - 1).end, size = data.size();
    if (described != size) {
      reject(fmt::format("describes {} bytes of tokens, but {} {} {}", described, data.path(),
                         size < described ? "is truncated, with" : "has", size));
    }
    if (size == 0) reject("holds no tokens");
  }

 private:
  [[noreturn]] void reject(std::string_view problem) const {
    refuse("{} {}; {}", file_.path(), problem, kRemedy);
  }

  void read_header() {
    const std::int64_t size = file_.size();
    const std::string magic = file_.read_text(0, std::min(size, std::ssize(kMagic)));
    if (magic.starts_with("TNTIDX")) reject("is in Megatron's old \"cached\" format, not \"mmap\"");
    if (!kMagic.starts_with(magic)) reject("lacks the magic MMIDIDX of a Megatron index");
    if (size < kHeaderBytes) reject("is truncated within its header");
    // Other versions have other fields from here on.
    if (const auto version = file_.read_value<std::uint64_t>(kVersionAt); version != 1) {
      reject(fmt::format("is of version {}, and only version 1 can be read", version));
    }

    dtype_code_ = file_.read_value<std::uint8_t>(kDTypeAt);
    with_token_type(dtype_code_, [&](auto token) { token_bytes_ = sizeof token; });
    if (token_bytes_ == 0) {
      const bool floating = dtype_code_ == 6 || dtype_code_ == 7;
      reject(fmt::format("has the {} dtype code {}, but tokens are integers",
                         floating ? "floating-point" : "unknown", int{dtype_code_}));
    }

    const auto count_at = [&](std::int64_t offset) {
      const auto count = file_.read_value<std::int64_t>(offset);
      if (count < 0 || count > size / 8) reject("is truncated: it lacks entries that it announces");
      return count;
    };
    sequences_ = count_at(kSequencesAt);
    const std::int64_t boundaries = count_at(kBoundariesAt);
    const std::int64_t first = kHeaderBytes + 12 * sequences_, end = first + 8 * boundaries;
    if (size < end) reject(fmt::format("is truncated, with {} of its {} bytes", size, end));
    // Multimodal data adds a byte for each sequence, and no flag says so.
    if (size != end && size != end + sequences_) {
      reject(fmt::format("has {} bytes, but its header accounts for {}", size, end));
    }
    if (boundaries == 0 || file_.read_value<std::int64_t>(first) != 0 ||
        file_.read_value<std::int64_t>(end - 8) != sequences_) {
      reject("has document boundaries that do not span its sequences");
    }
  }

  Range bytes_of_sequence(std::int64_t i) const {
    const std::int64_t bytes = token_bytes_ * file_.read_value<std::int32_t>(kHeaderBytes + 4 * i);
    const auto begin = file_.read_value<std::int64_t>(kHeaderBytes + 4 * sequences_ + 8 * i);
    if (bytes < 0 || begin < 0 || begin % token_bytes_ != 0 ||
        begin > std::numeric_limits<std::int64_t>::max() - bytes) {
      reject(fmt::format("has an impossible length or offset for sequence {}", i));
    }
    return {begin, begin + bytes};
  }

  File file_;
  std::uint8_t dtype_code_ = 0;
  std::int64_t token_bytes_ = 0, sequences_ = 0;
};

// Checkpoints hold this value, so its definition cannot change.
std::uint64_t fingerprint_of(const Index& index, const File& data) {
  const std::int64_t size = data.size();
  const std::array<std::int64_t, 3> sizes = {index.dtype_code(), index.sequences(), size};
  std::uint64_t hash = checksum(std::as_bytes(std::span(sizes)));
  for (std::int64_t probe = 0; probe < kProbes; ++probe) {
    const Range part = part_of(size, kProbes, probe);
    hash = checksum(bytes_of(data.read_text(part.begin, std::min(part.size(), kProbeBytes))), hash);
  }
  return hash;
}

}  // namespace

struct TokenFile::Opened {
  Index index;
  File data;

  explicit Opened(const std::string& prefix)
      : index(prefix + ".idx"), data(File::open_input(prefix + ".bin", kRemedy)) {
    index.check_against(data);
  }
};

TokenFile::TokenFile(const std::string& path) : TokenFile(Opened(prefix_of(path))) {}

TokenFile::TokenFile(const Opened& opened)
    : path_(opened.data.path()),
      dtype_code_(opened.index.dtype_code()),
      size_(opened.data.size() / opened.index.token_bytes()),
      fingerprint_(fingerprint_of(opened.index, opened.data)),
      map_(opened.data) {}

void TokenFile::read(std::int64_t first, std::int64_t vocabulary,
                     std::span<std::int32_t> tokens) const {
  expect(first >= 0 && first <= size_ - std::ssize(tokens), "the tokens lie within the file");
  expect(vocabulary - 1 <= std::numeric_limits<std::int32_t>::max(), "tokens fit 32 bits");
  with_token_type(dtype_code_,
                  [&](auto token) { read_as<decltype(token)>(first, vocabulary, tokens); });
}

template <class Token>
void TokenFile::read_as(std::int64_t first, std::int64_t vocabulary,
                        std::span<std::int32_t> tokens) const {
  const std::byte* stored = map_.bytes().data() + first * sizeof(Token);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    Token narrow = 0;
    std::memcpy(&narrow, stored + i * sizeof narrow, sizeof narrow);
    const std::int64_t token = +narrow;
    if (token < 0 || token >= vocabulary) {
      refuse(
          "token {} of {} is {}, outside the model's vocabulary of {}; prepare the data with the "
          "model's tokenizer, or raise model.vocab",
          first + i, path_, token, vocabulary);
    }
    tokens[i] = static_cast<std::int32_t>(token);
  }
}

}  // namespace sennit

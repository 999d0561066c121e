#include "data/token_index.h"

#include <algorithm>
#include <cstring>

#include "data/paging.h"

namespace sennit {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMmapMagic = "MMIDIDX\0\0"sv, kCachedMagic = "TNTIDX\0\0"sv;
constexpr std::string_view kIndexRemedy = "copy the data again, or make it with `sennit prepare`";

}  // namespace

TokenIndex::TokenIndex(const std::string& path, const File& data, std::int64_t probes)
    : path_(path), file_(File::open_input(path, kIndexRemedy)), size_(file_->size()) {
  read_header();
  check_against(data, probes);
  use_map();
}

TokenIndex::TokenIndex(const std::string& path)
    : path_(path), file_(File::open_input(path, kIndexRemedy)), size_(file_->size()) {
  use_map();
  read_header();
}

void TokenIndex::use_map() {
  expect_random_reads(map_.emplace(*file_));
  file_.reset();
}

void TokenIndex::read_header() {
  const std::int64_t length = std::min(size_, std::ssize(kMmapMagic));
  const std::string magic =
      file_ ? file_->read_text(0, length)
            : std::string(reinterpret_cast<const char*>(map_->bytes().data()), length);
  if (kMmapMagic.starts_with(magic)) {
    read_mmap_header();
  } else if (kCachedMagic.starts_with(magic.substr(0, kCachedMagic.size()))) {
    read_cached_header();
  } else {
    reject("lacks the magic MMIDIDX or TNTIDX of a Megatron index");
  }
  if (boundaries_ == 0 || at<std::int64_t>(boundaries_at_) != 0 ||
      at<std::int64_t>(boundaries_at_ + 8 * (boundaries_ - 1)) != sequences_) {
    reject("has document boundaries that do not span its sequences");
  }
}

void TokenIndex::reject(std::string_view problem) const {
  refuse("{} {}; {}", path_, problem, kIndexRemedy);
}

/// The arrays are misaligned, so values are copied out.
template <class T>
T TokenIndex::at(std::int64_t offset) const {
  if (offset + sizeof(T) > size_) reject("is truncated within its header");
  if (file_) return file_->read_value<T>(offset);
  T value{};
  std::memcpy(&value, &map_->bytes()[offset], sizeof value);
  return value;
}

std::int64_t TokenIndex::count_at(std::int64_t offset) const {
  const auto count = at<std::uint64_t>(offset);
  if (count > size_ / 8) reject("is truncated: it lacks entries that it announces");
  return static_cast<std::int64_t>(count);
}

void TokenIndex::read_type(std::uint64_t version, std::uint64_t code) {
  // Fast-LLM's versions have the same magic, and other fields from here on.
  if (version != 1)
    reject(fmt::format("is of version {}, and only version 1 can be read", version));
  const bool floating = code == 6 || code == 7;
  if (floating || code == 0 || code > static_cast<int>(TokenType::u16)) {
    reject(fmt::format("has the {} dtype code {}, but tokens are integers",
                       floating ? "floating-point" : "unknown", code));
  }
  type_ = static_cast<TokenType>(code);
}

void TokenIndex::read_mmap_header() {
  read_type(at<std::uint64_t>(9), at<std::uint8_t>(17));
  sequences_ = count_at(18);
  boundaries_ = count_at(26);
  lengths_at_ = 34;
  starts_at_ = lengths_at_ + 4 * sequences_;
  boundaries_at_ = starts_at_ + 8 * sequences_;
  // Multimodal data adds a byte for each sequence, and no flag says so.
  check_size(sequences_);
}

void TokenIndex::read_cached_header() {
  is_cached_ = true;
  read_type(at<std::uint64_t>(8), at<std::uint64_t>(16));
  if (at<std::int64_t>(24) != width_of(type_))
    reject("has an element size that is not its dtype's");
  sequences_ = count_at(32);
  if (count_at(40) != sequences_) reject("has items that are not sequences of one dimension");
  boundaries_ = count_at(48);
  starts_at_ = 56 + 8 * (sequences_ + 1);
  lengths_at_ = starts_at_ + 8 * (sequences_ + 1);
  boundaries_at_ = lengths_at_ + 8 * sequences_;
  check_size(0);
}

void TokenIndex::check_size(std::int64_t optional_bytes) const {
  const std::int64_t end = boundaries_at_ + 8 * boundaries_;
  if (size_ < end) reject(fmt::format("is truncated, with {} of its {} bytes", size_, end));
  if (size_ != end && size_ != end + optional_bytes) {
    reject(fmt::format("has {} bytes, but its header accounts for {}", size_, end));
  }
}

void TokenIndex::check_against(const File& data, std::int64_t probes) const {
  if (sequences_ == 0) reject("holds no tokens");
  if (bytes_of_sequence(0).begin != 0) reject("does not start at the start of its data");
  const std::int64_t joints = sequences_ - 1, parts = std::min(joints, probes);
  for (std::int64_t part = 0; part < parts; ++part) {
    const std::int64_t i = part_of(joints, parts, part).end;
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

Range TokenIndex::bytes_of_sequence(std::int64_t i) const {
  constexpr std::int64_t kMost = std::int64_t{1} << 58;  // so that nothing below overflows
  const std::int64_t width = width_of(type_), unit = is_cached_ ? width : 1;
  const auto start = at<std::int64_t>(starts_at_ + 8 * i);
  const std::int64_t length =
      is_cached_ ? at<std::int64_t>(lengths_at_ + 8 * i) : at<std::int32_t>(lengths_at_ + 4 * i);
  if (length < 0 || length > kMost || start < 0 || start > kMost || start * unit % width != 0) {
    reject(fmt::format("has an impossible length or offset for sequence {}", i));
  }
  return {start * unit, start * unit + length * width};
}

std::int64_t TokenIndex::start_of_document(std::int64_t i) const {
  const auto sequence = at<std::int64_t>(boundaries_at_ + 8 * i);
  if (sequence < 0 || sequence > sequences_) {
    reject(fmt::format("has an impossible boundary for document {}", i));
  }
  const std::int64_t byte = sequence < sequences_ ? bytes_of_sequence(sequence).begin
                                                  : bytes_of_sequence(sequence - 1).end;
  return byte / width_of(type_);
}

std::int64_t TokenIndex::end_of_document(std::int64_t token) const {
  // The token lies between the boundaries `low` and `high`, even in an index that is out of order.
  std::int64_t low = 0, high = boundaries_ - 1;
  while (high - low > 1) {
    const std::int64_t middle = low + (high - low) / 2;
    (start_of_document(middle) <= token ? low : high) = middle;
  }
  return start_of_document(high);
}

}  // namespace sennit

#include "data/conversation_file.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/error.h"
#include "data/paging.h"
#include "storage/chunks.h"

namespace sennit {
namespace {

constexpr std::int64_t kAlignment = 8;
/// How many of the latest samples still take conversations. A resumed run relies on meeting the
/// same samples, so the packing cannot change.
constexpr std::int64_t kOpenSamples = 128;

}  // namespace

ConversationFile::ConversationFile(const std::string& path) : ConversationFile(File::open(path)) {}

ConversationFile::ConversationFile(const File& file)
    : path_(file.path()), header_(file.read_value<ConversationHeader>(0)), map_(file) {
  expect_random_reads(map_);
  require(header_.magic == ConversationHeader::kMagic && header_.seq_len > 0 &&
          header_.samples > 0);
  Bytes rest = map_.bytes().subspan(sizeof(ConversationHeader));
  require(std::ssize(rest) % kAlignment == 0);
  const auto take = [&]<class T>(std::span<const T>& array, std::int64_t count) {
    require(count >= 0 && count <= static_cast<std::int64_t>(rest.size() / sizeof(T)));
    array = {reinterpret_cast<const T*>(rest.data()), static_cast<std::size_t>(count)};
    rest = rest.subspan(round_up(std::ssize(std::as_bytes(array)), kAlignment));
  };
  take(tokens_, header_.tokens);
  take(is_answer_, header_.tokens);
  take(inputs_, header_.conversations);
  take(sample_ends_, header_.samples);
  take(description_, header_.description_bytes);
  take(warnings_, header_.warning_bytes);
  require(rest.empty());
}

std::span<const Range> ConversationFile::inputs_of(std::int64_t sample) const {
  expect(sample >= 0 && sample < header_.samples, "a sample lies within its source");
  const Range own{sample > 0 ? sample_ends_[sample - 1] : 0, sample_ends_[sample]};
  require(own.begin >= 0 && !own.empty() && own.end <= header_.conversations);
  const std::span<const Range> inputs = inputs_.subspan(own.begin, own.size());
  std::int64_t space = header_.seq_len;
  for (const Range each : inputs) {
    require(each.begin >= 0 && !each.empty() && each.end < header_.tokens && each.size() <= space);
    space -= each.size();
    fetch_pages(std::as_bytes(tokens_.subspan(each.begin, each.size() + 1)));
    fetch_pages(std::as_bytes(is_answer_.subspan(each.begin, each.size() + 1)));
  }
  return inputs;
}

void ConversationFile::require(bool is_sound) const {
  if (!is_sound) fail("{} is damaged; remove it, and the next start makes it again", path_);
}

void ConversationWriter::Output::append(Bytes bytes) {
  file.write(size, bytes);
  size += std::ssize(bytes);
}

void ConversationWriter::Output::append(const Output& other) {
  for_each_chunk(other.file, [&](Bytes chunk) { append(chunk); });
}

void ConversationWriter::Output::align() {
  constexpr std::array<std::byte, kAlignment> kZeros{};
  append(Bytes(kZeros).first(round_up(size, kAlignment) - size));
}

std::uint64_t ConversationWriter::Output::checksum(std::uint64_t seed) const {
  return checksum_of(file, seed);
}

ConversationWriter::ConversationWriter(const std::string& path, const std::string& scratch,
                                       std::int64_t seq_len, bool in_pairs)
    : header_{.seq_len = seq_len},
      main_{File::create(path), sizeof(ConversationHeader)},
      is_answer_{File::create_unnamed(scratch)},
      ends_{File::create_unnamed(scratch)},
      inputs_{File::create_unnamed(scratch)},
      sample_ends_{File::create_unnamed(scratch)},
      in_pairs_(in_pairs) {}

void ConversationWriter::add(std::span<const std::int32_t> tokens,
                             std::span<const std::uint8_t> is_answer,
                             std::span<const std::int64_t> lengths) {
  const std::int64_t first = header_.tokens;
  std::vector<std::int64_t> ends;
  for (const std::int64_t length : lengths) {
    // A conversation's last token is only a target, and takes no space.
    pack({header_.tokens, header_.tokens + length - 1});
    ends.push_back(header_.tokens += length);
  }
  expect(header_.tokens - first == std::ssize(tokens) && is_answer.size() == tokens.size(),
         "the conversations fill their tokens");
  header_.conversations += std::ssize(lengths);
  header_.answer_tokens += std::ranges::count(is_answer, 1);
  tokens_checksum_.add(std::as_bytes(tokens));
  main_.append(std::as_bytes(tokens));
  is_answer_.append(std::as_bytes(is_answer));
  ends_.append(std::as_bytes(std::span(ends)));
  close_samples(kOpenSamples);
}

/// First fit. A pair's second conversation joins the first.
void ConversationWriter::pack(Range inputs) {
  const auto fits = [&](const OpenSample& sample) {
    return in_pairs_ ? sample.inputs.size() == 1 : sample.space >= inputs.size();
  };
  auto chosen =
      std::find_if(open_.end() - std::min(kOpenSamples, std::ssize(open_)), open_.end(), fits);
  if (chosen == open_.end()) chosen = open_.insert(open_.end(), {header_.seq_len, {}});
  expect(!inputs.empty() && inputs.size() <= chosen->space, "a conversation fits its sample");
  chosen->space -= inputs.size();
  chosen->inputs.push_back(inputs);
}

void ConversationWriter::close_samples(std::int64_t left) {
  const std::int64_t before = inputs_.size / std::int64_t{sizeof(Range)};
  std::vector<Range> inputs;
  std::vector<std::int64_t> ends;
  for (; std::ssize(open_) > left; open_.pop_front()) {
    inputs.insert(inputs.end(), open_.front().inputs.begin(), open_.front().inputs.end());
    ends.push_back(before + std::ssize(inputs));
  }
  header_.samples += std::ssize(ends);
  inputs_.append(std::as_bytes(std::span(inputs)));
  sample_ends_.append(std::as_bytes(std::span(ends)));
}

void ConversationWriter::finish(std::string_view description, std::string_view warnings) {
  close_samples(0);
  // Checkpoints know a source by this, so it cannot change either.
  header_.fingerprint = ends_.checksum(is_answer_.checksum(tokens_checksum_.take()));
  header_.description_bytes = std::ssize(description);
  header_.warning_bytes = std::ssize(warnings);
  for (const Output* array : {&is_answer_, &inputs_, &sample_ends_}) {
    main_.align();
    main_.append(*array);
  }
  for (const std::string_view text : {description, warnings}) {
    main_.append(bytes_of(text));
    main_.align();
  }
  main_.file.write(0, std::as_bytes(std::span(&header_, 1)));
  main_.file.finish();
}

}  // namespace sennit

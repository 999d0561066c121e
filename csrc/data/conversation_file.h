#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/box.h"
#include "storage/checksum.h"
#include "storage/file.h"

// A file of tokenized conversations, packed into samples. It is a cache, so its layout may change
// together with its magic number. The header is followed by these arrays, each on a multiple of 8:
//
//   int32  tokens[tokens]          of all conversations, end to end
//   uint8  is_answer[tokens]       whether predicting the token counts
//   Range  inputs[conversations]   in `tokens`, in the order of the samples
//   int64  sample_ends[samples]    in `inputs`
//   char   description[], warnings[]

namespace sennit {

struct ConversationHeader {
  static constexpr std::uint64_t kMagic = 0x3173'7461'6863'6e73;  // "snchats1"

  std::uint64_t magic = kMagic;
  std::uint64_t fingerprint = 0;
  std::int64_t seq_len = 0, tokens = 0, answer_tokens = 0, conversations = 0, samples = 0;
  std::int64_t description_bytes = 0, warning_bytes = 0;
};

/// Reads in place, so opening takes the same time and memory for any size.
class ConversationFile {
 public:
  /// Throws an Error if the file is absent or not whole.
  explicit ConversationFile(const std::string& path);

  const ConversationHeader& header() const { return header_; }
  std::span<const std::int32_t> tokens() const { return tokens_; }
  std::span<const std::uint8_t> is_answer() const { return is_answer_; }
  /// Of each of a sample's conversations. The targets are one token further on.
  /// Their pages are asked for at once.
  std::span<const Range> inputs_of(std::int64_t sample) const;
  /// For people: what the records held, and what was left out of them.
  std::string description() const { return {description_.begin(), description_.end()}; }
  std::string warnings() const { return {warnings_.begin(), warnings_.end()}; }

 private:
  explicit ConversationFile(const File& file);
  void require(bool is_sound) const;

  std::string path_;
  ConversationHeader header_;
  MemoryMap map_;
  std::span<const std::int32_t> tokens_;
  std::span<const std::uint8_t> is_answer_;
  std::span<const Range> inputs_;
  std::span<const std::int64_t> sample_ends_;
  std::span<const char> description_, warnings_;
};

/// Packs whole conversations into samples, in nearly their own order, and in constant memory.
class ConversationWriter {
 public:
  /// The arrays wait in files without names in `scratch`, until `finish` joins them. With
  /// `in_pairs`, each two conversations are a sample, which they have to fit.
  ConversationWriter(const std::string& path, const std::string& scratch, std::int64_t seq_len,
                     bool in_pairs = false);

  /// Conversations end to end. Each has 2 to seq_len + 1 tokens.
  void add(std::span<const std::int32_t> tokens, std::span<const std::uint8_t> is_answer,
           std::span<const std::int64_t> lengths);
  /// Completes the file, and syncs it.
  void finish(std::string_view description, std::string_view warnings);

 private:
  /// A file that is written from its start to its end.
  struct Output {
    File file;
    std::int64_t size = 0;

    void append(Bytes bytes);
    void append(const Output& other);
    void align();
    std::uint64_t checksum(std::uint64_t seed) const;
  };
  struct OpenSample {
    std::int64_t space = 0;
    std::vector<Range> inputs;
  };

  void pack(Range inputs);
  /// Writes out the oldest samples, until `left` are open.
  void close_samples(std::int64_t left);

  ConversationHeader header_;
  Output main_, is_answer_, ends_, inputs_, sample_ends_;
  bool in_pairs_;
  RunningChecksum tokens_checksum_;
  std::deque<OpenSample> open_;
};

}  // namespace sennit

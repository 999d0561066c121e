#include "data/token_header.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <string_view>
#include <utility>

namespace sennit {
namespace {

constexpr std::int64_t kShardHeaderBytes = 1024, kMostNpyHeaderBytes = 1 << 16;
constexpr std::int32_t kLlmcGpt2 = 20240520, kLlmcLlama3 = 20240801, kLlmcChoices = 20240522;
constexpr std::string_view kLlmqMagic = "BIN.TOK\n", kNpyMagic = "\x93NUMPY";

[[noreturn]] void reject(const File& file, std::string_view problem) {
  refuse("{} {}; copy the data again, or make it with `sennit prepare`", file.path(), problem);
}

void require_header(const File& file, std::int64_t bytes) {
  if (file.size() < bytes) reject(file, "is truncated within its header");
}

TokenHeader of_count(const File& file, const TokenHeader& header, std::int64_t tokens) {
  const std::int64_t body = file.size() - header.bytes, width = width_of(header.type);
  if (body / width < tokens) {
    reject(file, fmt::format("is truncated, with {} of its {} tokens", body / width, tokens));
  }
  if (tokens < 0 || body != tokens * width) {
    reject(file, fmt::format("has {} bytes of tokens, but its header announces {} of {} bytes each",
                             body, tokens, width));
  }
  return header;
}

std::array<std::int32_t, 7> shard_words(const File& file) {
  require_header(file, kShardHeaderBytes);
  return file.read_value<std::array<std::int32_t, 7>>(0);
}

TokenHeader read_llmc(const File& file) {
  const auto words = shard_words(file);
  if (words[0] == kLlmcChoices) reject(file, "holds llm.c's multiple-choice examples, not text");
  const bool is_gpt2 = words[0] == kLlmcGpt2;
  if (words[1] != (is_gpt2 ? 1 : 7)) {
    reject(file, fmt::format("is an llm.c shard of the unknown version {}", words[1]));
  }
  return of_count(file, {is_gpt2 ? TokenType::u16 : TokenType::u32, kShardHeaderBytes}, words[2]);
}

TokenHeader read_llmq(const File& file) {
  const auto words = shard_words(file);
  const std::int32_t version = words[2], width = words[3], tokens = words[4], masked = words[6];
  if ((version != 1 && version != 2) || (width != 2 && width != 4)) {
    reject(file, fmt::format("is an llmq shard of version {} with tokens of {} bytes, which is "
                             "not a known form",
                             version, width));
  }
  if (masked != 0) {
    refuse("{} is an llmq shard with a loss mask, which is not read; use data.format: chat",
           file.path());
  }
  return of_count(file, {width == 2 ? TokenType::u16 : TokenType::u32, kShardHeaderBytes}, tokens);
}

/// What lies between `before` and the next `end`, in a Python dictionary without its spaces.
std::string_view entry_of(const File& file, std::string_view dictionary, std::string_view before,
                          char end) {
  const std::size_t at = dictionary.find(before);
  const std::string_view rest = at == dictionary.npos ? "" : dictionary.substr(at + before.size());
  if (rest.find(end) == rest.npos) reject(file, "has a NumPy header that is not a plain array's");
  return rest.substr(0, std::min<std::size_t>(rest.find(end), 80));
}

TokenHeader read_npy(const File& file) {
  require_header(file, 12);
  const int version = file.read_value<std::uint8_t>(6);
  if (version < 1 || version > 3) reject(file, fmt::format("is of NumPy's version {}", version));
  const std::int64_t start = version == 1 ? 10 : 12;
  const std::int64_t length =
      version == 1 ? file.read_value<std::uint16_t>(8) : file.read_value<std::uint32_t>(8);
  if (length > kMostNpyHeaderBytes) reject(file, "has a NumPy header of over 64 KiB");
  require_header(file, start + length);
  std::string dictionary = file.read_text(start, length);
  std::erase_if(dictionary, [](char c) { return c <= ' ' || c > '~'; });
  std::replace(dictionary.begin(), dictionary.end(), '"', '\'');

  using enum TokenType;
  constexpr std::pair<std::string_view, TokenType> kTypes[] = {
      {"|u1", u8},  {"|i1", i8},  {"<u2", u16}, {"<i2", i16},
      {"<u4", u32}, {"<i4", i32}, {"<u8", u64}, {"<i8", i64}};
  const std::string_view name = entry_of(file, dictionary, "'descr':'", '\'');
  const auto* type = std::find_if(std::begin(kTypes), std::end(kTypes),
                                  [&](const auto& each) { return each.first == name; });
  if (type == std::end(kTypes)) {
    refuse("{} has the dtype {}; save tokens as little-endian integers", file.path(), name);
  }
  const std::string_view shape = entry_of(file, dictionary, "'shape':(", ')');
  const char* end = shape.data() + shape.size();
  std::int64_t tokens = 0;
  const auto [rest, error] = std::from_chars(shape.data(), end, tokens);
  if (error != std::errc() || std::string_view(rest, end) != ",") {
    refuse("{} has the shape ({}); save tokens in one dimension", file.path(), shape);
  }
  return of_count(file, {type->second, start + length}, tokens);
}

TokenHeader read_bare(const File& file, std::optional<TokenType> type) {
  // Bare tokens are often saved as .npy too, by numpy.memmap.
  if (!file.path().ends_with(".bin") && !file.path().ends_with(".npy")) {
    refuse(
        "{} is not a token file; turn text into one with `sennit prepare`, or set data.format to "
        "chat for conversations",
        file.path());
  }
  if (!type) {
    refuse(
        "{} has no header, and no .idx beside it; restore its index, or set data.dtype if it is "
        "bare tokens, such as nanoGPT's uint16",
        file.path());
  }
  if (file.size() % width_of(*type) != 0) {
    refuse("{} is truncated within a token, or data.dtype is not its type", file.path());
  }
  return {*type};
}

}  // namespace

TokenHeader read_token_header(const File& file, std::optional<TokenType> bare) {
  const std::string start = file.read_text(0, std::min<std::int64_t>(file.size(), 32));
  std::int32_t word = 0;
  std::memcpy(&word, start.data(), std::min(sizeof word, start.size()));
  if (word == kLlmcGpt2 || word == kLlmcLlama3 || word == kLlmcChoices) return read_llmc(file);
  if (start.starts_with(kLlmqMagic)) return read_llmq(file);
  if (start.starts_with(kNpyMagic)) return read_npy(file);
  if (start.starts_with("fast_llm_prepared_dataset")) {
    refuse("{} is in Fast-LLM's format, which is not read; use `sennit prepare` on its text",
           file.path());
  }
  return read_bare(file, bare);
}

}  // namespace sennit

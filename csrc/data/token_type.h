#pragma once

#include <cstdint>

namespace sennit {

/// How a file stores a token. Up to `u16`, the values are Megatron's dtype codes.
enum class TokenType : std::uint8_t { u8 = 1, i8, i16, i32, i64, u16 = 8, u32, u64 };

/// Calls `work` with a value of the type.
template <class Work>
void with_token_type(TokenType type, const Work& work) {
  switch (type) {
    case TokenType::u8: return work(std::uint8_t{});
    case TokenType::i8: return work(std::int8_t{});
    case TokenType::i16: return work(std::int16_t{});
    case TokenType::i32: return work(std::int32_t{});
    case TokenType::i64: return work(std::int64_t{});
    case TokenType::u16: return work(std::uint16_t{});
    case TokenType::u32: return work(std::uint32_t{});
    case TokenType::u64: return work(std::uint64_t{});
  }
}

inline std::int64_t width_of(TokenType type) {
  std::int64_t bytes = 0;
  with_token_type(type, [&](auto token) { bytes = sizeof token; });
  return bytes;
}

}  // namespace sennit

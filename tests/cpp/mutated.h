#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/random.h"

namespace sennit::testing {

/// `text` after a few edits, chosen by `seed`, of the kinds that break parsers.
inline std::string mutated(std::string text, std::uint64_t seed) {
  using namespace std::string_view_literals;
  constexpr std::string_view fragments[] = {"0",
                                            "7",
                                            "-1",
                                            "1e9",
                                            "9223372036854775807",
                                            "18446744073709551615",
                                            "null",
                                            "[]",
                                            "{}",
                                            ",",
                                            "\"",
                                            "/",
                                            "\0"sv,
                                            "\xff\xff\xff\x7f",
                                            "\xff\xff\xff\xff\xff\xff\xff\x7f",
                                            "\x80"};
  std::uint64_t draws = 0;
  const auto below = [&](std::size_t n) {
    return random::fold(random::fold(1, seed), draws++) % n;
  };
  for (std::size_t edits = 1 + below(2); edits > 0 && !text.empty(); --edits) {
    const std::size_t at = below(text.size());
    const std::string_view fragment = fragments[below(std::size(fragments))];
    const std::size_t digit = text.find_first_of("0123456789", at);
    switch (below(8)) {
      case 0: text.erase(at, 1 + below(16)); break;
      case 1: text.insert(at, fragment); break;
      case 2:
      case 3: text.replace(at, fragment.size(), fragment); break;
      case 4:
      case 5: text.replace(digit == std::string::npos ? at : digit, 1, fragment); break;
      default: text[at] = static_cast<char>(text[at] ^ 1 << below(8));
    }
  }
  return text;
}

}  // namespace sennit::testing

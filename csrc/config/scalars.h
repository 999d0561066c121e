#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The spellings of single values. A parser gives nothing for text that is not of its kind.
namespace sennit::config {

/// Finite, such as 0.0001, 1e-4 or 1_000.
std::optional<double> parse_number(std::string_view text);
/// Any number that is whole, such as 1e9.
std::optional<std::int64_t> parse_integer(std::string_view text);
std::optional<bool> parse_boolean(std::string_view text);
/// Seconds, from such as 30s, 10min or 2h.
std::optional<double> parse_duration(std::string_view text);
/// Bytes, from such as 4096, 512MB or 4GiB.
std::optional<std::int64_t> parse_size(std::string_view text);

/// The shortest text that gives `number` back, with a point so that no reader takes it for a whole
/// number or for text.
std::string format_number(double number);

/// Replaces ${NAME} and a leading ~ from the environment, and $$ by $. Refuses any other $.
std::string expand_path(std::string_view path);
/// The text that expands to `path`.
std::string escape_path(std::string_view path);

std::string lowercase(std::string_view text);
constexpr bool is_control(char c) { return static_cast<unsigned char>(c) < 0x20 || c == 0x7f; }
/// The length of the longest start of `text` that is valid UTF-8.
std::size_t utf8_prefix(std::string_view text);

/// How many typing slips lie between two words: a letter added, lost, changed, or two swapped.
std::size_t edit_distance(std::string_view a, std::string_view b);

}  // namespace sennit::config

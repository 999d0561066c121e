#include "config/scalars.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <initializer_list>
#include <vector>

#include "core/error.h"

namespace sennit::config {
namespace {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

template <class T>
std::optional<T> parse(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string digits;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool between_digits =
        i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (text[i] != '_' || !between_digits) digits += text[i];
  }
  T number{};
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  if (error != std::errc() || stop != end) return std::nullopt;
  return number;
}

std::optional<std::int64_t> to_integer(std::optional<double> number) {
  if (!number || *number != std::trunc(*number) || std::abs(*number) >= 0x1p63) return std::nullopt;
  return static_cast<std::int64_t>(*number);
}

struct Unit {
  std::string_view suffix;
  double scale;
};

std::optional<double> parse_quantity(std::string_view text, std::initializer_list<Unit> units) {
  for (const auto& [suffix, scale] : units) {
    if (!text.ends_with(suffix)) continue;
    std::string_view amount = text.substr(0, text.size() - suffix.size());
    if (amount.ends_with(' ')) amount.remove_suffix(1);
    const std::optional<double> number = parse_number(amount);
    if (number && std::isfinite(*number * scale)) return *number * scale;
  }
  return std::nullopt;
}

std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  // An empty one would turn ${SCRATCH}/run into /run.
  if (value == nullptr || *value == '\0') refuse("the environment variable {} is not set", name);
  const std::string_view text = value;
  if (utf8_prefix(text) < text.size()) refuse("the environment variable {} is not UTF-8", name);
  return value;
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  const std::optional<double> number = parse<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  const std::optional<std::int64_t> exact = parse<std::int64_t>(text);
  return exact ? exact : to_integer(parse_number(text));
}

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lowercase(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<double> parse_duration(std::string_view text) {
  return parse_quantity(text, {{"s", 1}, {"min", 60}, {"h", 3600}});
}

std::optional<std::int64_t> parse_size(std::string_view text) {
  const std::initializer_list<Unit> units = {{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                             {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                             {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::optional<double> bytes = parse_quantity(lowercase(text), units);
  return bytes ? to_integer(std::round(*bytes)) : parse_integer(text);
}

std::string format_number(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string expand_path(std::string_view path) {
  std::string expanded;
  if (path == "~" || path.starts_with("~/")) {
    expanded = variable("HOME");
    path.remove_prefix(1);
  }
  while (!path.empty()) {
    std::size_t taken = 1;
    if (path.starts_with("$$")) {
      expanded += '$';
      taken = 2;
    } else if (path.starts_with('$')) {
      const std::size_t close = path.find('}');
      if (!path.starts_with("${") || close == std::string_view::npos || close == 2) {
        refuse("a variable is written ${{NAME}}, and a dollar sign $$");
      }
      expanded += variable(std::string(path.substr(2, close - 2)));
      taken = close + 1;
    } else {
      expanded += path[0];
    }
    path.remove_prefix(taken);
  }
  return expanded;
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char c : path) escaped.append(c == '$' ? 2 : 1, c);
  return escaped;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::size_t utf8_prefix(std::string_view text) {
  constexpr std::uint32_t kLeastOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  std::size_t at = 0;
  while (at < text.size()) {
    const auto lead = static_cast<unsigned char>(text[at]);
    const int length = std::countl_one(lead);
    if (length == 1 || length > 4 || at + length > text.size()) return at;
    std::uint32_t point = lead & (0x7fU >> length);
    for (int i = 1; i < length; ++i) {
      if ((text[at + i] & 0xc0) != 0x80) return at;
      point = point << 6 | (text[at + i] & 0x3f);
    }
    const bool is_surrogate = point >= 0xd800 && point <= 0xdfff;
    if (point < kLeastOfLength[length] || point > 0x10ffff || is_surrogate) return at;
    at += std::max(length, 1);
  }
  return at;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> table((a.size() + 1) * (b.size() + 1));
  const auto cost = [&](std::size_t i, std::size_t j) -> std::size_t& {
    return table[i * (b.size() + 1) + j];
  };
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost(i, j) = i + j;
        continue;
      }
      cost(i, j) = std::min({cost(i - 1, j) + 1, cost(i, j - 1) + 1,
                             cost(i - 1, j - 1) + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost(i, j) = std::min(cost(i, j), cost(i - 2, j - 2) + 1);
      }
    }
  }
  return table.back();
}

}  // namespace sennit::config

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sennit {

/// Whether all of `name` fits `pattern`, in which `*` is any text and `?` any character.
bool matches(std::string_view pattern, std::string_view name);

/// Such as "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// Such as "0-3,8".
std::string format_runs(const std::vector<int>& numbers);
/// Such as "rank 2" or "ranks 0-3,8". A long list is cut short.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace sennit

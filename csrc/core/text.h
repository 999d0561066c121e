#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sennit {

/// Whether all of `name` fits `pattern`, in which `*` is any text and `?` any character.
bool matches(std::string_view pattern, std::string_view name);

/// Such as "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

}  // namespace sennit

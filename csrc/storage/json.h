#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

// Strict reading of JSON that comes from files. Each function refuses with a phrase that says what
// is wrong, and the caller adds the path. This header is heavy: include it in sources only.
namespace sennit::json {

using Value = nlohmann::json;

/// Also refuses a repeated key and deep nesting.
Value parse(std::string_view text);

/// The member `key` of `parent`, which must have one of that type.
const Value::object_t& object(const Value& parent, const char* key);
const Value::array_t& array(const Value& parent, const char* key);
const std::string& text(const Value& parent, const char* key);
/// A count is an integer from 0 to 2^63 - 1.
std::int64_t count(const Value& parent, const char* key);
std::vector<std::int64_t> counts(const Value& parent, const char* key);

}  // namespace sennit::json

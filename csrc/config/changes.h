#pragma once

#include <string>
#include <vector>

namespace sennit {

/// A line for each key whose value differs between two results of `to_yaml`. They are compared as
/// text, so the older may come from any release.
std::vector<std::string> changed_settings(const std::string& before, const std::string& after);

}  // namespace sennit

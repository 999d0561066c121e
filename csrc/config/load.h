#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/config.h"

namespace sennit {

/// Reads the YAML file and those that it extends, then applies overrides such as
/// "optimizer.lr=1e-4". One Refusal names every problem.
Config load_config(const std::optional<std::string>& path,
                   const std::vector<std::string>& overrides);

/// Every key that has a value. It loads back to an equal config.
std::string to_yaml(const Config& config);

/// Every key, by section, with null for one that is unset or `auto`.
std::string to_json(const Config& config);

/// A Markdown table of each section's keys.
std::string config_reference();

}  // namespace sennit

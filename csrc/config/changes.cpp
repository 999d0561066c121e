#include "config/changes.h"

#include <fmt/core.h>

#include <array>
#include <map>
#include <sstream>

#include "config/load.h"

namespace sennit {

std::vector<std::string> changed_settings(const std::string& before, const std::string& after) {
  std::map<std::string, std::array<std::string, 2>> values;
  // An older release knew fewer keys, and ran as if the others had their defaults.
  const std::string defaults = to_yaml({});
  for (const int side : {0, 1}) {
    std::istringstream lines(defaults + (side == 0 ? before : after));
    std::string section;
    for (std::string line; std::getline(lines, line);) {
      const std::size_t colon = line.find(':');
      if (!line.starts_with("  ")) {
        section = line.substr(0, colon);
      } else if (colon != std::string::npos) {
        values[section + "." + line.substr(2, colon - 2)][side] = line.substr(colon + 1);
      }
    }
  }
  values.erase("train.stop_at");  // it belongs to one job, not to the run
  std::vector<std::string> changes;
  const auto spell = [](const std::string& value) { return value.empty() ? " unset" : value; };
  for (const auto& [key, both] : values) {
    if (both[0] == both[1]) continue;
    changes.push_back(fmt::format("{} was{}, and is now{}", key, spell(both[0]), spell(both[1])));
  }
  return changes;
}

}  // namespace sennit

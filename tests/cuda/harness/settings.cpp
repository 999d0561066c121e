#include <cstdio>
#include <cstdlib>
#include <map>

#include "harness.h"

namespace harness {
namespace {

struct Counts {
  ~Counts() {
    if (setting("REPORT").empty()) return;
    std::string line = "harness counts:";
    for (const auto& [what, count] : by_name) line += fmt::format(" {}={}", what, count);
    std::fputs((line + "\n").c_str(), stderr);
  }

  std::map<std::string_view, int64_t> by_name;
} counts;

}  // namespace

std::string setting(const std::string& name, const std::string& otherwise) {
  const char* value = std::getenv(("HARNESS_" + name).c_str());
  return value == nullptr ? otherwise : value;
}

std::string fault(const std::string& kind) {
  const std::string planted = setting("FAULT");
  return planted.starts_with(kind + ":") ? planted.substr(kind.size() + 1) : "";
}

void violation(const std::string& message) {
  std::fputs(("harness: " + message + "\n").c_str(), stderr);
  std::_Exit(70);
}

void count(std::string_view what) { ++counts.by_name[what]; }

int architecture() { return std::stoi(setting("SM", "90")); }

}  // namespace harness

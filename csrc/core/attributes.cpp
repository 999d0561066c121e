#include "core/attributes.h"

#include <mutex>
#include <set>
#include <string>

namespace sennit {

std::string_view intern(std::string_view name) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::lock_guard lock(mutex);
  return *names.emplace(name).first;
}

}  // namespace sennit

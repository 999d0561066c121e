#include "checkpoint/levels.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "checkpoint/manifest.h"
#include "comm/world.h"
#include "storage/checksum.h"
#include "storage/file.h"

namespace sennit {

std::string node_name() {
  const char* given = std::getenv("SENNIT_NODE");
  if (given == nullptr || *given == '\0') return host_name();
  if (!is_plain_name(given)) refuse("SENNIT_NODE is '{}', but has to be a name without '/'", given);
  return given;
}

std::optional<std::string> Places::root(Level level) const {
  expect(level != Level::shared, "only node levels have roots");
  std::optional<std::string> base = level == Level::memory ? memory_dir : local_dir;
  if (!base) return std::nullopt;
  constexpr std::string_view kMark = "{node}";
  for (std::size_t at = 0; (at = base->find(kMark, at)) != std::string::npos; at += node.size()) {
    base->replace(at, kMark.size(), node);
  }
  return fmt::format("{}/sennit-{}-{}-{:016x}-{}", canonical_path(*base), name_of(level),
                     ::geteuid(), checksum(bytes_of(canonical_path(run_dir))), node);
}

std::vector<std::string> Places::jobs(Level level) const {
  const std::optional<std::string> path = root(level);
  return path && is_own_directory(*path) ? list_directory(*path) : std::vector<std::string>();
}

Nodes::Nodes(World& world, const std::string& own_name) {
  std::map<std::string, int> numbers;
  for (const std::string& name : tell_all(world, own_name)) {
    const auto [entry, is_new] = numbers.try_emplace(name, count());
    if (is_new) ranks_.emplace_back();
    ranks_[entry->second].push_back(static_cast<int>(node_of_.size()));
    node_of_.push_back(entry->second);
  }
}

void release_memory(const Places& places) {
  const std::optional<std::string> root = places.root(Level::memory);
  if (root && is_own_directory(*root)) remove_path(*root);
}

}  // namespace sennit

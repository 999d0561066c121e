#include "program/passes/window.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sennit::passes {

std::vector<Stay> plan_stays(const std::vector<std::vector<int>>& uses,
                             std::span<const std::int64_t> sizes, std::int64_t capacity) {
  const int end = static_cast<int>(uses.size());
  std::vector<Stay> stays;
  std::vector<int> current(sizes.size(), -1);  // each group's stay, while it lasts
  std::set<std::pair<int, int>> idle_since;    // last use, and group
  std::int64_t filled = 0;
  int room_from = 0;
  for (int now = 0; now < end; ++now) {
    for (const int group : uses[now]) {
      if (const int stay = current[group]; stay >= 0) {
        idle_since.erase({std::exchange(stays[stay].last_use, now), group});
        idle_since.emplace(now, group);
      }
    }
    for (const int group : uses[now]) {
      if (current[group] >= 0) continue;
      while (sizes[group] > capacity - filled) {
        const int idlest = idle_since.extract(idle_since.begin()).value().second;
        Stay& victim = stays[std::exchange(current[idlest], -1)];
        victim.leave = now;
        room_from = std::max(room_from, victim.last_use + 1);
        filled -= sizes[idlest];
      }
      filled += sizes[group];
      current[group] = static_cast<int>(stays.size());
      idle_since.emplace(now, group);
      stays.push_back({group, room_from, now, now, end});
    }
  }
  return stays;
}

}  // namespace sennit::passes

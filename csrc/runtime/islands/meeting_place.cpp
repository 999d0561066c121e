#include "runtime/islands/meeting_place.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "checkpoint/steps.h"
#include "checkpoint/verified_read.h"
#include "comm/exchange.h"
#include "comm/trees.h"
#include "storage/file.h"

namespace sennit {
namespace {

constexpr std::string_view kIsland = "island-", kAnnounced = ".announced", kJson = ".json";

std::string name_of_change(const Membership& round, int island) {
  return fmt::format("{}{}-step-{}-from-{:016x}", kIsland, island, round.step, round.anchor);
}

/// By a listing, since a network file system remembers for a while that a lookup has failed.
bool is_listed(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return std::ranges::binary_search(list_directory(path.substr(0, slash)), path.substr(slash + 1));
}

template <class Place>
void place_unless_taken(const std::string& path, const Place& place) {
  const std::string parent = path.substr(0, path.rfind('/'));
  make_directories(parent);
  try {
    place();
  } catch (const FileError&) {
    if (!is_listed(path)) throw;
  }
  sync_directory(parent);
}

}  // namespace

std::int64_t MeetingPlace::newest_round() const {
  std::int64_t newest = 0;
  for (std::string_view name : list_directory(directory_ + "/rounds")) {
    if (!name.ends_with(kJson)) continue;
    name.remove_suffix(kJson.size());
    newest = std::max(newest, parse_step(name).value_or(0));
  }
  return newest;
}

std::string MeetingPlace::round_path(std::int64_t number) const {
  return fmt::format("{}/rounds/{:08}{}", directory_, number, kJson);
}

void MeetingPlace::decide(const Membership& round, const std::string& scratch) const {
  const std::string draft = fmt::format("{}/round-{}", scratch, round.number);
  const std::string path = round_path(round.number);
  write_file(draft, bytes_of(encode_round(round)));
  place_unless_taken(path, [&] { make_hard_link(draft, path); });
  remove_path(draft);
}

std::string MeetingPlace::changes_of(std::int64_t number) const {
  return fmt::format("{}/changes/{:08}", directory_, number);
}

void MeetingPlace::announce(std::int64_t number, int island) const {
  // The round may be over and removed by now. At worst the others do not wait.
  BestEffort()([&] {
    make_directories(changes_of(number));
    write_file(fmt::format("{}/{}{}{}", changes_of(number), kIsland, island, kAnnounced), {});
  });
}

MeetingPlace::Attendance MeetingPlace::attendance(const Membership& round) const {
  Attendance found;
  for (const std::string& name : list_directory(changes_of(round.number))) {
    if (!name.starts_with(kIsland)) continue;
    int island = 0;
    std::from_chars(name.data() + kIsland.size(), name.data() + name.size(), island);
    if (name.ends_with(kAnnounced)) found.announced.insert(island);
    if (name == name_of_change(round, island)) found.finished.insert(island);
  }
  return found;
}

std::string MeetingPlace::change_path(const Membership& round, int island) const {
  return fmt::format("{}/{}", changes_of(round.number), name_of_change(round, island));
}

void MeetingPlace::publish_change(const std::string& draft, const Membership& round,
                                  int island) const {
  const std::string path = change_path(round, island);
  try {
    place_unless_taken(path, [&] { rename_path(draft, path); });
  } catch (const FileError&) {
    if (newest_round() < round.number) throw;
  }
  remove_path(draft);
}

void MeetingPlace::remove_changes_before(std::int64_t number) const {
  for (const std::string& name : list_directory(directory_ + "/changes")) {
    if (parse_step(name).value_or(number) >= number) continue;
    BestEffort()([&] { remove_path(fmt::format("{}/changes/{}", directory_, name)); });
  }
}

std::optional<std::int64_t> MeetingPlace::newest_anchor_step() const {
  for (;;) {
    const std::vector<std::string> listed = list_directory(checkpoints_directory(directory_));
    const std::vector<std::int64_t> steps = committed_steps(directory_);
    if (!steps.empty()) return steps.front();
    // All that were listed may have given way to newer ones meanwhile.
    if (listed == list_directory(checkpoints_directory(directory_))) return std::nullopt;
  }
}

void MeetingPlace::publish_anchor(const std::string& draft, std::int64_t step) const {
  const std::string path = step_directory(directory_, step);
  try {
    place_unless_taken(path, [&] { rename_path(draft, path); });
  } catch (const FileError&) {
    if (newest_anchor_step().value_or(-1) < step) throw;  // or it is old, and has gone again
  }
  remove_path(draft);
}

std::int64_t newest_round(World& world, const MeetingPlace& place) {
  return unpack_value<std::int64_t>(
      on_first_rank(world, [&] { return pack_value(place.newest_round()); }));
}

Membership read_round(World& world, const MeetingPlace& place, std::int64_t number) {
  const std::string path = place.round_path(number);
  return decode_round(on_first_rank(world, [&] { return read_stored(open_stored(path)); }), path);
}

}  // namespace sennit

#include "runtime/islands/membership.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "checkpoint/verified_read.h"
#include "storage/json.h"

namespace sennit {
namespace {

constexpr std::int64_t kRoundVersion = 1;

nlohmann::ordered_json as_json(const Contribution& contribution) {
  nlohmann::ordered_json value = {{"island", contribution.island}, {"tokens", contribution.tokens}};
  if (contribution.joined_at) value["joined_at"] = *contribution.joined_at;
  return value;
}

Contribution parse_contribution(int island, const json::JsonValue& value) {
  Contribution contribution{island, json::count(value, "tokens")};
  if (value.contains("joined_at")) contribution.joined_at = json::count(value, "joined_at");
  return contribution;
}

Membership parse_round(const json::JsonValue& root) {
  Membership round{json::count(root, "round"), json::count(root, "step")};
  const std::string& digits = json::text(root, "anchor");
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, round.anchor, 16).ptr != end) {
    refuse("its anchor is not a checksum");
  }
  for (const json::JsonValue& member : json::array(root, "members")) {
    const std::int64_t island = json::count(member, "island");
    const int before = round.members.empty() ? -1 : round.members.back().island;
    if (island <= before || island > std::numeric_limits<int>::max()) {
      refuse("its members are out of order");
    }
    round.members.push_back(parse_contribution(static_cast<int>(island), member));
  }
  if (round.members.empty()) refuse("it has no members");
  return round;
}

}  // namespace

const Contribution* Membership::find(int island) const {
  const auto found = std::ranges::find(members, island, &Contribution::island);
  return found == members.end() ? nullptr : &*found;
}

std::string encode_round(const Membership& round) {
  nlohmann::ordered_json root = {{"format", "sennit-round"},
                                 {"version", kRoundVersion},
                                 {"round", round.number},
                                 {"step", round.step},
                                 {"anchor", fmt::format("{:016x}", round.anchor)}};
  for (const Contribution& member : round.members) root["members"].push_back(as_json(member));
  return root.dump() + '\n';
}

Membership decode_round(const std::string& text, const std::string& path) {
  std::int64_t version = 0;
  try {
    const json::JsonValue root = json::parse(text);
    version = json::count(root, "version");
    if (version <= kRoundVersion) return parse_round(root);
  } catch (const Refusal& refusal) {
    damaged(path, refusal.what());
  }
  refuse("{} is of version {}, and this Sennit reads {}; upgrade it", path, version, kRoundVersion);
}

std::string encode_island_state(const IslandState& state) {
  nlohmann::ordered_json root;
  root["taken_up"] = state.taken_up;
  root["current"] = as_json(state.current);
  if (state.published) {
    root["published"] = as_json(*state.published);
    root["published_at"] = state.published_at;
  }
  return root.dump();
}

IslandState decode_island_state(const std::string& text, int island) {
  const json::JsonValue root = json::parse(text);
  IslandState state{json::count(root, "taken_up"), parse_contribution(island, root.at("current"))};
  if (root.contains("published")) {
    state.published = parse_contribution(island, root.at("published"));
    state.published_at = json::count(root, "published_at");
  }
  return state;
}

}  // namespace sennit

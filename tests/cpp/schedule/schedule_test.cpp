#include "schedule/schedule.h"

#include <algorithm>
#include <random>
#include <set>

#include "catch.h"
#include "schedule/timeline.h"

using namespace sennit;

namespace {

std::string table_of(const Schedule& schedule) {
  std::string csv;
  for (const auto& order : schedule.ranks) {
    for (const Action& action : order) csv += to_string(action) + ",";
    csv.back() = '\n';
  }
  return csv;
}

/// `cost` is that of all of a rank's stages together.
std::int64_t length_of(const Schedule& schedule, StageCost cost) {
  const auto chunks = schedule.stages() / std::ssize(schedule.ranks);
  const StageCost share{cost.forward / chunks, cost.backward / chunks, cost.weight / chunks};
  std::int64_t length = 0;
  for (const auto& row : simulate(schedule, std::vector(schedule.stages(), share))) {
    length = std::max(length, row.back().end);
  }
  return length;
}

std::vector<int> peaks_of(const Schedule& schedule) {
  const Phase releases = schedule.splits_backward ? Phase::weight : Phase::backward;
  std::vector<int> peaks;
  for (const auto& order : schedule.ranks) {
    int live = 0, peak = 0;
    for (const Action& action : order) {
      live += (action.phase == Phase::forward) - (action.phase == releases);
      peak = std::max(peak, live);
    }
    peaks.push_back(peak);
  }
  return peaks;
}

/// Plays the schedule without the simulator: it must end, having done each action once.
bool completes(const Schedule& schedule, int phases) {
  const int stages = schedule.stages(), micro_batches = schedule.micro_batches;
  std::vector<int> passed(std::size_t{1} * stages * micro_batches);  // how many phases are done
  const auto at = [&](int stage, int batch) -> int& {
    return passed[stage * micro_batches + batch];
  };
  std::size_t left = 0;
  for (const auto& order : schedule.ranks) left += order.size();
  if (left != passed.size() * phases) return false;

  std::vector<std::size_t> next(schedule.ranks.size());
  for (std::size_t before = 0; before != left;) {
    before = left;
    for (std::size_t rank = 0; rank < next.size(); ++rank) {
      for (; next[rank] < schedule.ranks[rank].size(); ++next[rank], --left) {
        const auto [phase, stage, batch] = schedule.ranks[rank][next[rank]];
        if (stage >= stages || batch >= micro_batches || schedule.owners[stage] != rank)
          return false;
        if (at(stage, batch) != static_cast<int>(phase) || at(stage, batch) == phases) break;
        if (phase == Phase::forward && stage > 0 && at(stage - 1, batch) < 1) break;
        if (phase == Phase::backward && stage + 1 < stages && at(stage + 1, batch) < 2) break;
        ++at(stage, batch);
      }
    }
  }
  return left == 0;
}

bool completes(const Schedule& schedule) {
  return completes(schedule, schedule.splits_backward ? 3 : 2);
}

const std::string kTable = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n";

std::string refusal_of(const std::string& csv, ScheduleSize size = {2, 1, 2}) {
  return message_of([&] { parse_schedule(csv, "t.csv", size); });
}

}  // namespace

TEST_CASE("schedules have their known lengths and activation peaks") {
  const auto check = [](const Schedule& schedule, int even, int uneven,
                        const std::vector<int>& peaks) {
    INFO(table_of(schedule));
    CHECK(length_of(schedule, {2, 2, 2}) == even);
    CHECK(length_of(schedule, {4, 6, 2}) == uneven);
    CHECK(peaks_of(schedule) == peaks);
  };
  check(make_schedule("gpipe", {4, 1, 8}), 66, 132, {8, 8, 8, 8});
  check(make_schedule("1f1b", {4, 1, 8}), 66, 132, {4, 3, 2, 1});
  check(make_schedule("interleaved", {4, 2, 8}), 57, 114, {11, 9, 7, 5});
  check(make_schedule("breadth-first", {4, 2, 8}), 57, 114, {16, 16, 16, 16});
  check(make_schedule("zero-bubble", {4, 1, 8}), 54, 120, {4, 4, 4, 4});
  check(make_schedule("zero-bubble-v", {4, 2, 8}), 51, 108, {8, 8, 8, 8});

  std::string gpipe_2bp;
  for (int stage = 0; stage < 4; ++stage) {
    for (const char phase : {'F', 'B', 'W'}) {
      for (int batch = 0; batch < 8; ++batch)
        gpipe_2bp += fmt::format("{}{}{},", stage, phase, batch);
    }
    gpipe_2bp += '\n';
  }
  check(parse_schedule(gpipe_2bp, "2bp.csv", {4, 1, 8}), 60, 126, {8, 8, 8, 8});

  for (int m = 1; m <= 5; ++m) {
    CHECK(length_of(make_schedule("breadth-first", {4, 2, m}), {2, 2, 2}) ==
          3 * std::max(2 * m + 3, m + 7));
  }
}

TEST_CASE("every schedule completes at every size, in training and in evaluation") {
  const std::pair<const char*, int> most_virtual_stages[] = {
      {"gpipe", 1},         {"1f1b", 1},        {"interleaved", 4},
      {"breadth-first", 4}, {"zero-bubble", 1}, {"zero-bubble-v", 2}};
  for (const auto& [name, most] : most_virtual_stages) {
    for (int p = 1; p <= 8; ++p) {
      for (int v = 1; v <= most; ++v) {
        for (int m = 1; m <= 32; ++m) {
          CAPTURE(name, p, v, m);
          const Schedule schedule = make_schedule(name, {p, v, m});
          REQUIRE(schedule.stages() == p * (most == 2 ? 2 : v));
          REQUIRE(completes(schedule));
          REQUIRE(stalls_of(schedule).empty());
          const Schedule forward = forward_schedule(schedule, 33 - m);
          REQUIRE(forward.owners == schedule.owners);
          REQUIRE(completes(forward, 1));
        }
      }
    }
  }
}

TEST_CASE("1f1b on one rank is gradient accumulation") {
  CHECK(table_of(make_schedule("1f1b", {1, 1, 3})) == "0F0,0B0,0F1,0B1,0F2,0B2\n");
}

TEST_CASE("evaluation keeps the pipeline full") {
  const Schedule forward = forward_schedule(make_schedule("interleaved", {4, 2, 4}), 16);
  CHECK(length_of(forward, {2, 2, 2}) == 2 * 16 + 3);
  CHECK_FALSE(forward_schedule(make_schedule("zero-bubble", {2, 1, 2}), 2).splits_backward);
}

TEST_CASE("the timeline follows each stage's own costs, and names a deadlock") {
  Schedule schedule = make_schedule("1f1b", {2, 1, 2});
  const std::vector<StageCost> costs{{1, 2, 3}, {10, 20, 30}};
  const Timeline expected{{{0, 1}, {1, 2}, {61, 66}, {121, 126}},
                          {{1, 11}, {11, 61}, {61, 71}, {71, 121}}};
  CHECK((simulate(schedule, costs) == expected));

  std::swap(schedule.ranks[1][0], schedule.ranks[1][1]);
  const std::string message = message_of([&] { simulate(schedule, costs); });
  CHECK_THAT(message, mentions("rank 0, entry 3: 0B0 waits for 1B0"));
  CHECK_THAT(message, mentions("rank 1, entry 1: 1B0 waits for 1F0"));
}

TEST_CASE("a built-in schedule refuses what it does not have") {
  const auto refusal = [](const char* name, ScheduleSize size) {
    return message_of([&] { make_schedule(name, size); });
  };
  for (const char* name : {"gpipe", "1f1b", "zero-bubble"}) {
    CHECK_THAT(refusal(name, {2, 2, 4}), mentions("set parallel.virtual_stages to 1"));
  }
  CHECK_THAT(refusal("zero-bubble-v", {2, 3, 4}), mentions("set parallel.virtual_stages to 2"));
  CHECK_THAT(refusal("1F1B", {}), mentions("parallel.schedule: there is no schedule '1F1B'"));
  CHECK_THAT(refusal("", {}), mentions("gpipe, 1f1b, interleaved, breadth-first, zero-bubble, "));
  CHECK_THAT(refusal("interleaved", {65536, 65536, 2}), mentions("too long"));
}

TEST_CASE("a table reads the same however it was saved") {
  std::string little = "\xFF\xFE", big = "\xFE\xFF";
  for (const char c : kTable) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  const std::string spellings[] = {
      "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1",
      "\xEF\xBB\xBF\"0F0\",\"0F1\",\"\",\"0B0\",\"0B1\"\r\n,,,,\r\n,1F0,1B0,1F1,1B1\r\n\r\n",
      "sep=;\n\"# a title, quoted\";;\n0F0 ; 0F1 ;; 0B0;0B1  # first\r1f0;1b0;1f1;1b1\xC2\xA0\r",
      "0F0\t0F1\t\t0B0\t0B1\n\t1F0\t1B0\t1F1\t1B1\n",
      little,
      big};
  for (const std::string& csv : spellings) {
    CHECK(table_of(parse_schedule(csv, "t.csv", {2, 1, 2})) == kTable);
  }
}

TEST_CASE("a table places the stages and decides whether backward is split") {
  const Schedule schedule =
      parse_schedule("1F0,1I0,1W0\n0F0,2F0,3F0,3I0,2B0,0I0,0W0,3W0,2W0", "t.csv", {2, 1, 1});
  CHECK(schedule.owners == std::vector{1, 0, 1, 1});
  CHECK(schedule.splits_backward);
  CHECK(completes(forward_schedule(schedule, 5), 1));
  CHECK_FALSE(parse_schedule(kTable, "t.csv", {2, 1, 2}).splits_backward);
}

TEST_CASE("a faulty table is refused by file, line and entry") {
  const std::string first = "# title\n0F0,0F1,0B0,0B1\n";
  const std::pair<std::string, std::string> cases[] = {
      {"1F0,,1X0", "t.csv:3: entry 3 is '1X0', which is not an action"},
      {"1F-1", "entry 1 is '1F-1'"},
      {"1F99999999999", "entry 1 is '1F99999999999'"},
      {"1F0 1B0", "commas between entries"},
      {"\xFF\x1B", "entry 1 is '?\?'"},
      {"", "t.csv: the table has 1 line of actions, but parallel.pipeline is 2"},
      {"1F0\n2F0", "t.csv:4: the table has 3 lines"},
      {"1F0,1F2", "t.csv:3: entry 2 (1F2) has the table's last micro-batch"},
      {"2000000000F0", "t.csv:3: entry 1 (2000000000F0) has too high a stage"},
      {"1F0,0B1", "t.csv:3: entry 2 (0B1) is of stage 0, which line 2 has too"},
      {"2F0", "t.csv:3: entry 1 (2F0) is of stage 2, but no line has stage 1"},
      {"1F0,1B0,1F1,1B0", "t.csv:3: entry 4 (1B0) repeats entry 2"},
      {"1F0,1B0,1F1", "t.csv:3: 1B1 is missing"},
      {"1F0,1B0,1F1,1B1,1W0", "t.csv:2: 0W0 is missing"},
      {"1F0,1I0,1F1,1I1", "t.csv:2: 0W0 is missing"},
      {"1F0,1B1,1F1,1B0", "t.csv:3: entry 2 (1B1) waits for 1F1"}};
  for (const auto& [rest, message] : cases) CHECK_THAT(refusal_of(first + rest), mentions(message));

  CHECK_THAT(refusal_of(""), mentions("has 0 lines"));
  CHECK_THAT(refusal_of(kTable, {2, 1, 3}), mentions("run from 0 to 2"));
  CHECK_THAT(refusal_of(kTable, {2, 2, 2}), mentions("parallel.virtual_stages is 2"));
  CHECK_THAT(refusal_of(std::string(65 << 20, ',')), mentions("larger than a table may be"));
  CHECK_THAT(
      refusal_of("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1"),
      mentions("t.csv:1: entry 2 (0B0) waits for 1B0\n  t.csv:2: entry 2 (1F1) waits for 0F1"));
}

TEST_CASE("a reordered table is accepted exactly when it completes") {
  std::mt19937 random(1);
  std::set<bool> outcomes;
  for (int trial = 0; trial < 1000; ++trial) {
    Schedule schedule = make_schedule(trial % 2 ? "zero-bubble-v" : "interleaved", {3, 2, 4});
    auto& order = schedule.ranks[random() % 3];
    const std::size_t at = random() % (order.size() - 3);
    std::swap(order[at], order[at + 1 + random() % 3]);
    const auto parse = [&] { return parse_schedule(table_of(schedule), "t.csv", {3, 2, 4}); };
    outcomes.insert(completes(schedule));
    if (completes(schedule)) {
      REQUIRE((parse().ranks == schedule.ranks));
    } else {
      REQUIRE_THAT(message_of(parse), mentions("would deadlock"));
    }
  }
  CHECK(outcomes.size() == 2);
}

TEST_CASE("a damaged table is refused, or is still a sound schedule") {
  constexpr std::string_view kBytes = "0123456789FBWI,;\t \"#-\r\n\xFF\xFE";
  const std::string sound = table_of(make_schedule("zero-bubble-v", {2, 2, 2}));
  std::mt19937 random(2);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string csv = sound;
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t at = random() % csv.size(), removed = random() % 5, added = random() % 3;
      csv.replace(at, removed, added, kBytes[random() % kBytes.size()]);
    }
    CAPTURE(csv);
    try {
      const Schedule schedule = parse_schedule(csv, "t.csv", {2, 1, 2});
      REQUIRE(completes(schedule));
      ++accepted;
    } catch (const Refusal& refusal) {
      REQUIRE(std::string_view(refusal.what()).starts_with("t.csv"));
    }
  }
  CHECK(accepted > 0);
}

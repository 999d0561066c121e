// A table that is accepted has each action once, and yields a schedule for evaluation.

#include "schedule/schedule.h"

#include <algorithm>
#include <set>

#include "fuzz.h"

using namespace sennit;
using namespace sennit::testing;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  // The first byte chooses the job's size.
  const ScheduleSize job{1 + data[0] % 4, 1 + data[0] / 4 % 2, 1 + data[0] / 8 % 4};
  Schedule schedule;
  try {
    schedule = parse_schedule(text_of(data + 1, size - 1), "table.csv", job);
  } catch (const Refusal&) {
    return 0;
  }
  std::multiset<std::string> actions;
  for (const std::vector<Action>& rank : schedule.ranks) {
    for (const Action& action : rank) actions.insert(to_string(action));
  }
  const int phases = schedule.splits_backward ? 3 : 2;
  expect(std::ssize(actions) == phases * schedule.stages() * job.micro_batches &&
             std::adjacent_find(actions.begin(), actions.end()) == actions.end(),
         "a table has each action once");
  forward_schedule(schedule, job.micro_batches);
  return 0;
}

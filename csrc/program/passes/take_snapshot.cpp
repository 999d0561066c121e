// The snapshot follows the updates in their own order, on its own stream. So the waits that are
// derived let it start behind the first update, and hold back no more of the next step than the
// updates of what it has yet to copy.

#include <algorithm>
#include <utility>

#include "program/passes/passes.h"

namespace sennit::passes {

void take_snapshot(const Context& context, Program& program) {
  const State& state = context.state;
  const std::vector<Segment> segments = state.saved();
  if (context.compiler.purpose != Purpose::train || segments.empty()) return;
  const int stream = program.snapshot_stream = program.stream({"snapshot"});
  const std::int64_t capacity = state.buffers[state.staging].bytes / size_of(DType::f32);

  std::int64_t filled = 0;
  std::vector<Operand> narrow;
  const auto write = [&](int group) {
    narrow.insert(narrow.begin(), flat(state.staging, DType::f32, 0, filled, Access::update));
    program.instructions.push_back({Write{}, std::exchange(narrow, {}), stream, {.group = group}});
    filled = 0;
  };
  for (const Segment& segment : segments) {
    const Store& store = segment.home->*segment.store;
    const int group = segment.home->group;
    for (Range rest = segment.home->owned[segment.member]; !rest.empty();) {
      const std::int64_t count = std::min(rest.size(), capacity - filled);
      const bool is_wide = store.dtype == DType::f32;
      const std::int64_t first = is_wide ? filled : 2 * filled + count;
      const auto staged = [&](Access access) {
        return flat(state.staging, store.dtype, first, count, access);
      };
      program.instructions.push_back(
          {Copy{},
           {store.at({rest.begin, rest.begin + count}, Access::read), staged(Access::write)},
           stream,
           {.group = group}});
      if (!is_wide) narrow.push_back(staged(Access::read));
      rest.begin += count;
      filled += count;
      if (filled == capacity) write(group);
    }
  }
  if (filled > 0) write(segments.back().home->group);
}

}  // namespace sennit::passes

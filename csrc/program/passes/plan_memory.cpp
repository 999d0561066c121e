#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "core/arithmetic.h"
#include "core/packing.h"
#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

/// From each buffer's first mention to its last.
std::vector<Range> lifetimes(const Program& program) {
  std::vector<Range> found(program.buffers.size());
  for (std::int64_t now = 0; now < program.instructions.size(); ++now) {
    for (const Operand& operand : program.instructions[now].operands) {
      if (operand.buffer < 0) continue;
      Range& life = found[operand.buffer];
      life = {life.empty() ? now : life.begin, now + 1};
    }
  }
  return found;
}

}  // namespace

void poison_dead_buffers(Program& program) {
  const std::vector<Range> lives = lifetimes(program);
  std::multimap<std::int64_t, int> deaths;
  for (int buffer = 0; buffer < lives.size(); ++buffer) {
    if (!program.buffers[buffer].is_state()) deaths.emplace(lives[buffer].end, buffer);
  }
  std::int64_t now = 0;
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    program.instructions.push_back(std::move(instruction));
    for (auto [dead, end] = deaths.equal_range(++now); dead != end; ++dead) {
      // Two bf16 NaNs make an fp32 NaN too.
      const std::int64_t count = program.buffers[dead->second].bytes / size_of(DType::bf16);
      program.instructions.push_back(
          launch("fill", {}, {flat(dead->second, DType::bf16, 0, count, Access::write)},
                 {{"value", std::numeric_limits<double>::quiet_NaN()}}));
    }
  }
}

void plan_memory(Program& program) {
  const std::vector<Range> lives = lifetimes(program);
  std::vector<Allocation> passing(program.buffers.size());
  std::map<std::int64_t, std::int64_t> window_changes;
  for (std::size_t id = 0; id < program.buffers.size(); ++id) {
    Buffer& buffer = program.buffers[id];
    if (buffer.is_state()) {
      std::int64_t& end = program.arena_bytes[static_cast<int>(buffer.tier)];
      buffer.offset = std::exchange(end, checked_add(end, round_up(buffer.bytes, kAlignment)));
      continue;
    }
    passing[id] = {lives[id], buffer.bytes};
    if (buffer.role == Role::window) {
      window_changes[lives[id].begin] += buffer.bytes;
      window_changes[lives[id].end] -= buffer.bytes;
    }
  }

  std::int64_t& end = program.arena_bytes[static_cast<int>(Tier::device)];
  const std::int64_t base = std::exchange(end, checked_add(end, pack(passing)));
  for (std::size_t id = 0; id < program.buffers.size(); ++id) {
    if (!program.buffers[id].is_state()) program.buffers[id].offset = base + passing[id].offset;
  }
  std::int64_t held = 0;
  for (const auto& [when, change] : window_changes) {
    held += change;
    program.window_bytes = std::max(program.window_bytes, held);
  }
}

}  // namespace sennit::passes

#include "program/passes/residency.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/text.h"

namespace sennit::passes {
namespace {

/// Calls `visit` with each of an instruction's operands of one kind, and its position in its group.
/// A weight's FP8 codes count as the weight, until `quantize_weights` binds them anew.
template <class Visit>
void visit_slots(const Compiler& compiler, Instruction& instruction, Slot::Kind kind,
                 const Visit& visit) {
  const auto* call = std::get_if<Call>(&instruction.action);
  for (std::size_t i = 0; call != nullptr && i < instruction.operands.size(); ++i) {
    const Slot slot = call->routine->frame[i].slot;
    if ((slot.is_quantized_weight() ? Slot::Kind::weight : slot.kind) != kind) continue;
    const int parameter = compiler.model.blocks[instruction.origin.block].parameters[slot.index];
    visit(instruction.operands[i], compiler.groups.positions[parameter]);
  }
}

}  // namespace

ResidencyEditor::ResidencyEditor(const PassContext& context, Program& program)
    : context(context),
      compiler(context.compiler),
      layout(compiler.layout),
      program(program),
      added_(program.instructions.size() + 1),
      calls_(compiler.blocks.size()) {
  for (int at = 0; at < end(); ++at) {
    const Instruction& instruction = program.instructions[at];
    if (std::holds_alternative<Call>(instruction.action))
      calls_[instruction.origin.block].push_back(at);
  }
}

std::int64_t ResidencyEditor::device_window(MeshView view) const {
  return layout.tiers.weights == Tier::device ? zero_window(view) : window(view, true);
}

std::int64_t ResidencyEditor::window(MeshView view, bool by_block) const {
  if (layout.window_bytes) return share_of_window(view, *layout.window_bytes);
  std::vector<Range> units;
  for (int stage = 0; stage < compiler.stages.size(); ++stage) {
    if (compiler.schedule.owners[stage] != context.pipeline_rank) continue;
    const Range blocks = compiler.stages[stage];
    if (!by_block) units.push_back(blocks);
    for (std::int64_t block = blocks.begin; by_block && block < blocks.end; ++block) {
      units.push_back({block, block + 1});
    }
  }
  std::int64_t size = 0;
  for (std::size_t i = 0; i < units.size(); ++i) {
    size =
        std::max(size, size_of_blocks(view, {units[i], units[std::min(i + 1, units.size() - 1)]}));
  }
  return size;
}

/// The views share it as their largest blocks do.
std::int64_t ResidencyEditor::share_of_window(MeshView view, std::int64_t bytes) const {
  PerView<std::int64_t> largest;
  PerView<std::string> names;
  for (const MeshView each : kMeshViews) {
    for (std::int64_t block = 0; block < compiler.blocks.size(); ++block) {
      const std::int64_t size = size_of_blocks(each, {{block, block + 1}});
      if (size <= largest[each]) continue;
      largest[each] = size;
      names[each] = compiler.model.blocks[block].name;
    }
  }
  const std::int64_t element = size_of(layout.target.dtype),
                     least = largest.dense + largest.experts;
  if (least * element > bytes) {
    refuse("parallel.window is {}, but the weights of {}{} alone take {} ({} bytes)",
           format_bytes(bytes), names.dense,
           largest.experts > 0 ? " and the experts of " + names.experts : "",
           format_bytes(least * element), least * element);
  }
  const std::int64_t spare = bytes / element - least;
  const double share = static_cast<double>(largest[view]) / static_cast<double>(least);
  return largest[view] + static_cast<std::int64_t>(share * static_cast<double>(spare));
}

std::int64_t ResidencyEditor::size_of_blocks(MeshView view,
                                             std::initializer_list<Range> ranges) const {
  std::set<int> groups;
  for (const Range range : ranges) {
    for (std::int64_t block = range.begin; block < range.end; ++block) {
      for (const int parameter : compiler.model.blocks[block].parameters) {
        groups.insert(compiler.groups.positions[parameter].group);
      }
    }
  }
  std::int64_t size = 0;
  for (const int index : groups) size += group(index).view == view ? group(index).size : 0;
  return size;
}

std::vector<Residence> ResidencyEditor::residences(Slot::Kind kind,
                                                   const PerView<std::int64_t>& capacities) const {
  PerView<std::vector<std::vector<int>>> uses;
  for (int at = 0; at < end(); ++at) {
    visit_slots(compiler, program.instructions[at], kind, [&](Operand&, Groups::Position position) {
      std::vector<std::vector<int>>& of_view = uses[group(position.group).view];
      of_view.resize(end());
      if (std::ranges::count(of_view[at], position.group) == 0)
        of_view[at].push_back(position.group);
    });
  }
  std::vector<std::int64_t> sizes;
  sizes.reserve(compiler.groups.all.size());
  for (const ParameterGroup& group : compiler.groups.all) sizes.push_back(group.size);
  std::vector<Residence> all;
  std::ranges::merge(plan_residences(uses.dense, sizes, capacities.dense),
                     plan_residences(uses.experts, sizes, capacities.experts),
                     std::back_inserter(all), {}, &Residence::first_use, &Residence::first_use);
  return all;
}

std::vector<int> ResidencyEditor::calls_within(const Residence& residence) const {
  std::vector<int> found;
  for (const int block : group(residence.group).blocks) {
    const std::vector<int>& calls = calls_[block];
    found.insert(found.end(), std::ranges::lower_bound(calls, residence.first_use),
                 std::ranges::upper_bound(calls, residence.last_use));
  }
  std::ranges::sort(found);
  return found;
}

void ResidencyEditor::bind_calls(const Residence& residence, Slot::Kind kind, const Store& whole) {
  const auto point = [&](Operand& operand, Groups::Position position) {
    if (position.group == residence.group)
      operand = whole.at({position.offset, position.offset}, Access::read);
  };
  for (const int at : calls_within(residence))
    visit_slots(compiler, program.instructions[at], kind, point);
}

Store ResidencyEditor::make_store(int group, DType dtype, Range elements, Tier tier) {
  return {
      program.add({Role::window, elements.size() * size_of(dtype), tier, group, elements.begin}),
      dtype, elements.begin};
}

GroupTransfers ResidencyEditor::among_shards(const GroupState& state) {
  const ParameterGroup& own = group(state.group);
  return {layout, program, code_places_, state.group, own.sharded_over, own.elements()};
}

GroupTransfers ResidencyEditor::among_replicas(const GroupState& state) {
  return {layout,     program, code_places_, state.group, group(state.group).replicated_over,
          state.shard};
}

Instruction ResidencyEditor::copy(const Store& from, const Store& to, Range elements) const {
  return {.action = Copy{},
          .operands = {from.at(elements, Access::read), to.at(elements, Access::write)},
          .origin = {.group = program.buffers[to.buffer].group}};
}

int ResidencyEditor::call_before(int position) const {
  for (int at = position - 1; at >= 0; --at) {
    if (std::holds_alternative<Call>(program.instructions[at].action)) return at;
  }
  return position;
}

int ResidencyEditor::after_next_call(int position) const {
  for (int at = position; at < end(); ++at) {
    if (std::holds_alternative<Call>(program.instructions[at].action)) return at + 1;
  }
  return end();
}

void ResidencyEditor::splice() {
  std::vector<Instruction> old = std::exchange(program.instructions, {});
  for (std::size_t at = 0; at <= old.size(); ++at) {
    auto& [prefetches, releases, initializations] = added_[at];
    for (std::vector<Instruction>* added : {&prefetches, &releases, &initializations}) {
      std::ranges::move(*added, std::back_inserter(program.instructions));
    }
    if (at < old.size()) program.instructions.push_back(std::move(old[at]));
  }
}

void plan_residency(const PassContext& context, Program& program) {
  ResidencyEditor editor(context, program);
  gather_weights(editor);
  if (context.compiler.purpose == Purpose::train) reduce_gradients(editor);
  editor.splice();
}

}  // namespace sennit::passes

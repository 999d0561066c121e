#include <algorithm>
#include <array>
#include <tuple>

#include "program/verifier/checks.h"

namespace sennit::verifier {
namespace {

void check_buffers(const Subject& subject) {
  const Program& program = subject.program;
  const std::vector<Buffer>& buffers = program.buffers;
  const auto facts = [](const Buffer& buffer) {
    return std::tie(buffer.role, buffer.bytes, buffer.tier, buffer.group, buffer.first_element);
  };
  const std::vector<Buffer>& lasting = subject.state.buffers;
  if (buffers.size() < lasting.size()) subject.reject(-1, "it lacks some of the rank's state");

  std::vector<int> by_address;
  for (int id = 0; id < buffers.size(); ++id) {
    const Buffer& buffer = buffers[id];
    if (id < lasting.size() ? facts(buffer) != facts(lasting[id]) : buffer.is_state()) {
      subject.reject(-1, "buffer {} differs from the rank's state", id);
    }
    if (buffer.group >= 0 && subject.state.find(buffer.group) == nullptr) {
      subject.reject(-1, "buffer {} is for parameter group {}, of other ranks", id, buffer.group);
    }
    if (buffer.bytes == 0) continue;
    const Range arena{0, program.arena_bytes[static_cast<int>(buffer.tier)]};
    if (!contains(arena, {buffer.offset, buffer.offset + buffer.bytes})) {
      subject.reject(-1, "buffer {} lies outside its arena", id);
    }
    by_address.push_back(id);
  }

  std::sort(by_address.begin(), by_address.end(), [&](int a, int b) {
    return std::tie(buffers[a].tier, buffers[a].offset) <
           std::tie(buffers[b].tier, buffers[b].offset);
  });
  const auto end_of = [&](int id) { return buffers[id].offset + buffers[id].bytes; };
  int furthest = -1;  // of the buffers so far, the one that ends last
  for (const int id : by_address) {
    const bool overlaps = furthest >= 0 && buffers[furthest].tier == buffers[id].tier &&
                          end_of(furthest) > buffers[id].offset;
    if (overlaps && (buffers[id].is_state() || buffers[furthest].is_state())) {
      subject.reject(-1, "buffers {} and {} overlap, and one of them is state", furthest, id);
    }
    if (!overlaps || end_of(id) > end_of(furthest)) furthest = id;
  }
}

void check_operand(const Subject& subject, int index, const Operand& operand) {
  if (operand.buffer < 0) return;
  if (operand.buffer >= subject.program.buffers.size()) {
    subject.reject(index, "names buffer {}, which does not exist", operand.buffer);
  }
  const View& view = operand.view;
  if (!contains({0, subject.buffer_of(operand).bytes}, {view.offset, view.offset + view.bytes()}) ||
      !contains({0, view.stride}, {view.column, view.column + view.shape.cols})) {
    subject.reject(index, "reaches outside buffer {}", operand.buffer);
  }
}

/// A copy, or a transfer, moves the whole rows of its operands.
void check_move(const Subject& subject, int index) {
  const Instruction& instruction = subject.program.instructions[index];
  std::vector<Access> wanted{Access::read, Access::write};
  if (is_link(instruction)) wanted = {wanted[is(instruction, Transfer::send) ? 0 : 1]};
  const std::vector<Operand>& operands = instruction.operands;
  const bool is_counted = is(instruction, Transfer::all_to_all) && operands.size() > 2;
  if (is_counted) wanted.insert(wanted.begin(), 2, Access::read);
  if (!std::equal(operands.begin(), operands.end(), wanted.begin(), wanted.end(),
                  [](const Operand& operand, Access access) {
                    return operand.buffer >= 0 && operand.access == access &&
                           operand.view.column == 0;
                  })) {
    subject.reject(index, "does not move whole rows from a source to a destination");
  }

  const std::vector<int>& members = subject.ranks_of(instruction);
  const auto ranks = static_cast<std::int64_t>(members.size());
  if (is_link(instruction)) {
    if (ranks != 2 || members[is(instruction, Transfer::send) ? 0 : 1] != subject.program.rank) {
      subject.reject(index, "is at the wrong end of its link");
    }
    return;
  }
  const View &from = operands.front().view, &to = operands.back().view;
  const Shape counts{DType::i32, ranks, 1};
  if ((is(instruction, Transfer::all_to_all) && from.shape.rows % ranks != 0) ||
      (is_counted && (operands[1].view.shape != counts || operands[2].view.shape != counts))) {
    subject.reject(index, "does not have a segment, and its counts, for each rank");
  }
  // An all-reduce both sums and gathers, so its two sides are alike, as a copy's are.
  const TransferTraits transfer = transfer_of(instruction);
  if (from.shape.dtype != to.shape.dtype ||
      from.bytes() * (transfer.gathers ? ranks : 1) != to.bytes() * (transfer.sums ? ranks : 1)) {
    subject.reject(index, "has a source and a destination that do not fit each other");
  }
  if (subject.is_move(instruction) &&
      (subject.group_of(operands[0]) != subject.group_of(operands[1]) ||
       subject.elements_of(operands[0]) != subject.elements_of(operands[1]))) {
    subject.reject(index, "moves elements to the place of others");
  }
}

void check_exchange(const Subject& subject, int index) {
  const Instruction& exchange = subject.program.instructions[index];
  if (exchange.routes.size() != exchange.operands.size()) {
    subject.reject(index, "does not have a route for each operand");
  }
  for (std::size_t i = 0; i < exchange.routes.size(); ++i) {
    const auto& [buffer, view, access, alias_id] = exchange.operands[i];
    const int peer = exchange.routes[i].peer;
    const bool is_whole =
        is_step(exchange)
            ? view.column == 0
            : view.shape.rows == 1 && view.shape.dtype == subject.compiler.layout.target.dtype;
    if (buffer < 0 || access == Access::update || !is_whole || peer < 0 ||
        peer >= subject.ranks_of(exchange).size()) {
      subject.reject(index, "has a message that is not a run of values for one of its ranks");
    }
  }
}

/// The ranks guess alike, but only what stays on a rank may depend on that.
void check_condition(const Subject& subject, int index) {
  const Instruction& instruction = subject.program.instructions[index];
  if (instruction.runs_if == kAlways) return;
  if (!is_update(instruction) && !subject.is_move(instruction)) {
    subject.reject(index, "depends on a guess, and is no part of an update");
  }
  if (awaits_norm(instruction) && index <= subject.program.result) {
    subject.reject(index, "depends on the norm before the host has that");
  }
}

/// A processor reaches one tier, and only the host reaches NVMe.
void check_reach(const Subject& subject, int index) {
  const Instruction& instruction = subject.program.instructions[index];
  std::array<int, kTiers> counts{};
  for (const Operand& operand : instruction.operands) {
    if (operand.buffer >= 0) ++counts[static_cast<int>(subject.buffer_of(operand).tier)];
  }
  const auto [device, host, nvme] = counts;
  const bool may_be_on_host = std::holds_alternative<Write>(instruction.action) ||
                              (is_update(instruction) && instruction.stream != kComputeStream);
  if (is_copy(instruction) ? nvme > 0 && host == 0
                           : nvme > 0 || (host > 0 && (device > 0 || !may_be_on_host))) {
    subject.reject(index, "has an operand in a tier that it cannot reach");
  }
}

void check_instruction(const Subject& subject, int index) {
  const Program& program = subject.program;
  const Instruction& instruction = program.instructions[index];
  if (instruction.stream < 0 || instruction.stream >= program.streams.size()) {
    subject.reject(-1, "#{} is on stream {}, which does not exist", index, instruction.stream);
  }
  if (std::holds_alternative<Call>(instruction.action) ||
      std::holds_alternative<Hold>(instruction.action)) {
    subject.reject(index, "has not been linked");
  }
  const bool has_ranks = !subject.ranks_of(instruction).empty();
  const bool saves = program.is_in_snapshot(instruction);
  const bool launches = std::holds_alternative<Launch>(instruction.action);
  const bool writes = std::holds_alternative<Write>(instruction.action);
  // The plan counts one workspace, which these kernels do not use.
  const bool may_run_aside =
      !saves && !is_step(instruction) &&
      (is_update(instruction) || is(instruction, ops::add) || is(instruction, ops::encode_int8) ||
       is(instruction, ops::decode_int8));
  if (std::holds_alternative<Transfer>(instruction.action) != has_ranks ||
      (writes && instruction.stream != program.snapshot_stream) ||
      (launches && instruction.stream != kComputeStream && !may_run_aside)) {
    subject.reject(index, "is on the wrong kind of stream");
  }
  for (const int wait : instruction.waits) {
    if (wait < 0 || wait >= subject.length()) {
      subject.reject(index, "waits for #{}, which does not exist", wait);
    }
  }
  for (const Operand& operand : instruction.operands) check_operand(subject, index, operand);
  if (is(instruction, Transfer::exchange)) {
    check_exchange(subject, index);
  } else if (!launches && !writes) {
    check_move(subject, index);
  }
  check_condition(subject, index);
  check_reach(subject, index);
}

}  // namespace

void check_form(const Subject& subject) {
  const Program& program = subject.program;
  check_buffers(subject);
  for (const Channel& channel : program.streams) {
    if (!channel.ranks.empty() && std::ranges::count(channel.ranks, program.rank) != 1) {
      subject.reject(-1, "the rank is not a member of its channel '{}'", channel.name);
    }
  }
  for (int index = 0; index < subject.length(); ++index) check_instruction(subject, index);
  if (program.result < 0 || program.result >= subject.length()) {
    subject.reject(-1, "no instruction gives the host its result");
  }
}

}  // namespace sennit::verifier

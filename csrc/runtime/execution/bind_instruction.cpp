#include "runtime/execution/bind_instruction.h"

#include <cstring>
#include <utility>

namespace sennit {
namespace {

class CopyOperation final : public Operation {
 public:
  CopyOperation(void* to, const void* from, std::int64_t bytes)
      : to_(to), from_(from), bytes_(bytes) {}
  void enqueue(Stream& stream) override { stream.copy(to_, from_, bytes_); }

 private:
  void* to_;
  const void* from_;
  std::int64_t bytes_;
};

std::unique_ptr<Operation> bind_transfer(Communicator& group, std::int64_t ranks, Transfer transfer,
                                         std::span<const Tensor> operands) {
  const Tensor &from = operands.front(), &to = operands.back();
  const std::int64_t count = from.rows * from.stride;
  switch (transfer) {
    case Transfer::all_gather: return group.all_gather(from.data, to.data, count, from.dtype);
    case Transfer::reduce_scatter:
      return group.reduce_scatter(from.data, to.data, to.rows * to.stride, from.dtype);
    case Transfer::all_reduce: return group.all_reduce(from.data, to.data, count, from.dtype);
    case Transfer::all_to_all: {
      Communicator::Segments segments{from.rows / ranks, from.stride};
      if (operands.size() > 2) {
        segments.sent = operands[1].row<std::int32_t>(0);
        segments.received = operands[2].row<std::int32_t>(0);
      }
      return group.all_to_all(from.data, to.data, segments, from.dtype);
    }
    case Transfer::send: return group.send(from.data, count, from.dtype, 1);
    case Transfer::receive: return group.receive(to.data, count, to.dtype, 0);
    case Transfer::exchange: break;
  }
  fail("internal error: an exchange has routes");
}

std::unique_ptr<Operation> bind_exchange(Communicator& group, const Instruction& exchange,
                                         std::span<const Tensor> operands) {
  const DType dtype = operands.empty() ? DType::f32 : operands[0].dtype;
  Communicator::Messages sends, receives;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    (exchange.operands[i].access == Access::read ? sends : receives)
        .push_back(
            {operands[i].data, operands[i].rows * operands[i].stride, exchange.routes[i].peer});
  }
  return group.exchange(sends, receives, dtype);
}

std::unique_ptr<Operation> bind_copy(const Machine& machine, const Program& program,
                                     const Instruction& copy) {
  const Operand &from = copy.operands[0], &to = copy.operands[1];
  const Buffer &source = program.buffers[from.buffer], &target = program.buffers[to.buffer];
  const auto memory = [&](const Buffer& buffer, const View& view) {
    return std::span(machine.address(buffer) + view.offset, view.bytes());
  };
  Swap::Port* port = machine.lane(program.streams[copy.stream]).port.get();
  if (source.tier == Tier::nvme) {
    return std::make_unique<HostOperation>(
        [port, at = program.addresses(from).begin, bytes = memory(target, to.view)] {
          port->read(at, bytes);
        });
  }
  const std::span<std::byte> bytes = memory(source, from.view);
  if (target.tier == Tier::nvme) {
    return std::make_unique<HostOperation>(
        [port, at = program.addresses(to).begin, bytes] { port->write(at, bytes); });
  }
  std::byte* destination = memory(target, to.view).data();
  if (source.tier == Tier::host && target.tier == Tier::host) {
    // A GPU's own copy would hold the issuing thread until it is done.
    return std::make_unique<HostOperation>(
        [=] { std::memcpy(destination, bytes.data(), bytes.size()); });
  }
  return std::make_unique<CopyOperation>(destination, bytes.data(), bytes.size());
}

/// The values lie in the second half of their wide place, as `take_snapshot` has put them. Going
/// upward, each lands only on those that have been read already.
void widen_in_place(const Tensor& narrow) {
  auto* const from = static_cast<std::byte*>(narrow.data);
  std::byte* const to = from - narrow.size() * sizeof(BFloat16);
  for (std::int64_t i = 0; i < narrow.size(); ++i) {
    BFloat16 value{};
    std::memcpy(&value, from + i * sizeof value, sizeof value);
    const float wide = widen(value);
    std::memcpy(to + i * sizeof wide, &wide, sizeof wide);
  }
}

std::unique_ptr<Operation> bind_write(std::vector<Tensor> operands, const TileSink& sink) {
  return std::make_unique<HostOperation>([operands = std::move(operands), &sink] {
    for (const Tensor& narrow : std::span(operands).subspan(1)) widen_in_place(narrow);
    sink(std::as_bytes(std::span(operands[0].row<const float>(0), operands[0].size())));
  });
}

}  // namespace

std::unique_ptr<Operation> bind_instruction(const Machine& machine, const Program& program,
                                            const Instruction& instruction, const TileSink& sink) {
  if (std::holds_alternative<Copy>(instruction.action)) {
    return bind_copy(machine, program, instruction);
  }
  std::vector<Tensor> tensors;
  Tier tier = Tier::device;
  for (const auto& [buffer, view, access, alias_id] : instruction.operands) {
    Tensor& tensor = tensors.emplace_back();
    if (buffer < 0) continue;
    const std::int64_t first = view.offset + view.column * size_of(view.shape.dtype);
    tensor = {view.shape, view.stride, machine.address(program.buffers[buffer]) + first};
    tier = program.buffers[buffer].tier;
  }
  if (const auto* launch = std::get_if<Launch>(&instruction.action)) {
    const auto outputs = tensors.begin() + launch->inputs;
    return machine.processor(tier).bind({launch->op->name,
                                         {tensors.begin(), outputs},
                                         {outputs, tensors.end()},
                                         launch->attributes,
                                         program.streams[instruction.stream].name});
  }
  if (const auto* transfer = std::get_if<Transfer>(&instruction.action)) {
    const Channel& channel = program.streams[instruction.stream];
    Communicator& group = *machine.lane(channel).communicator;
    if (*transfer == Transfer::exchange) return bind_exchange(group, instruction, tensors);
    return bind_transfer(group, std::ssize(channel.ranks), *transfer, tensors);
  }
  expect(std::holds_alternative<Write>(instruction.action), "the program is linked");
  return bind_write(tensors, sink);
}

}  // namespace sennit

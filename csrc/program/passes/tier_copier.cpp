// Gives each copy between tiers the stream of its link. The device does not reach NVMe, so what
// passes between the two goes through a ring of host buffers:
//
//     copy nvme -> device    ->    read tile 0 -> host, copy it to the device, read tile 1, ...

#include "program/passes/tier_copier.h"

#include <algorithm>
#include <utility>

#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

std::int64_t first_of(const Operand& operand) {
  return operand.view.offset / size_of(operand.view.shape.dtype);
}

}  // namespace

Operand Ring::take(Program& program, Tier tier, const Operand& like) {
  int& place = places_[taken_++ % places_.size()];
  if (place < 0) place = static_cast<int>(program.buffers.size());
  const Buffer& source = program.buffers[like.buffer];
  const int buffer = program.add({Role::staging, like.view.bytes(), tier, source.group,
                                  source.first_element + first_of(like), place});
  return flat(buffer, like.view.shape.dtype, 0, like.view.shape.size(), like.access);
}

void TierCopier::move(const Operand& from, const Operand& to, const Origin& origin) {
  if (tier_of(from) == Tier::host || tier_of(to) == Tier::host) return hop(from, to, origin);
  const auto [dtype, rows, count] = from.view.shape;
  const std::int64_t most = tile_bytes_ / size_of(dtype);
  for (std::int64_t done = 0; done < count; done += most) {
    const auto tile_of = [&, type = dtype, left = count - done](const Operand& whole) {
      return flat(whole.buffer, type, first_of(whole) + done, std::min(most, left), whole.access);
    };
    Ring& ring = tier_of(to) == Tier::device ? inward_ : outward_;
    const Operand staged = ring.take(program_, Tier::host, tile_of(from));
    hop(tile_of(from), staged, origin);
    hop(staged, tile_of(to), origin);
  }
}

void TierCopier::hop(Operand from, Operand to, const Origin& origin) {
  const char* name = tier_of(to) == Tier::device ? "to device" : "to host";
  if (tier_of(from) == Tier::nvme) name = "read";
  if (tier_of(to) == Tier::nvme) name = "write";
  const int stream = program_.stream({prefix_ + name});
  program_.instructions.push_back(
      {Copy{}, {from.as(Access::read), to.as(Access::write)}, stream, origin});
}

void route_copies(const PassContext& context, Program& program) {
  TierCopier copier(program, "", context.compiler.layout.tiers.tile_bytes);
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    if (std::holds_alternative<Copy>(instruction.action)) {
      copier.move(instruction.operands[0], instruction.operands[1], instruction.origin);
    } else {
      program.instructions.push_back(std::move(instruction));
    }
  }
}

}  // namespace sennit::passes

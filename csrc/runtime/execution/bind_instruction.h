#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/execution/machine.h"

namespace sennit {

/// Takes a snapshot's tiles in order, on the thread of its stream. It may block, and never throws.
using TileSink = std::function<void(std::span<const std::byte>)>;

/// An instruction of a linked program, at its addresses. A `Write` goes to whatever `sink` is when
/// it runs.
std::unique_ptr<Operation> bind_instruction(const Machine& machine, const Program& program,
                                            const Instruction& instruction, const TileSink& sink);

}  // namespace sennit

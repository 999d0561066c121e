#pragma once

#include <memory>

#include "runtime/machine.h"
#include "runtime/snapshot.h"

namespace sennit {

/// An instruction of a linked program, at its addresses. A `Write` goes to whatever `sink` is when
/// it runs.
std::unique_ptr<Operation> bind_instruction(const Machine& machine, const Program& program,
                                            const Instruction& instruction, const TileSink& sink);

}  // namespace sennit

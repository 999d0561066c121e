#pragma once

#include "config/config.h"
#include "program/compiler.h"

namespace sennit {

/// The memory that a rank takes for a program. A plan and a run both decide by it what fits.
struct Demand {
  TierBytes arenas{};
  /// On the host, beside its arena: a bound on the instructions, once they are verified and bound,
  /// the steps that `checkpoint.memory` holds, and an island's anchor.
  std::int64_t program = 0, checkpoints = 0, anchor = 0;
  /// On a GPU, beside its arena: what NCCL takes as the ranks connect, and what the kernels and
  /// their libraries take after that, as they are bound.
  std::int64_t nccl = 0, workspaces = 0;

  TierBytes beside_arenas() const;
  TierBytes total() const;
};

/// What a rank takes for its state alone, which is known before any program is made.
Demand demand_of(const State& state, const Groups& groups, const Config& config);

/// `Demand::workspaces` for any of the compiler's programs.
std::int64_t workspace_bytes(const Compiler& compiler);

/// What the calls add to `Demand::program`. It is known before the outline, which may be too large
/// to make.
std::int64_t least_program_bytes(const Compiler& compiler, int pipeline_rank);

Demand demand_of(const Compiler& compiler, const Program& outline, const Config& config);

}  // namespace sennit

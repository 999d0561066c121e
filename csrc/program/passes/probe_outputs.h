#pragma once

#include <vector>

#include "program/program.h"

namespace sennit::passes {

/// Sums of the outputs of a program's kernels. One that is not finite tells the same of its output.
struct Probes {
  int host_sums = -1;        ///< a buffer of doubles, filled by the time of the program's result
  std::vector<int> kernels;  ///< the instruction behind each sum, in the program's order
};

/// For `debug.check_finite`: follows each kernel of a linked program, up to its result, by a probe.
/// Probes only read, and have memory of their own at the ends of the arenas.
Probes probe_outputs(Program& program);

}  // namespace sennit::passes

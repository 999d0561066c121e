#include "runtime/saving/start.h"

#include "checkpoint/steps.h"

namespace sennit {

Start start_of(const CheckpointConfig& checkpoint, bool has_own_checkpoint) {
  if (has_own_checkpoint) return Start::resume;
  if (!checkpoint.load) return Start::afresh;
  return checkpoint.load_only ? Start::weights_only : Start::branch;
}

std::optional<std::string> continued_run(const Config& config) {
  const Start start = start_of(config.checkpoint, !committed_steps(config.job_dir()).empty());
  if (start == Start::resume) return config.job_dir();
  return start == Start::branch ? config.checkpoint.load : std::nullopt;
}

}  // namespace sennit

#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "runtime/engine.h"

namespace sennit {

/// Saves the weights and the optimizer's state. Called by every rank.
void save_state(Engine& engine, const std::string& run_dir, RunRecord record,
                std::optional<int> keep);

/// Loads what this rank holds, whatever layout wrote it. Refuses a checkpoint whose model differs
/// from the engine's, which `model` describes as `RunRecord::model` does.
void restore_state(Engine& engine, const Checkpoint& checkpoint, const std::string& model);

}  // namespace sennit

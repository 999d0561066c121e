#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/engine.h"

namespace sennit {

/// Both load what this rank holds, whatever layout wrote it. They refuse a checkpoint whose model
/// differs from the engine's, which `model` describes as `RunRecord::model` does.
void restore_weights(Engine& engine, const Checkpoint& checkpoint, const std::string& model);
void restore_state(Engine& engine, const Checkpoint& checkpoint, const std::string& model);

/// What `restore_state` reads.
std::vector<Piece> restored_pieces(const Engine& engine);

}  // namespace sennit

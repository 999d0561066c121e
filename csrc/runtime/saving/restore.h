#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/execution/engine.h"

namespace sennit {

/// Both load what this rank holds, whatever layout wrote it. They refuse a checkpoint whose model
/// differs from the engine's, which `model` describes as `RunRecord::model` does.
/// With a `seed`, adapters that the checkpoint lacks are drawn from that instead.
void restore_weights(Engine& engine, const Checkpoint& checkpoint, const std::string& model,
                     std::optional<std::uint64_t> seed = {});
void restore_state(Engine& engine, const Checkpoint& checkpoint, const std::string& model);

/// What `restore_state` reads.
std::vector<Piece> restored_pieces(const Engine& engine);

}  // namespace sennit

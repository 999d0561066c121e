#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/execution/parameters.h"

namespace sennit {

enum class SavedWeights : std::uint8_t { last, averaged };

/// What is wanted of a checkpoint, and for which model.
struct Restoration {
  std::string model;  ///< as `RunRecord::model` describes it
  SavedWeights which = SavedWeights::last;
  PartialSource unsaved = {};  ///< of the weights that a checkpoint leaves out
};

/// The slot that has them for a parameter, which lacks an average if it was frozen. Refuses
/// averages from a checkpoint that has none.
std::string slot_of(const Checkpoint& checkpoint, const std::string& parameter, SavedWeights which);

/// Refuses a checkpoint of another model, or of adapters for other weights.
void require_same_model(const Engine& engine, const Checkpoint& checkpoint,
                        const std::string& model);

/// Both load this rank's `Share::read`, whatever layout wrote it, and `gather_from_replicas` brings
/// the rest. They refuse a checkpoint whose model differs from the engine's. With a `seed`,
/// adapters that the checkpoint lacks start as in a new run.
void restore_weights(Engine& engine, const Checkpoint& checkpoint, const Restoration& wanted,
                     std::optional<std::uint64_t> seed = {});
void restore_state(Engine& engine, const Checkpoint& checkpoint, const Restoration& wanted);

/// For people, if two descriptions have digests of their models' graphs, and those differ.
std::optional<std::string> changed_code(const std::string& before, const std::string& after);

/// What `restore_state` reads.
std::vector<Piece> restored_pieces(const Engine& engine);

}  // namespace sennit

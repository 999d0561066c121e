#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/training/batches.h"
#include "runtime/training/data_sets.h"

// The reference model's log-probabilities of each pair's answers. They are computed once, by the
// weights that the run begins with, and each checkpoint keeps them as attachments.
namespace sennit {

using Attachments = std::map<std::string, std::string>;

bool reads_references(const Config& config, const Model& model);

/// Takes over those that a checkpoint has. Refuses one that has some, but not this data's: its
/// weights are no longer the reference.
void adopt_references(const Attachments& saved, DataSets& data, Attachments& kept);

/// Computes those that are missing, by the engine's weights. Called by every rank.
void compute_references(Engine& engine, BatchLoader& loader, DataSets& data, Attachments& kept);

}  // namespace sennit

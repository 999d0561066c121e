#pragma once

#include <map>
#include <span>
#include <string>

#include "config/config.h"
#include "data/blend.h"
#include "runtime/execution/engine.h"

namespace sennit {

/// By config key: what all of a run's islands have to agree on, besides the model. The rest, such
/// as the layout and the compression, is each one's own.
using Terms = std::map<std::string, std::string>;

/// `training` is empty if the batches are the caller's.
Terms terms_of(const Config& config, const Engine& engine, std::span<const Ingredient> training);

/// Refuses by name each term that differs. `where` has the run's.
void require_same_terms(const Terms& theirs, const Terms& ours, const std::string& where);

}  // namespace sennit

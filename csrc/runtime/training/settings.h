#pragma once

#include "config/config.h"
#include "graph/model.h"

namespace sennit {

/// Refuses settings of the optimizer and of routers that would apply to nothing in the model.
void check_settings_apply(const Config& config, const Model& model);

/// Refuses a job of islands that cannot train as one of them.
void check_island_settings(const Config& config);

}  // namespace sennit

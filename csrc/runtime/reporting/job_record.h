#pragma once

#include <string>

#include "runtime/execution/engine.h"

namespace sennit {

/// The text of run.json: what `sennit report` needs to know of the job. `config` is YAML, and
/// `model` is JSON. Called by every rank.
std::string record_job(const Engine& engine, const std::string& summary, const std::string& config,
                       const std::string& model);

}  // namespace sennit

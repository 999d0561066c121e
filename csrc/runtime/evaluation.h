#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/batches.h"

// The forward-only programs.
namespace sennit {

struct Evaluation {
  double loss = 0;
  std::int64_t tokens = 0;
};

/// The validation samples of a config. They are shuffled by a fixed key, so that a few batches are
/// a fair sample of the whole, and the same one for every run.
Samples validation_samples(const DataConfig& data);

/// The mean loss of the first `batches` global batches, or of every sample once if there are fewer.
/// Called by every rank.
Evaluation evaluate(Engine& engine, BatchLoader& loader, const Samples& samples, int batches);

/// The logits of the token after `prefix`, from an engine of one rank that was made for sampling.
std::vector<float> next_logits(Engine& engine, std::span<const std::int64_t> prefix);

}  // namespace sennit

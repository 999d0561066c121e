#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/training/batches.h"
#include "runtime/training/data_sets.h"

// The forward-only programs.
namespace sennit {

struct Evaluation {
  double loss = 0;
  std::int64_t tokens = 0;
  std::map<std::string, double> losses;  ///< of each set that has a name
};

/// The mean loss over the first `batches` global batches of each set, or as many as take no sample
/// twice. Called by every rank.
Evaluation evaluate(Engine& engine, BatchLoader& loader, std::span<ValidationSet> sets,
                    int batches);

/// The logits of the token after `prefix`, from an engine of one rank that was made for sampling.
std::vector<float> next_logits(Engine& engine, std::span<const std::int64_t> prefix);

}  // namespace sennit

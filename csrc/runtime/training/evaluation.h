#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/training/batches.h"
#include "runtime/training/data_sets.h"

namespace sennit {

struct Evaluation {
  double loss = 0;
  std::int64_t tokens = 0;                ///< or pairs
  std::map<std::string, double> losses;   ///< of each set that has a name
  std::map<std::string, double> metrics;  ///< those of the model's that validation has
};

/// The mean loss over the first `batches` global batches of each set, or as many as take no sample
/// twice. Called by every rank.
Evaluation evaluate(Engine& engine, BatchLoader& loader, std::span<ValidationSet> sets,
                    int batches);

}  // namespace sennit

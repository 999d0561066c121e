#pragma once

#include <vector>

#include "runtime/execution/parameters.h"
#include "runtime/training/batches.h"

namespace sennit {

/// A model that runs forward only, under any layout. Every member is called by every rank.
class Predictor {
 public:
  Predictor(World& world, const Config& config, Model model);

  const Engine& engine() const { return engine_; }

  void load(const PartialSource& weights);
  /// Takes the weights of a run of the same model, under whatever layout.
  void copy_weights(Engine& from, bool only_trained);

  /// What the last block gives for each token of the global batch.
  std::vector<float> predict(const CallersBatch& batch);
  /// Adds the last batch's tokens to the caches of a model that decodes.
  void remember();

 private:
  Engine engine_;
  BatchLoader loader_;
};

}  // namespace sennit

#include "program/spill.h"

namespace sennit {

Layout spill_gradients(const Compiler& compiler, int pipeline_rank,
                       const CheckpointConfig& checkpoint,
                       const std::function<bool(const Demand&)>& fits) {
  const Coordinates at = compiler.coordinates(pipeline_rank);
  Layout layout = compiler.layout;
  const auto fits_keeping = [&](int groups) {
    layout.tiers.first_spilled = groups;
    const Compiler trial(compiler.model, layout, compiler.optimizer, compiler.purpose, at.data,
                         at.tensor);
    return fits(demand_of(trial, trial.outline(pipeline_rank), checkpoint));
  };
  int kept = 0, too_many = static_cast<int>(compiler.groups.all.size());
  if (fits_keeping(too_many)) return layout;
  while (too_many - kept > 1) {
    const int middle = (kept + too_many) / 2;
    (fits_keeping(middle) ? kept : too_many) = middle;
  }
  layout.tiers.first_spilled = kept;
  return layout;
}

}  // namespace sennit

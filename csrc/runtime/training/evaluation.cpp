#include "runtime/training/evaluation.h"

#include <algorithm>

namespace sennit {

Evaluation evaluate(Engine& engine, BatchLoader& loader, std::span<ValidationSet> sets,
                    int batches) {
  const Layout& layout = engine.layout();
  const std::int64_t batch = layout.sequences() * layout.mesh.size(kDataAxes);
  Evaluation all;
  for (auto& [name, blend] : sets) {
    const std::int64_t end = std::min(blend.without_repeats(), batches * batch);
    double loss = 0;
    std::int64_t tokens = 0;
    for (std::int64_t first = 0; first < end; first += batch) {
      const std::span<Range> draws = blend.divide({first, std::min(first + batch, end)});
      for (std::size_t i = 0; i < draws.size(); ++i) {  // rounding may give one too many
        draws[i] = intersect(draws[i], {0, blend.ingredients()[i].samples.size()});
      }
      const std::int64_t counted = loader.load(Purpose::evaluate, blend, draws, layout.sequences());
      tokens += counted;
      loss += engine.run(Purpose::evaluate).loss;
      for (std::size_t i = 0; i < engine.model().metrics.size(); ++i) {
        const Metric& metric = engine.model().metrics[i];
        if (!metric.is_validated) continue;
        const double sum = engine.metric_sums()[i] * static_cast<double>(counted);
        if (metric.is_loss) loss += sum;
        if (!metric.name.empty()) all.metrics[metric.name] += sum;
      }
    }
    if (!name.empty()) all.losses[name] = loss / static_cast<double>(tokens);
    all.loss += loss;
    all.tokens += tokens;
  }
  all.loss /= static_cast<double>(all.tokens);
  for (auto& [name, value] : all.metrics) value /= static_cast<double>(all.tokens);
  return all;
}

}  // namespace sennit

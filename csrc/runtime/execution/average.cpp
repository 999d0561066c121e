#include "runtime/execution/average.h"

#include <vector>

namespace sennit {
namespace {

/// Calls `visit(weights, average)` for each box of the trained parameters that the rank holds.
template <class Visit>
void visit_pairs(const Engine& engine, const Visit& visit) {
  std::vector<Holding> weights = holdings(engine, slot_names::weight, Share::held);
  std::erase_if(weights, [](const Holding& holding) { return holding.parameter->frozen; });
  const std::vector<Holding> averages = holdings(engine, slot_names::average, Share::held);
  for (std::size_t i = 0; i < averages.size(); ++i) visit(weights[i], averages[i]);
}

}  // namespace

void start_average(Engine& engine) {
  visit_pairs(engine, [&](const Holding& weights, const Holding& average) {
    replace(engine, average, fetch(engine, weights));
  });
}

void swap_average(Engine& engine) {
  visit_pairs(engine, [&](const Holding& weights, const Holding& average) {
    const std::vector<float> kept = fetch(engine, weights);
    replace(engine, weights, fetch(engine, average));
    replace(engine, average, kept);
  });
}

}  // namespace sennit

#include "runtime/reporting/norms.h"

#include <cmath>
#include <cstring>

#include "comm/alone.h"
#include "runtime/execution/parameters.h"

namespace sennit {
namespace {

struct Term {
  std::int64_t parameter;
  double squares;
};

/// The sum of a field's squares, by parameter.
std::vector<double> sum_squares(Engine& engine, Field field) {
  const std::vector<Parameter>& parameters = engine.model().parameters;
  std::string own;
  or_end_job(engine.world, [&] {
    std::vector<float> values;
    for (const Holding& holding : holdings(engine, field, Share::owned)) {
      if (holding.parameter->frozen) continue;
      values.resize(holding.piece.box.size());
      fetch(engine, holding, 0, values);
      Term term{holding.parameter - parameters.data(), 0};
      for (const double value : values) term.squares += value * value;
      own.append(reinterpret_cast<const char*>(&term), sizeof term);
    }
  });
  std::vector<double> sums(parameters.size());
  for (const std::string& terms : engine.world.gather(own)) {
    for (std::size_t at = 0; at < terms.size(); at += sizeof(Term)) {
      Term term{};
      std::memcpy(&term, &terms[at], sizeof term);
      sums[term.parameter] += term.squares;
    }
  }
  return sums;
}

}  // namespace

std::vector<ParameterNorms> measure_norms(Engine& engine) {
  const std::vector<double> weights = sum_squares(engine, kWeights);
  const std::vector<double> gradients = sum_squares(engine, kGradients);
  if (engine.world.rank() != 0) return {};
  std::vector<ParameterNorms> norms;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Parameter& parameter = engine.model().parameters[i];
    if (parameter.frozen) continue;
    norms.push_back({parameter.name, std::sqrt(weights[i]), std::sqrt(gradients[i])});
  }
  return norms;
}

}  // namespace sennit

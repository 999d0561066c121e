#include "runtime/training/inspection.h"

#include <utility>

#include "runtime/execution/routers.h"

namespace sennit {

Constant run_isolated(const Config& config, Model model, const CallersBatch& batch,
                      const PartialSource& given) {
  Engine engine(solitary_world(), config, std::move(model), {Purpose::sample});
  reset_routers(engine);
  load_first_weights(engine, given, config.run.seed);
  BatchLoader(engine, engine.model().embedded_ids())
      .load(Purpose::sample, batch, engine.layout().sequences());
  engine.run(Purpose::sample);
  return {engine.compiler().blocks.back()->outputs[0].shape, engine.read_output(Purpose::sample)};
}

}  // namespace sennit

#include "runtime/training/predictor.h"

#include <algorithm>
#include <utility>

#include "comm/alone.h"
#include "runtime/execution/routers.h"
#include "runtime/training/outputs.h"

namespace sennit {

Predictor::Predictor(World& world, const Config& config, Model model)
    : engine_(world, config, std::move(model), {Purpose::sample}),
      loader_(engine_, engine_.model().embedded_ids()) {
  reset_routers(engine_);
}

void Predictor::load(const PartialSource& weights) {
  together(engine_.world, [&] { load_first_weights(engine_, weights, 0); });
  gather_from_replicas(engine_, slot_names::weight);
}

void Predictor::copy_weights(Engine& from, bool only_trained) {
  for (const Parameter& own : engine_.model().parameters) {
    const Parameter& theirs = from.model().parameter(own.name);
    if (only_trained && theirs.frozen) continue;
    const std::vector<float> whole = gather(from, theirs, slot_names::weight);
    or_end_job(engine_.world, [&] { set_weights(engine_, own, whole); });
  }
  RouterStates routers;
  save_routers(from, routers);
  load_router_biases(engine_, routers);
}

std::vector<float> Predictor::predict(const CallersBatch& batch) {
  loader_.load(Purpose::sample, batch, engine_.layout().sequences());
  return run_for_output(engine_, Purpose::sample);
}

void Predictor::remember() {
  const auto size_of_buffer = [&](int id) { return engine_.program().buffers[id].bytes; };
  std::vector<std::byte> rows;
  for (const std::vector<CacheBuffers>& of_block : engine_.state().caches) {
    for (const auto [kept, update] : of_block) {
      rows.resize(size_of_buffer(kept) + size_of_buffer(update));
      engine_.read(kept, 0, std::span(rows).first(size_of_buffer(kept)));
      engine_.read(update, 0, std::span(rows).last(size_of_buffer(update)));
      engine_.write(kept, 0, std::span(rows).last(size_of_buffer(kept)));
    }
  }
}

}  // namespace sennit

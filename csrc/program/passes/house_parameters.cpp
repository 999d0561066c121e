// ZeRO 0 to 3, hybrid sharding and offload are all one plan. Weights are fetched and gathered
// before a stay, and gradients reduced and sent home after one. A group whose home is whole and on
// the device has one stay a step, in that home; any other takes turns in a window.

#include "program/passes/residency.h"

namespace sennit::passes {
namespace {

void house_weights(Residency& residency) {
  const Layout& layout = residency.layout;
  const bool offloaded = layout.tiers.weights != Tier::device;
  const bool windowed = layout.shards_weights || offloaded;
  for (const Stay& stay : residency.stays(
           Slot::Kind::weight, windowed ? residency.device_window() : Residency::kUnbounded)) {
    const Home& home = *residency.context.state.home_of(stay.group);
    const Range all = residency.all_of(stay.group);
    const Store whole =
        windowed ? residency.make_store(stay.group, home.weights.dtype, all) : home.weights;
    residency.occupy(stay, Slot::Kind::weight, whole);

    std::vector<Instruction>& ahead = residency.early(stay.enter);
    if (offloaded) ahead.push_back(residency.copy(home.weights, whole, home.shard));
    if (layout.shards == 1) continue;
    ahead.push_back(
        residency.collective(Transfer::all_gather, residency.shard_channel(),
                             (offloaded ? whole : home.weights).at(home.shard, Access::read),
                             whole.at(all, Access::write)));
  }
}

}  // namespace

void house_parameters(const Context& context, Program& program) {
  Residency residency(context, program);
  house_weights(residency);
  if (context.compiler.purpose == Purpose::train) house_gradients(residency);
  residency.splice();
}

}  // namespace sennit::passes

#include <sstream>

#include "checkpoint/checkpoint.h"
#include "checkpoint/steps.h"
#include "comm/world.h"

namespace sennit {
namespace {

/// The first rank's view, since a shared file system may show each rank another.
std::vector<std::int64_t> agree_on_steps(World& world, const std::string& run_dir) {
  std::string listed;
  together(world, [&] {
    if (world.rank() != 0) return;
    for (const std::int64_t step : committed_steps(run_dir)) listed += fmt::format("{} ", step);
  });
  std::istringstream words(world.broadcast(listed, 0));
  std::vector<std::int64_t> steps;
  for (std::int64_t step = 0; words >> step;) steps.push_back(step);
  return steps;
}

/// Runs `work` on every rank, and tells all of them of the damage that the lowest met, if any did.
std::string damage_met(World& world, const std::function<void()>& work) {
  std::string own, first;
  together(world, [&] {
    try {
      work();
    } catch (const Damage& damage) {
      own = damage.what();
    }
  });
  for (const std::string& message : world.gather(own)) {
    if (first.empty()) first = message;
  }
  return world.broadcast(first, 0);
}

}  // namespace

bool resume_checkpoint(World& world, const std::string& run_dir,
                       const std::function<void(const Checkpoint&)>& load,
                       const std::function<void(const std::string&)>& warn) {
  std::string faults;
  for (const std::int64_t step : agree_on_steps(world, run_dir)) {
    const std::string damage = damage_met(world, [&] { load(Checkpoint::open(run_dir, step)); });
    if (damage.empty()) return true;
    together(world, [&] {
      warn(fmt::format("passing over the checkpoint of step {}: {}", step, damage));
    });
    faults += fmt::format("\n  {}", damage);
  }
  if (faults.empty()) return false;
  refuse("no checkpoint of {} is usable; restore one, or choose another run.dir to start afresh:{}",
         run_dir, faults);
}

}  // namespace sennit

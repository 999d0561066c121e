#include "checkpoint/resume.h"

#include <set>

#include "checkpoint/assembly.h"
#include "checkpoint/inventory.h"
#include "checkpoint/lineage.h"
#include "checkpoint/steps.h"
#include "checkpoint/verified_read.h"
#include "comm/exchange.h"
#include "comm/world.h"

namespace sennit {
namespace {

/// The shared level is as the first rank sees it, since a file system may show each rank another.
std::set<StoredStep> agree_on_steps(World& world, const Places& places, const Nodes& nodes) {
  std::string text;
  together(world, [&] {
    if (world.rank() == 0) text = Lineage::read(places.run_dir);
  });
  const Lineage lineage(world.broadcast(text, 0));

  std::vector<std::tuple<std::int64_t, Level, std::string>> own;
  together(world, [&] {
    for (const Level level : kLevels) {
      if (level == Level::shared ? world.rank() != 0 : !nodes.leads(world.rank())) continue;
      for (const StoredStep& found : stored_steps(places, level, lineage)) {
        own.emplace_back(found.step, level, found.job);
      }
    }
  });
  std::set<StoredStep> steps;
  for (const auto& of_rank : all_gather_values(world, own)) {
    for (const auto& [step, level, job] : of_rank) steps.insert({step, level, job});
  }
  return steps;
}

/// To go back for an I/O error would give up the only copy of a step that may be good. On a node
/// level a dead disk is expected, and there are other copies.
void load_shared(const std::string& run_dir, std::int64_t step, const Reader& reader) {
  try {
    reader.load(Checkpoint::open(run_dir, step));
  } catch (const Unreadable& error) {
    fail("{}; start again once the file can be read, or rename {} to go back to an older step",
         error.what(), step_directory(run_dir, step));
  }
}

}  // namespace

std::optional<Resumption> resume_checkpoint(World& world, const Places& places, const Nodes& nodes,
                                            const Reader& reader) {
  std::string faults;
  for (const StoredStep& stored : agree_on_steps(world, places, nodes)) {
    const std::int64_t step = stored.step;
    std::string damage, place;
    if (stored.level == Level::shared) {
      damage = damage_met(world, [&] { load_shared(places.run_dir, step, reader); });
      place = step_directory(places.run_dir, step);
    } else {
      Assembly assembly(world, nodes, places.fenced(stored.level), stored.job, step);
      damage = assembly.load(reader);
      place = fmt::format("the {} level", name_of(stored.level));
      if (!damage.empty()) damage = fmt::format("on {}, {}", place, damage);
      if (assembly.fetched() > 0) {
        place += fmt::format(", with {} files fetched from other nodes", assembly.fetched());
      }
    }
    if (damage.empty()) return Resumption{stored.level, place};
    together(world, [&] {
      reader.warn(fmt::format("skipping the checkpoint of step {}: {}", step, damage));
    });
    faults += fmt::format("\n  {}", damage);
  }
  if (faults.empty()) return std::nullopt;
  refuse("no checkpoint of {} is usable; restore one, or choose another run.dir to start afresh:{}",
         places.run_dir, faults);
}

}  // namespace sennit

#include "checkpoint/inventory.h"

#include <algorithm>
#include <optional>
#include <set>

#include "checkpoint/checkpoint.h"
#include "checkpoint/lineage.h"
#include "checkpoint/steps.h"
#include "checkpoint/verified_read.h"

namespace sennit {
namespace {

std::string run_dir_of(const Places& places, Level level, const std::string& job) {
  return level == Level::shared ? places.run_dir : places.root(level).value_or("") + '/' + job;
}

StepReport inspect(const Places& places, const StoredStep& stored, bool verify) {
  const std::string run_dir = run_dir_of(places, stored.level, stored.job);
  StepReport report{stored.step, std::string(name_of(stored.level)),
                    step_directory(run_dir, stored.step)};
  const auto check = [&](const auto& work) {
    try {
      work();
    } catch (const Damage& damage) {
      report.faults.emplace_back(damage.what());
    }
  };
  report.is_milestone = is_marked_milestone(report.path);
  const std::vector<std::string> present = list_directory(report.path);
  for (const std::string& name : present) {
    try {
      report.bytes += open_stored(fmt::format("{}/{}", report.path, name)).size();
    } catch (const Damage&) {
      continue;  // if it is one of the step's own files, the checks below will say so
    }
  }

  std::optional<Checkpoint> checkpoint;
  check([&] { checkpoint = Checkpoint::open(run_dir, stored.step); });
  if (!checkpoint) return report;
  if (verify) check([&] { checkpoint->verify_index(); });
  for (const std::string& name : checkpoint->shards()) {
    const bool is_here = std::ranges::binary_search(present, name);
    ++report.shards;
    report.shards_here += is_here ? 1 : 0;
    if (is_here ? verify : stored.level == Level::shared) {
      check([&] { checkpoint->verify_shard(report.path, name); });
    }
  }
  return report;
}

}  // namespace

std::vector<StoredStep> stored_steps(const Places& places, Level level, const Lineage& lineage) {
  const bool is_shared = level == Level::shared;
  std::vector<StoredStep> found;
  for (const std::string& job : is_shared ? std::vector<std::string>(1) : places.jobs(level)) {
    for (const std::int64_t step : committed_steps(run_dir_of(places, level, job))) {
      if (is_shared || lineage.counts(job, step)) found.push_back({step, level, job});
    }
  }
  return found;
}

std::vector<StepReport> inspect_steps(const Places& places, bool verify) {
  const Lineage lineage(Lineage::read(places.run_dir));
  std::set<StoredStep> steps;
  for (const Level level : kLevels) {
    for (const StoredStep& stored : stored_steps(places, level, lineage)) steps.insert(stored);
  }
  std::vector<StepReport> reports;
  for (const StoredStep& stored : steps) {
    StepReport report = inspect(places, stored, verify);
    // A running job may have retired the step meanwhile.
    if (path_exists(manifest_path(report.path))) reports.push_back(std::move(report));
  }
  return reports;
}

}  // namespace sennit

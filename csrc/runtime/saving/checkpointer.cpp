#include "runtime/saving/checkpointer.h"

#include <algorithm>
#include <utility>

#include "checkpoint/resume.h"
#include "core/seconds.h"
#include "runtime/execution/parameters.h"
#include "runtime/saving/restore.h"

namespace sennit {
namespace {

/// Only training looks at the node levels.
Places places_for(World& world, const Config& config, bool is_training) {
  std::optional<Places> places;
  together(world, [&] { places = {config.run.dir}; });
  if (is_training) places->memory_dir = kSharedMemory;
  if (is_training && config.checkpoint.local) places->local_dir = config.checkpoint.local->dir;
  return *places;
}

}  // namespace

Checkpointer::Checkpointer(Engine& engine, const Config& config)
    : engine_(engine),
      config_(config.checkpoint),
      seed_(config.run.seed),
      is_training_(engine.compiler().purpose == Purpose::train),
      intervals_{config_.memory ? config_.memory->every : Interval{},
                 config_.local ? config_.local->every : Interval{}, config_.every},
      places_(places_for(engine.world, config, is_training_)),
      nodes_(engine.world, places_.node) {}

Checkpointer::~Checkpointer() {
  try {
    if (saver_) engine_.await_snapshot();
  } catch (const std::exception&) {
    return;  // whoever ran the step has had this failure already
  }
}

void Checkpointer::describe(const Note& note) const {
  if (!is_training_ || !config_.every.is_set() || engine_.world.rank() != 0) return;
  for (const auto& place : {places_.root(Level::local), std::optional(places_.run_dir)}) {
    if (!place || allows_direct_io(*place)) continue;
    note("saving", fmt::format("{} has no direct I/O, so saves cost more CPU time", *place));
  }
  if (config_.local && config_.local->replicas >= nodes_.count()) {
    note("saving", fmt::format("checkpoint.local.replicas is {}, but there are {} other nodes",
                               config_.local->replicas, nodes_.count() - 1));
  }
}

Checkpointer::Restored Checkpointer::restore(const std::string& model, const Note& note) {
  together(engine_.world, [&] { describe(note); });
  RunRecord saved;
  const std::vector<Piece> wanted = restored_pieces(engine_);
  const Reader reader{wanted,
                      [&](const Checkpoint& checkpoint) {
                        restore_state(engine_, checkpoint, model);
                        saved = checkpoint.record();
                      },
                      [&](const std::string& text) { note("warning", text); }};
  together(engine_.world, [&] {
    if (!is_training_ || !config_.load) return;
    const RunName name = parse_run_name(*config_.load);
    if (name.step && canonical_path(name.dir) == canonical_path(places_.run_dir)) {
      refuse("checkpoint.load is a step of run.dir itself; to roll back, set a new run.dir too");
    }
  });
  const std::optional<Resumption> found = resume_checkpoint(engine_.world, places_, nodes_, reader);
  if (!found) return config_.load ? branch(model, note) : Restored{};

  note("weights", fmt::format("of step {}, from {}", saved.step, found->place));
  if (config_.load) note("", "checkpoint.load is not used, as the run has its own checkpoint");
  step_ = saved.step;
  if (found->level == Level::shared) shared_step_ = saved.step;
  return {true, std::move(saved)};
}

Checkpointer::Restored Checkpointer::branch(const std::string& model, const Note& note) {
  World& world = engine_.world;
  const std::string run = config_.load.value_or("");
  const auto naming_the_key = [&](const auto& work) {
    together(world, [&] {
      try {
        work();
      } catch (const Refusal& refusal) {
        refuse("checkpoint.load: {}", refusal.what());
      }
    });
  };
  // That run may still be saving, so one rank chooses the step.
  std::int64_t step = 0;
  naming_the_key([&] {
    if (world.rank() == 0) step = Checkpoint::open(run).record().step;
  });
  world.sum({&step, 1});

  Restored restored{true};
  naming_the_key([&] {
    const Checkpoint checkpoint = Checkpoint::open(parse_run_name(run).dir, step);
    if (config_.load_only) {
      restore_weights(engine_, checkpoint, model, seed_);
    } else {
      restore_state(engine_, checkpoint, model);
      restored.record = checkpoint.record();
    }
    note("weights", fmt::format("{}of step {}, from {}", config_.load_only ? "alone, " : "", step,
                                checkpoint.path()));
  });
  return restored;
}

void Checkpointer::start(std::int64_t step, std::function<void()> prepare) {
  prepare_ = std::move(prepare);
  if (config_.every.is_set()) open_saver(step);
  begun_at_.fill(Clock::now());
}

void Checkpointer::open_saver(std::int64_t step) {
  if (saver_) return;
  SavePolicy policy{{}, {config_.keep, config_.keep_every}};
  for (const Level level : kLevels) {
    if (level == Level::shared || intervals_[static_cast<int>(level)].is_set()) {
      policy.levels.push_back(level);
    }
  }
  if (config_.local) policy.replicas = config_.local->replicas;
  ParameterShapes shapes;
  for (const Parameter& parameter : engine_.model().parameters) {
    shapes[parameter.name] = parameter.dims;
  }
  World& world = engine_.world;
  saver_.emplace(world, places_, nodes_, policy,
                 Catalog(world, std::move(shapes), saved_pieces(engine_)), step);
}

void Checkpointer::after_step(const RunRecord& record, bool is_last) {
  step_ = record.step;
  if (!saver_) return;
  if (is_last && config_.every.is_set()) return save(record);
  const Clock::time_point began = Clock::now();
  const std::vector<Level> levels = due_levels(record.step);
  if (!levels.empty()) begin(record, levels);
  stalled_ += Clock::now() - began;
}

std::vector<Level> Checkpointer::due_levels(std::int64_t step) {
  // Clocks and disks differ among ranks, so they vote, in the steps in which either matters.
  std::array<std::int64_t, 2 * kLevels.size()> votes{};
  const auto late = std::span(votes).first(kLevels.size());
  const auto busy = std::span(votes).last(kLevels.size());
  bool matters = false;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    const double interval = intervals_[i].seconds;
    late[i] = interval > 0 && to_seconds(Clock::now() - begun_at_[i]) >= interval ? 1 : 0;
    busy[i] = saver_->is_busy(kLevels[i]) ? 1 : 0;
    matters = matters || interval > 0 || saver_->is_under_way(kLevels[i]);
  }
  if (matters) engine_.world.sum(votes);

  std::vector<Level> levels;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    if (busy[i] == 0) wait(std::array{kLevels[i]});
    const auto divides = [&](std::int64_t every) { return every > 0 && step % every == 0; };
    if (divides(intervals_[i].steps) || (late[i] > 0 && busy[i] == 0) ||
        (kLevels[i] == Level::shared && divides(config_.keep_every.value_or(0)))) {
      levels.push_back(kLevels[i]);
    }
  }
  return levels;
}

void Checkpointer::begin(const RunRecord& record, std::span<const Level> levels) {
  engine_.await_snapshot();
  wait(levels);
  engine_.snapshot(saver_->begin(record, levels, prepare_));
  for (const Level level : levels) begun_at_[static_cast<int>(level)] = Clock::now();
  if (levels.back() == Level::shared) begun_step_ = record.step;
}

void Checkpointer::wait(std::span<const Level> levels) {
  for (const Level level : levels) {
    if (!saver_ || !saver_->is_under_way(level)) continue;
    if (saver_->is_busy(level)) engine_.await_snapshot();
    try {
      saver_->wait(level);
    } catch (const Error&) {
      // The failure may end the job, which should not cost the other levels their steps.
      wait(kLevels);
      throw;
    }
    if (level == Level::shared) shared_step_ = begun_step_;
  }
}

void Checkpointer::save(const RunRecord& record) {
  const Clock::time_point began = Clock::now();
  step_ = record.step;
  wait(kLevels);
  if (shared_step_ != step_) {
    open_saver(step_);
    begin(record, std::array{Level::shared});
  }
  together(engine_.world, [&] { finish(); });
  stalled_ += Clock::now() - began;
}

void Checkpointer::finish() {
  wait(kLevels);
  if (shared_step_ == step_ && nodes_.leads(engine_.world.rank())) release_memory(places_);
}

double Checkpointer::take_stall_seconds() {
  // The host waits for a snapshot only while the updates do too, so the two are not added.
  return std::max(to_seconds(std::exchange(stalled_, {})), engine_.take_stall_seconds());
}

}  // namespace sennit

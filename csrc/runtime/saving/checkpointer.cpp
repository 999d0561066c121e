#include "runtime/saving/checkpointer.h"

#include <algorithm>
#include <utility>

#include "checkpoint/preflight.h"
#include "checkpoint/resume.h"
#include "core/notice.h"
#include "core/seconds.h"
#include "runtime/execution/node_fault.h"
#include "runtime/execution/parameters.h"
#include "runtime/saving/restore.h"
#include "runtime/saving/start.h"
#include "storage/mutation.h"

namespace sennit {
namespace {

/// Only training looks at the node levels.
Places places_for(World& world, const Config& config, const RunLock* lock) {
  Places places = locate_run(world, config.job_dir());
  if (lock == nullptr) return places;
  places.fence = lock->fence();
  places.memory_dir = kSharedMemory;
  if (config.checkpoint.local) places.local_dir = config.checkpoint.local->dir;
  return places;
}

}  // namespace

Checkpointer::Checkpointer(Engine& engine, const Config& config, const RunLock* lock)
    : engine_(engine),
      config_(config.checkpoint),
      seed_(config.run.seed),
      is_training_(engine.compiler().purpose == Purpose::train),
      lock_(lock),
      intervals_{config_.memory ? config_.memory->every : Interval{},
                 config_.local ? config_.local->every : Interval{}, config_.every},
      places_(places_for(engine.world, config, lock)),
      nodes_(engine.world, places_.node) {}

Checkpointer::~Checkpointer() {
  try {
    if (saver_) engine_.await_snapshot();
  } catch (const std::exception&) {
    // Whoever ran the step has had this failure already.
  }
  saver_.reset();
  if (!nodes_.leads(engine_.world.rank())) return;
  for (const Level level : kNodeLevels) BestEffort()([&] { leave_level(places_, level); });
}

void Checkpointer::describe(const AddToSummary& note) const {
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

/// Before anything is read, since a frozen job that wakes could remove it.
void Checkpointer::shut_out_earlier_jobs() {
  if (lock_ == nullptr || !lock_->is_held()) return;
  World& world = engine_.world;
  if (config_.every.is_set()) require_shared_run_dir(world, places_);
  for (const Level level : kNodeLevels) {
    std::int64_t roots = 0;
    together(world, [&] {
      const std::optional<std::string> root = places_.root(level);
      roots = root && is_own_directory(*root) ? 1 : 0;
    });
    world.sum({&roots, 1});
    if (roots > 0) claim_on_all_nodes(world, places_, nodes_, level);
  }
}

Checkpointer::Restored Checkpointer::restore(const Restoration& wanted, const AddToSummary& note) {
  together(engine_.world, [&] { describe(note); });
  blaming_the_nodes([&] { shut_out_earlier_jobs(); });
  RunRecord saved;
  const std::vector<Piece> pieces = restored_pieces(engine_);
  const Reader reader{pieces,
                      [&](const Checkpoint& checkpoint) {
                        restore_state(engine_, checkpoint, wanted);
                        saved = checkpoint.record();
                      },
                      [&](const std::string& text) { note("warning", text); }};
  together(engine_.world, [&] {
    if (!is_training_ || !config_.load || engine_.world.rank() != 0) return;
    const RunName name = parse_run_name(*config_.load);
    if (name.step && canonical_path(name.dir) == places_.canonical_run_dir) {
      refuse("checkpoint.load is a step of run.dir itself; to roll back, set a new run.dir too");
    }
  });
  const std::optional<Resumption> found = resume_checkpoint(engine_.world, places_, nodes_, reader);
  const Start start = start_of(config_, found.has_value());
  if (!found) return start == Start::afresh ? Restored{} : branch(wanted, start, note);

  note("weights", fmt::format("of step {}, from {}", saved.step, found->place));
  if (config_.load) note("", "checkpoint.load is not used, as the run has its own checkpoint");
  step_ = saved.step;
  if (found->level == Level::shared) shared_step_ = saved.step;
  return {true, std::move(saved)};
}

Checkpointer::Restored Checkpointer::branch(const Restoration& wanted, Start start,
                                            const AddToSummary& note) {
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
    if (start == Start::weights_only) {
      restore_weights(engine_, checkpoint, wanted, seed_);
    } else {
      restore_state(engine_, checkpoint, wanted);
      restored.record = checkpoint.record();
    }
    note("weights",
         fmt::format("{}of step {}, from {}", start == Start::weights_only ? "alone, " : "", step,
                     checkpoint.path()));
  });
  return restored;
}

void Checkpointer::attach(const std::string& name, std::function<std::string()> contents) {
  attachments_[name] = std::move(contents);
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
  World& world = engine_.world;
  Catalog catalog(world, shapes_of(engine_, Saved::whole), saved_pieces(engine_),
                  shapes_of(engine_, Saved::by_name));
  blaming_the_nodes(
      [&] { saver_.emplace(world, places_, nodes_, policy, std::move(catalog), step); });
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
  const Clock::time_point now = Clock::now();
  bool matters = false;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    const Setback& own = setbacks_[i];
    const double interval = intervals_[i].seconds;
    const bool is_late = own.failures > 0
                             ? now >= own.failed_at + own.pause()
                             : interval > 0 && to_seconds(now - begun_at_[i]) >= interval;
    late[i] = is_late ? 1 : 0;
    busy[i] = saver_->is_busy(kLevels[i]) ? 1 : 0;
    matters = matters || interval > 0 || own.failures > 0 || saver_->is_under_way(kLevels[i]);
  }
  if (matters) engine_.world.sum(votes);

  std::vector<Level> levels;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    const int failures = setbacks_[i].failures;
    if (busy[i] == 0) wait(std::array{kLevels[i]});
    // The votes were cast before the outcome of that save was known.
    const bool is_late = late[i] > 0 && busy[i] == 0 && setbacks_[i].failures == failures;
    const auto divides = [&](std::int64_t every) { return every > 0 && step % every == 0; };
    if (is_late || (setbacks_[i].failures == 0 && divides(intervals_[i].steps)) ||
        (kLevels[i] == Level::shared && divides(config_.keep_every.value_or(0)))) {
      levels.push_back(kLevels[i]);
    }
  }
  // The slower levels copy from the first, so one that has been failing would fail them too.
  while (levels.size() > 1 && setback(levels.front()).failures > 0) {
    levels.erase(levels.begin());
  }
  return levels;
}

void Checkpointer::begin(const RunRecord& record, std::span<const Level> levels) {
  engine_.await_snapshot();
  wait(levels);
  RunRecord saved = record;
  for (const auto& [name, contents] : attachments_) saved.attachments[name] = contents();
  engine_.snapshot(saver_->begin(std::move(saved), levels, prepare_));
  for (const Level level : levels) begun_at_[static_cast<int>(level)] = Clock::now();
  if (levels.back() == Level::shared) begun_step_ = record.step;
}

void Checkpointer::wait(std::span<const Level> levels) {
  for (const Level level : levels) {
    if (!saver_ || !saver_->is_under_way(level)) continue;
    if (saver_->is_busy(level)) engine_.await_snapshot();
    try {
      saver_->wait(level);
    } catch (const FailedSave& failure) {
      suffer(level, failure);
      continue;
    } catch (const Error&) {
      // The failure may end the job, which should not cost the other levels their steps.
      wait(kLevels);
      throw;
    }
    if (level == Level::shared) shared_step_ = begun_step_;
    if (std::exchange(setback(level), {}).failures > 0 && engine_.world.rank() == 0) {
      notify("saves to the {} level succeed again", name_of(level));
    }
  }
}

void Checkpointer::suffer(Level level, const FailedSave& failure) {
  Setback& own = setback(level);
  own = {own.failures + 1, failure.what(), Clock::now()};
  if (level == Level::shared && own.failures >= Setback::kMostFailures) give_up();
  if (engine_.world.rank() != 0) return;
  notify("warning: a save to the {} level failed, and is to be tried again: {}", name_of(level),
         own.cause);
}

void Checkpointer::give_up() {
  wait(kLevels);
  fail("{}", std::exchange(setback(Level::shared), {}).cause);
}

void Checkpointer::save(const RunRecord& record) {
  const Clock::time_point began = Clock::now();
  step_ = record.step;
  wait(kLevels);
  const Setback& own = setback(Level::shared) = {};
  while (shared_step_ != step_) {
    if (own.failures == Setback::kMostFailuresAwaited) give_up();
    pause_for(own.pause());
    open_saver(step_);
    begin(record, std::array{Level::shared});
    wait(kLevels);
  }
  together(engine_.world, [&] { finish(); });
  stalled_ += Clock::now() - began;
}

void Checkpointer::save_again(const RunRecord& record) {
  wait(kLevels);
  shared_step_ = -1;
  save(record);
}

void Checkpointer::finish() {
  wait(kLevels);
  // The failure is told once, and a script that trains on still has the save tried again.
  if (std::string& cause = setback(Level::shared).cause; !cause.empty()) {
    fail("{}", std::exchange(cause, {}));
  }
  if (shared_step_ != step_ || !nodes_.leads(engine_.world.rank())) return;
  BestEffort attempt;
  attempt([&] { release_memory(places_); });
  if (const auto& failure = attempt.failure()) notify("warning: {}", failure->what());
}

double Checkpointer::take_stall_seconds() {
  // The host waits for a snapshot only while the updates do too, so the two are not added.
  return std::max(to_seconds(std::exchange(stalled_, {})), engine_.take_stall_seconds());
}

}  // namespace sennit

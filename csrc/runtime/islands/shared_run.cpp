#include "runtime/islands/shared_run.h"

#include <utility>

#include "checkpoint/steps.h"
#include "comm/exchange.h"
#include "comm/trees.h"
#include "config/load.h"
#include "runtime/saving/restore.h"
#include "storage/json.h"

namespace sennit {
namespace {

constexpr const char* kAnchorFile = "anchor.json";
/// It bounds the changes that are kept, and that a returning island has to read.
constexpr std::int64_t kMostRoundsUnstored = 10;

/// The config of the whole run, which is no island's.
std::string shared_yaml(Config config) {
  config.islands.index.reset();
  return to_yaml(config);
}

}  // namespace

SharedRun::SharedRun(Engine& engine, const Config& config, Terms terms, const RunRecord& record,
                     std::string scratch)
    : world_(engine.world),
      engine_(engine),
      config_(config),
      terms_(std::move(terms)),
      record_(record),
      scratch_(std::move(scratch)),
      place_(config.run.dir),
      anchor_(engine) {
  for (int island = 0; island < config.islands.count; ++island) {
    last_round_.members.push_back({island});
  }
  if (!newest_stored_step() && record.step > 0) {
    refuse("{} is at step {}, but {} has no anchor; restore that, or choose a new run.dir",
           config.job_dir(), record.step, checkpoints_directory(config.run.dir));
  }
  store();
  // Even its writer loads it, since another island, on another kind of device, may have been first.
  load(-1);
  catch_up();
}

std::optional<std::int64_t> SharedRun::newest_stored_step() const {
  const auto step = unpack_value<std::int64_t>(
      on_first_rank(world_, [&] { return pack_value(place_.newest_anchor_step().value_or(-1)); }));
  return step < 0 ? std::nullopt : std::optional(step);
}

std::int64_t SharedRun::round_of(const Checkpoint& stored) const {
  const auto found = stored.record().attachments.find(kAnchorFile);
  if (found == stored.record().attachments.end()) {
    refuse(
        "{} holds a run without islands; give them a new run.dir, and that one as checkpoint.load "
        "with checkpoint.load_only",
        place_.directory());
  }
  const json::JsonValue about = json::parse(found->second);
  require_same_terms(about.at("terms").get<Terms>(), terms_, place_.directory());
  require_same_model(engine_, stored, record_.model);
  return json::count(about, "round");
}

bool SharedRun::load(std::int64_t after) {
  for (std::int64_t step = newest_stored_step().value_or(after); step > after;) {
    try {
      together(world_, [&] {
        const Checkpoint stored = Checkpoint::open(place_.directory(), step);
        anchor_.load(stored, round_of(stored));
      });
    } catch (const Error&) {
      // A newer anchor may have taken its place meanwhile.
      const std::int64_t newer = newest_stored_step().value_or(step);
      if (newer == step) throw;
      step = newer;
      continue;
    }
    checksum_ = anchor_.checksum();
    if (anchor_.round() > 0) last_round_ = read_round(world_, place_, anchor_.round());
    return true;
  }
  return false;
}

void SharedRun::advance(const DecidedRound& next) {
  const auto& [round, mean, damage] = next;
  if (round.anchor != checksum_) {
    fail("{} began from the anchor {:016x}, but this island has {:016x}; start it again",
         place_.round_path(round.number), round.anchor, checksum_);
  }
  if (mean) {
    anchor_.take_outer_step(round, *mean, config_.islands);
    checksum_ = anchor_.checksum();
    last_round_ = round;
  } else if (!load(anchor_.step())) {
    fail("cannot read the changes of round {}, and no anchor is stored after it: {}", round.number,
         damage);
  }
}

void SharedRun::catch_up() {
  while (newest_round(world_, place_) > anchor_.round()) {
    if (newest_round(world_, place_) > anchor_.round() + 1 && load(anchor_.step())) continue;
    advance(anchor_.read_next_round(world_, place_, -1));
  }
}

void SharedRun::store_if_due() {
  if (last_round_.members.front().island != config_.islands.index) return;
  const std::int64_t unstored = anchor_.step() - newest_stored_step().value_or(0);
  const std::int64_t every = config_.checkpoint.every.steps;
  const Retention retention{{}, config_.checkpoint.keep_every};
  if (unstored >= kMostRoundsUnstored * config_.islands.every || (every > 0 && unstored >= every) ||
      retention.is_milestone(anchor_.step())) {
    store();
  }
}

void SharedRun::store() {
  if (newest_stored_step() >= anchor_.step()) return;
  RunRecord record = record_;
  record.config = shared_yaml(config_);
  record.attachments[kAnchorFile] =
      json::JsonValue{{"round", anchor_.round()}, {"terms", terms_}}.dump();
  anchor_.store(scratch_, record);
  together(world_, [&] {
    if (world_.rank() != 0) return;
    place_.publish_anchor(step_directory(scratch_, anchor_.step()), anchor_.step());
    write_file(scratch_ + "/config.yaml", bytes_of(record.config));
    rename_path(scratch_ + "/config.yaml", place_.directory() + "/config.yaml");
    tidy_up();
  });
}

void SharedRun::tidy_up() const {
  // The others may still be reading this round's changes.
  BestEffort attempt;
  attempt([&] { place_.remove_changes_before(anchor_.round()); });
  const Retention retention{config_.checkpoint.keep, config_.checkpoint.keep_every};
  withdraw_old_steps(place_.directory(), retention, attempt);
  remove_uncommitted_steps(place_.directory(), attempt);
}

}  // namespace sennit

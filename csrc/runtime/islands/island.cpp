#include "runtime/islands/island.h"

#include <algorithm>
#include <array>
#include <random>

#include "comm/alone.h"
#include "comm/trees.h"
#include "core/arithmetic.h"
#include "core/notice.h"
#include "core/seconds.h"
#include "runtime/execution/average.h"
#include "runtime/execution/routers.h"
#include "runtime/supervision/signals.h"
#include "storage/file.h"

namespace sennit {
namespace {

using namespace std::chrono_literals;

/// Of its own weights, by an island that has trained on meanwhile, as in Streaming DiLoCo.
constexpr float kKeptAfterDelay = 0.5F;

/// No name is used twice, since other hosts would remember the directory that it once was.
std::string make_scratch(World& world, const std::string& job_dir) {
  return on_first_rank(world, [&] {
    BestEffort()([&] { remove_path(job_dir + "/drafts"); });
    std::string scratch = fmt::format("{}/drafts/{:08x}", job_dir, std::random_device()());
    make_directories(scratch);
    return scratch;
  });
}

}  // namespace

Island::Island(Engine& engine, const Config& config, Terms terms, RunRecord& record,
               std::int64_t last_step, const std::string& job_dir,
               std::function<void(std::int64_t)> pass_to)
    : engine_(engine),
      world_(engine.world),
      config_(config.islands),
      index_(config_.index.value_or(0)),
      record_(record),
      last_step_(last_step),
      stop_at_(config.train.stop_at.value_or(last_step)),
      scratch_(make_scratch(world_, job_dir)),
      pass_to_(std::move(pass_to)),
      shared_(engine, config, std::move(terms), record, scratch_),
      channel_(world_.open_channel()),
      state_{.current = {index_}} {
  if (config_.replay) read_log(*config_.replay);
  if (const auto saved = record_.attachments.extract(kStateFile)) {
    state_ = decode_island_state(saved.mapped(), index_);
  }
  const Anchor& anchor = shared_.anchor();
  if (state_.taken_up > anchor.round()) {
    refuse("{} has come through round {}, which {} lacks; restore that, or choose a new run.dir",
           config.job_dir(), state_.taken_up, config.run.dir);
  }
  const bool can_go_on = anchor.round() == state_.taken_up ||
                         (state_.published && anchor.round() == state_.taken_up + 1);
  if (!can_go_on) {
    join();
    join_as_logged();
  } else if (anchor.round() == state_.taken_up) {
    fit_to_length();
  }
}

void Island::read_log(const std::string& run_dir) {
  const MeetingPlace place(run_dir);
  const std::int64_t rounds = newest_round(world_, place);
  if (rounds == 0) refuse("islands.replay: {} has no rounds; name the run.dir of islands", run_dir);
  for (std::int64_t number = 1; number <= rounds; ++number) {
    log_.push_back(read_round(world_, place, number));
  }
}

/// Changes to different steps would never meet, so all islands follow the run's present length.
void Island::fit_to_length() {
  const std::int64_t reached = state_.published ? state_.published_at : record_.step;
  if (reached > end_of_round()) {
    refuse("island {} is at step {}, past the run's last; raise train.steps", index_, reached);
  }
  if (!state_.published || reached == end_of_round()) return;
  state_.current = *state_.published;
  state_.published.reset();
}

std::string Island::describe() const {
  std::string text =
      fmt::format("{} of {}, which meet every {} steps", index_, config_.count, config_.every);
  if (state_.current.joined_at > 0 && state_.current.joined_at == record_.step) {
    text += fmt::format("; it joins after round {}, at step {}, with a new optimizer state",
                        shared_.anchor().round(), record_.step);
  }
  return text;
}

std::int64_t Island::end_of_round() const {
  const std::int64_t start = shared_.anchor().step();
  return std::min(round_up(start + 1, config_.every), std::max(last_step_, start + 1));
}

std::int64_t Island::due_step() const {
  // In a replay, steps beside the exchange would be of no use to an island that is to join again.
  if (const Membership* next = replayed(state_.taken_up + 2)) {
    const Contribution* own = next->find(index_);
    if (own == nullptr || own->joined_at) return state_.published_at;
  }
  return std::min(state_.published_at + config_.delay, std::max(last_step_, state_.published_at));
}

const Membership* Island::replayed(std::int64_t number) const {
  return number <= std::ssize(log_) ? &log_[number - 1] : nullptr;
}

bool Island::sits_out() const {
  if (state_.published || record_.step >= last_step_) return false;
  const Membership* round = replayed(state_.taken_up + 1);
  return round != nullptr && round->find(index_) == nullptr && round->step <= stop_at_;
}

Island::Progress Island::settle(bool patient) {
  for (;;) {
    if (!state_.published && record_.step >= end_of_round()) {
      open_meeting(state_.current, record_.step, true);
      state_.published = std::exchange(state_.current, {index_});
      state_.published_at = record_.step;
    }
    const bool is_idle = sits_out();
    if (!state_.published && !is_idle) return Progress::settled;
    if (!meeting_ && shared_.anchor().round() == state_.taken_up) {
      open_meeting(state_.published.value_or(state_.current), end_of_round(), false);
    }
    if (!is_idle && record_.step < due_step()) return Progress::settled;
    if (const Progress progress = await_meeting(patient); progress != Progress::settled) {
      return progress;
    }
    take_up_anchor();
  }
}

void Island::open_meeting(const Contribution& own, std::int64_t step, bool with_change) {
  const Clock::time_point began = Clock::now();
  Meeting::Agenda agenda{shared_.next_round(step), {config_.least_members(), config_.wait}};
  agenda.round.members = {own};
  agenda.scratch = scratch_;
  const Membership* logged = replayed(agenda.round.number);
  for (const Contribution& member : (logged != nullptr ? *logged : shared_.last_round()).members) {
    agenda.quorum.expected.insert(member.island);
  }
  if (logged != nullptr) {
    const Contribution* wanted = logged->find(index_);
    if (logged->step != step || (with_change && wanted != nullptr && *wanted != own)) {
      refuse(
          "round {} cannot be as in {}: a replay needs that run's config, one length throughout, "
          "and no failure of its own",
          logged->number, config_.replay.value_or(""));
    }
    agenda.quorum.is_exact = true;
    agenda.quorum.min_count = static_cast<int>(logged->members.size());
    if (logged->anchor != agenda.round.anchor && world_.rank() == 0) {
      notify("warning: round {} begins from other bits than in {}; a replay needs its layouts too",
             logged->number, config_.replay.value_or(""));
    }
  }
  if (with_change) {
    agenda.change = shared_.anchor().change(config_.compress);
    agenda.biases = shared_.anchor().local_biases();
  }
  const std::scoped_lock lock(mutex_);
  publication_ = meeting_.emplace(*channel_, shared_.place(), shared_.anchor(), std::move(agenda))
                     .publication();
  pending_ = {.idle_seconds = to_seconds(Clock::now() - began)};
}

void Island::await_publication() {
  std::unique_lock lock(mutex_);
  const std::shared_future<void> publication = publication_;
  lock.unlock();
  if (publication.valid()) publication.get();
}

Island::Progress Island::await_meeting(bool patient) {
  if (!meeting_) return Progress::settled;
  const Clock::time_point began = Clock::now();
  std::optional<Progress> progress;
  while (!progress) {
    const std::int64_t is_on = meeting_->ends_within(100ms) ? 0 : 1;
    std::array<std::int64_t, 3> votes{is_on, StopSignals::pending() ? 1 : 0,
                                      meeting_->lacks_quorum() && !patient ? 1 : 0};
    world_.sum(votes);
    if (votes[2] > 0) progress = Progress::lacks_quorum;
    if (votes[1] > 0) progress = Progress::asked_to_stop;
    if (votes[0] == 0) progress = Progress::settled;
  }
  if (progress == Progress::settled) {
    const Meeting::Minutes minutes = meeting_->take_minutes();
    meeting_.reset();
    const std::optional<MeanChange>& mean = minutes.round.mean;
    pending_.bytes = minutes.bytes_written + (mean ? mean->bytes_read : 0);
    shared_.advance(minutes.round);
  } else if (progress == Progress::lacks_quorum && world_.rank() == 0) {
    notify("island {} waits at step {}, until islands.min_count, {}, have finished round {}",
           index_, record_.step, config_.least_members(), state_.taken_up + 1);
  }
  pending_.idle_seconds += to_seconds(Clock::now() - began);
  return *progress;
}

void Island::take_up_anchor() {
  const Clock::time_point began = Clock::now();
  const Membership& round = shared_.last_round();
  const Contribution* own = round.find(index_);
  // An earlier job of this island may have published another change than this one's state fits.
  const bool was_member =
      round.number == state_.taken_up + 1 && own != nullptr && state_.published == *own;
  if (was_member) {
    shared_.anchor().hand_over(record_.step > round.step ? kKeptAfterDelay : 0);
    begin_round();
    shared_.store_if_due();
  } else {
    if (!config_.replay && world_.rank() == 0) {
      notify(
          "warning: island {} was left out of round {}, and joins again; if it is only slower "
          "than the others, raise islands.wait",
          index_, state_.taken_up + 1);
    }
    shared_.catch_up();
    join();
  }
  join_as_logged();
  // An island that has just started does not, as the others are well into their round by then.
  together(world_, [&] {
    if (world_.rank() == 0 && record_.step < last_step_)
      shared_.place().announce(state_.taken_up + 1, index_);
  });

  result_ = std::exchange(pending_, {});
  result_->number = round.number;
  for (const Contribution& member : round.members) result_->members.push_back(member.island);
  result_->idle_seconds += to_seconds(Clock::now() - began);
}

void Island::join() {
  const Anchor& anchor = shared_.anchor();
  if (record_.step >= round_up(anchor.step() + 1, config_.every)) {
    fail("round {} ended at step {}, which this island is past; give all islands one length",
         anchor.round(), anchor.step());
  }
  pass_to_(anchor.step());
  reset_routers(engine_);
  anchor.hand_over(0);
  or_end_job(world_, [&] {
    for (const std::string_view slot : optimizer_slots(engine_)) {
      load(engine_, slot,
           [](const Piece&, std::span<float> values) { std::ranges::fill(values, 0); });
    }
    start_average(engine_);
  });
  record_.updates = record_.skipped_in_a_row = 0;
  state_.current = {index_, 0, record_.step};
  begin_round();
}

void Island::join_as_logged() {
  const Membership* logged = replayed(state_.taken_up + 1);
  const Contribution* own = logged != nullptr ? logged->find(index_) : nullptr;
  if (own == nullptr || !own->joined_at) return;
  pass_to_(*own->joined_at);
  join();
}

void Island::begin_round() {
  state_.taken_up = shared_.anchor().round();
  state_.published.reset();
  save_routers(engine_, record_.routers);
  has_changed_ = true;
}

void Island::keep_up() {
  if (config_.replay || state_.published) return;
  std::int64_t is_behind = 0;
  if (world_.rank() == 0 &&
      to_seconds(Clock::now() - looked_at_) >= polling_interval(config_.wait)) {
    looked_at_ = Clock::now();
    BestEffort()([&] { is_behind = shared_.place().newest_round() > state_.taken_up ? 1 : 0; });
  }
  world_.sum({&is_behind, 1});
  if (is_behind > 0) take_up_anchor();
}

}  // namespace sennit

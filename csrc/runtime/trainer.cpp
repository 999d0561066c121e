#include "runtime/trainer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "config/changes.h"
#include "config/load.h"
#include "core/arithmetic.h"
#include "core/random.h"
#include "core/text.h"
#include "runtime/rate.h"
#include "runtime/saving.h"
#include "runtime/summary.h"
#include "storage/file.h"

namespace sennit {
namespace {

std::vector<Purpose> purposes_for(const Config& config, Purpose purpose) {
  if (purpose == Purpose::train && config.data.validation) return {purpose, Purpose::evaluate};
  return {purpose};
}

std::int64_t count_steps(const Config& config, const std::optional<Samples>& training) {
  const TrainConfig& train = config.train;
  if (train.steps) return *train.steps;
  if (train.tokens)
    return ceil_div(*train.tokens, std::int64_t{train.global_batch} * config.data.seq_len);
  if (!training) refuse("train.epochs needs data.train; give train.steps instead");
  const double samples = train.epochs.value_or(0) * static_cast<double>(training->per_epoch());
  return static_cast<std::int64_t>(std::ceil(samples / train.global_batch));
}

void check_optimizer_groups(const OptimizerConfig& optimizer, const Model& model) {
  for (const OptimizerGroup& group : optimizer.groups) {
    const auto fits = [&](const Parameter& parameter) {
      return matches(group.match, parameter.name);
    };
    if (std::none_of(model.parameters.begin(), model.parameters.end(), fits)) {
      refuse("optimizer.groups: '{}' matches no parameter; names are like '{}'", group.match,
             model.parameters.back().name);
    }
  }
}

double seconds(std::chrono::steady_clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

Trainer::Trainer(World& world, Config config, Model model, const ModelSource& source,
                 Purpose purpose)
    : config_(std::move(config)),
      purpose_(purpose),
      engine_(world, config_, std::move(model), purposes_for(config_, purpose)),
      loader_(engine_),
      record_{.precision = std::string(name_of(engine_.layout().target.dtype)),
              .config = to_yaml(config_),
              .model = source.description,
              .tokenizer = source.tokenizer,
              .attachments = source.attachments},
      summary_(summarize(engine_)) {
  check_optimizer_groups(config_.optimizer, engine_.model());
  open_data();
  load_weights(source);
}

void Trainer::note(std::string_view title, const std::string& text) {
  summary_ += fmt::format("{:<8}{}\n", title, text);
}

void Trainer::open_data() {
  const DataConfig& data = config_.data;
  World& world = engine_.world;
  together(world, [&] {
    if (data.validation || purpose_ == Purpose::evaluate) validation_ = validation_samples(data);
    if (purpose_ != Purpose::train) return;
    const random::Key order = random::fold(config_.run.seed, "samples");
    if (data.train)
      training_.emplace(*data.train, data.seq_len,
                        data.shuffle ? std::optional(order) : std::nullopt);
    steps_ = count_steps(config_, training_);
  });
  // Ranks may read copies on their own disks, which have to be alike.
  for (const auto& [samples, key] :
       {std::pair(&training_, "train"), {&validation_, "validation"}}) {
    if (!*samples) continue;
    const std::string ours = std::to_string((*samples)->fingerprint()),
                      first = world.broadcast(ours, 0);
    together(world, [&, name = key] {
      if (ours != first)
        refuse("rank {} and rank 0 find different files at data.{}", world.rank(), name);
    });
  }
  if (!training_) return;
  record_.sources = {{data.train.value_or(""), training_->fingerprint(), data.seq_len}};
  const auto epoch = static_cast<double>(training_->per_epoch());
  note("data",
       fmt::format("{} sequences; {} steps are {:.3g} epochs", training_->per_epoch(), steps_,
                   static_cast<double>(steps_) * config_.train.global_batch / epoch));
}

void Trainer::load_weights(const ModelSource& source) {
  RunRecord saved;
  std::string path;
  const auto restore = [&](const Checkpoint& checkpoint) {
    restore_state(engine_, checkpoint, source.description);
    saved = checkpoint.record();
    path = checkpoint.path();
  };
  const auto warn = [&](const std::string& text) { note("warning", text); };
  if (resume_checkpoint(engine_.world, config_.run.dir, restore, warn)) {
    note("weights", fmt::format("of step {}, from {}", saved.step, path));
    return adopt(saved);
  }
  together(engine_.world, [&] {
    if (source.pretrained) return load(engine_, kWeights, source.pretrained);
    if (purpose_ == Purpose::evaluate) {
      refuse(
          "there are no weights to evaluate: {} has no checkpoint, and model.pretrained is not set",
          config_.run.dir);
    }
    initialize(engine_, config_.run.seed);
  });
}

void Trainer::adopt(const RunRecord& saved) {
  saved_step_ = record_.step = saved.step;
  record_.updates = saved.updates;
  record_.skipped_in_a_row = saved.skipped_in_a_row;
  record_.tokens = saved.tokens;
  if (purpose_ != Purpose::train) return;
  for (SourcePosition& source : record_.sources) {
    const auto same =
        std::find_if(saved.sources.begin(), saved.sources.end(), [&](const auto& old) {
          return old.fingerprint == source.fingerprint && old.seq_len == source.seq_len;
        });
    if (same != saved.sources.end()) {
      source.samples = same->samples;
    } else {
      note("changed",
           fmt::format("the data or its seq_len: {} is read from its start", source.path));
    }
  }
  for (const std::string& change : changed_settings(saved.config, record_.config))
    note("changed", change);
}

std::int64_t Trainer::last_step() const {
  return std::min(steps_, config_.train.stop_at.value_or(steps_));
}

void Trainer::begin_step() {
  if (record_.step >= last_step()) {
    refuse("the run is at step {}, its last; raise train.steps to go on", record_.step);
  }
  if (started_) return;
  together(engine_.world, [&] {
    if (engine_.world.rank() != 0) return;
    try {
      make_directories(config_.run.dir);
      Replacement resolved(config_.run.dir + "/config.yaml");
      resolved.append(bytes_of(record_.config));
      resolved.commit();
    } catch (const FileError& error) {
      refuse("{}; check run.dir", error.what());
    }
    log_.emplace(config_.run.dir + "/metrics.jsonl", record_.step);
  });
  started_ = true;
  step_ended_ = saved_at_ = Clock::now();
}

StepResult Trainer::step() {
  if (!training_) refuse("there is nothing to train on; set data.train");
  begin_step();
  std::int64_t& position = record_.sources[0].samples;
  const std::int64_t counted =
      loader_.load(*training_, {position, std::numeric_limits<std::int64_t>::max()});
  position += config_.train.global_batch;
  return finish_step(counted);
}

StepResult Trainer::step(std::span<const std::int64_t> tokens,
                         std::span<const std::int64_t> targets) {
  begin_step();
  return finish_step(loader_.load(tokens, targets));
}

StepResult Trainer::finish_step(std::int64_t counted_tokens) {
  const std::int64_t step = ++record_.step;
  StepResult result{.step = step, .lr = learning_rate(config_.optimizer, step, steps_)};
  const auto bias = [&](int moment) {
    return static_cast<float>(1 - std::pow(config_.optimizer.betas[moment], record_.updates + 1));
  };
  engine_.batch().header = {random::fold(random::fold(config_.run.seed, "dropout"), step),
                            {static_cast<float>(result.lr), bias(0), bias(1)}};
  const Totals totals = engine_.run(Purpose::train);

  const Clock::time_point now = Clock::now();
  const std::int64_t tokens = std::int64_t{config_.train.global_batch} * config_.data.seq_len;
  result.loss = totals.loss / static_cast<double>(std::max<std::int64_t>(counted_tokens, 1));
  result.grad_norm = std::sqrt(totals.sum_squares);
  result.skipped = !std::isfinite(totals.sum_squares);
  result.tokens = record_.tokens += tokens;
  result.step_seconds = seconds(now - std::exchange(step_ended_, now));
  result.tokens_per_second = static_cast<double>(tokens) / result.step_seconds;
  result.checkpoint_stall_seconds = std::exchange(stall_seconds_, 0);
  record_.updates += result.skipped ? 0 : 1;
  record_.skipped_in_a_row = result.skipped ? record_.skipped_in_a_row + 1 : 0;

  const std::int64_t every = config_.train.eval_every;
  if (validation_ && every > 0 && (step % every == 0 || step == steps_)) {
    result.validation_loss = evaluate().loss;
  }
  if (log_) log_->append(result);
  if (record_.skipped_in_a_row > config_.train.max_skipped_steps) {
    together(engine_.world, [&] {
      fail(
          "the gradients of the last {} steps were not finite, which is more than "
          "train.max_skipped_steps; try a lower optimizer.lr, or look at the data",
          record_.skipped_in_a_row);
    });
  }
  if (checkpoint_is_due()) save();
  return result;
}

bool Trainer::checkpoint_is_due() {
  const auto [steps, interval] = config_.checkpoint.every;
  if (steps == 0 && interval == 0) return false;
  if (record_.step == last_step()) return true;
  if (steps > 0) return record_.step % steps == 0;
  std::array<std::int64_t, 1> late = {seconds(Clock::now() - saved_at_) >= interval ? 1 : 0};
  engine_.world.sum(late);
  return late[0] > 0;
}

Evaluation Trainer::evaluate() {
  if (!validation_) refuse("there is nothing to evaluate on; set data.validation");
  return sennit::evaluate(engine_, loader_, *validation_, config_.train.eval_batches);
}

void Trainer::save() {
  if (saved_step_ == record_.step) return;
  const Clock::time_point began = Clock::now();
  together(engine_.world, [&] {
    if (log_) log_->sync();
  });
  save_state(engine_, config_.run.dir, record_, config_.checkpoint.keep);
  saved_step_ = record_.step;
  saved_at_ = Clock::now();
  stall_seconds_ += seconds(saved_at_ - began);
}

}  // namespace sennit

#include "runtime/training/trainer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "checkpoint/preflight.h"
#include "comm/alone.h"
#include "comm/exit.h"
#include "core/notice.h"
#include "core/random.h"
#include "core/seconds.h"
#include "runtime/execution/average.h"
#include "runtime/reporting/job_record.h"
#include "runtime/reporting/norms.h"
#include "runtime/reporting/utilization.h"
#include "runtime/supervision/finite.h"
#include "runtime/training/learning_rate.h"
#include "runtime/training/length.h"
#include "runtime/training/references.h"
#include "storage/file.h"

namespace sennit {

std::int64_t Trainer::last_step() const {
  return std::min(steps_, config_.train.stop_at.value_or(steps_));
}

std::string Trainer::callers_state() const {
  const auto state = record_.attachments.find(kCallersState);
  return state == record_.attachments.end() ? "" : state->second;
}

void Trainer::adopt_callers_state() {
  if (next_state_ == callers_state()) return;
  has_changed_ = true;
  record_.attachments.erase(kCallersState);
  if (!next_state_.empty()) record_.attachments.emplace(kCallersState, next_state_);
}

void Trainer::set_parameter(const Parameter& parameter, std::span<const float> values) {
  if (parameter.saved != Saved::whole) {
    refuse("no checkpoint would keep a change of {}, which is {}", parameter.name,
           parameter.saved == Saved::never ? "the teacher's" : "the base's; set lora.save_base");
  }
  const auto watching = watch("setting a parameter of");
  has_changed_ = true;
  or_end_job(engine_.world, [&] { set_weights(engine_, parameter, values); });
}

void Trainer::require_references() {
  if (!lacks_references_) return;
  compute_references(engine_, loader_, data_, record_.attachments);
  lacks_references_ = false;
}

bool Trainer::validate_start() {
  const bool is_fine_tune = config_.model.pretrained || config_.checkpoint.load;
  const bool validates = !data_.validation.empty() && config_.train.eval_every > 0;
  if (record_.step > 0 || !is_fine_tune || !validates) return false;
  if (!initial_loss_) initial_loss_ = evaluate().loss;
  return true;
}

void Trainer::begin_step() {
  if (record_.step >= last_step()) {
    refuse("the run is at step {}, its last; raise train.{} to go on", record_.step,
           record_.step < steps_ ? "stop_at" : "steps");
  }
  if (lock_) lock_->hold();
  if (started_) return;
  require_references();
  sequence_flops_ = model_flops(engine_.model(), config_.data.seq_len);
  peak_flops_ = peak_flops(engine_, config_.run);
  job_ = record_job(engine_, summary_, record_.config, record_.model);
  together(engine_.world, [&] {
    if (engine_.world.rank() != 0) return;
    blaming_the_key("run.dir", [&] {
      replace_file(run_dir_ + "/config.yaml", bytes_of(record_.config));
      replace_file(run_dir_ + "/run.json", bytes_of(job_));
      log_.emplace(run_dir_ + "/metrics.jsonl", record_.step);
    });
  });
  started_ = true;
  checkpointer_.start(record_.step, [this] {
    if (log_) log_->sync();
    if (island_) island_->await_publication();
  });
  step_ended_ = Clock::now();
}

template <class Load>
StepResult Trainer::take_step(std::int64_t samples, std::optional<double> lr, const Load& load) {
  const std::int64_t step = record_.step + 1;
  if (step == 1) validate_start();
  const Watchdog::Watch watching(watchdog_, {"in", step});
  begin_step();
  engine_.use_batch(next_batch());
  StepResult result{.step = step,
                    .lr = lr.value_or(learning_rate(config_.optimizer, step, steps_))};
  if (step == 1) result.initial_validation_loss = initial_loss_;
  std::int64_t counted_tokens = 0;
  if (config_.data.skips(step)) {
    result.skipped = result.passed_over = true;
    result.loss = result.grad_norm = std::numeric_limits<double>::quiet_NaN();
  } else {
    counted_tokens = load();
    if (signals_ && loader_.stop_is_asked()) stop();
    train(result, counted_tokens);
  }
  record_.step = step;
  adopt_callers_state();
  has_changed_ = false;
  if (samples > 0) {
    result.first_sample = consumed(record_.sources);
    result.samples = samples;
    const std::span<const Range> draws = data_.training->advance(record_.sources, samples);
    if (record_.sources.size() > 1) {
      draws_.assign(draws.begin(), draws.end());
      result.draws = draws_;
    }
    result.epochs = data_.training->epochs(record_.sources);
    if (island_) data_.training->advance(record_.sources, samples_of_other_islands(config_, step));
  }
  finish_step(result, result.skipped ? 0 : counted_tokens);
  return result;
}

StepResult Trainer::step(std::optional<double> lr) {
  if (!data_.training) refuse("there is nothing to train on; set data.train");
  const int samples = next_batch();
  return take_step(samples, lr, [&] {
    TrainingData& data = *data_.training;
    const std::int64_t rows = engine_.sequences();
    const std::int64_t counted =
        loader_.load(Purpose::train, data.blend(), data.next(record_.sources, samples), rows);
    const std::int64_t gap = samples_of_other_islands(config_, record_.step + 1);
    loader_.read_ahead(data.blend(), data.after_next(record_.sources, samples, gap), rows);
    return counted;
  });
}

StepResult Trainer::step(const CallersBatch& batch, std::optional<double> lr) {
  return take_step(0, lr, [&] { return loader_.load(Purpose::train, batch, engine_.sequences()); });
}

void Trainer::stop() {
  note_stop_signal();
  {
    // Without the caller's newest state, which is that of the step that is not taken.
    const auto watching = watch("saving");
    checkpointer_.save(record_);
  }
  std::int64_t interrupts = StopSignals::was_interrupted() ? 1 : 0;
  engine_.world.sum({&interrupts, 1});
  StopSignals::acknowledge();
  expect_all_ranks_to_exit();
  if (engine_.world.rank() == 0) {
    notify("stopped by a signal; step {} is saved in {}", record_.step, config_.job_dir());
  }
  throw Stopped(interrupts > 0 ? Stopped::kInterrupted : Stopped::kRunAgain);
}

void Trainer::train(StepResult& result, std::int64_t counted_tokens) {
  const std::int64_t step = result.step;
  BatchHeader& header = engine_.batch().header;
  header.dropout_key = random::fold(random::fold(config_.run.seed, "dropout"), step);
  if (config_.islands.index > 0)
    header.dropout_key = random::fold(header.dropout_key, config_.islands.index.value_or(0));
  write_scalars(engine_.compiler().groups, config_.optimizer, result.lr, record_.updates, header);
  const bool timed = stragglers_.samples(step);
  if (timed) engine_.executor().time_next_run();
  tracer_.begin(step);
  const Totals totals = engine_.run(Purpose::train);
  tracer_.end(step, job_);
  if (timed) stragglers_.compare(engine_.world, step, engine_.executor().take_compute_time());
  slow_links_.probe(step);
  if (config_.debug.check_finite) check_finite(engine_, step);
  const std::int64_t norms_every = config_.log.parameter_norms_every;
  if (norms_every > 0 && step % norms_every == 0) result.norms = measure_norms(engine_);

  result.loss = totals.loss / static_cast<double>(std::max<std::int64_t>(counted_tokens, 1));
  for (std::size_t i = 0; i < engine_.model().metrics.size(); ++i) {
    const Metric& metric = engine_.model().metrics[i];
    if (metric.is_loss) result.loss += engine_.metric_sums()[i];
    if (!metric.name.empty()) result.metrics[metric.name] = engine_.metric_sums()[i];
  }
  result.grad_norm = std::sqrt(totals.sum_squares);
  result.skipped = !std::isfinite(totals.sum_squares);
  record_.updates += result.skipped ? 0 : 1;
  record_.skipped_in_a_row = result.skipped ? record_.skipped_in_a_row + 1 : 0;
  result.loads = measure_loads(engine_);
  if (config_.offload.early_share > 0) result.guess = engine_.guess();
  if (result.skipped) return;
  if (clipper_) {
    or_end_job(engine_.world, [&] {
      const auto [peak, clipped] = clipper_->clip();
      result.attention_peak = peak;
      result.clipped_heads = clipped;
    });
  }
  balance_routers(engine_);
  save_routers(engine_, record_.routers);
}

void Trainer::finish_step(StepResult& result, std::int64_t counted_tokens) {
  const Clock::time_point now = Clock::now();
  const std::int64_t step = result.step;
  const std::int64_t tokens =
      result.passed_over ? 0 : std::int64_t{config_.train.batch_at(step)} * config_.data.seq_len;
  result.tokens = record_.tokens += tokens * config_.islands.count;
  result.step_seconds = to_seconds(now - std::exchange(step_ended_, now));
  result.tokens_per_second = static_cast<double>(tokens) / result.step_seconds;
  result.flops_per_second =
      sequence_flops_ * result.tokens_per_second / config_.data.seq_len / engine_.world.size();
  if (peak_flops_) result.mfu = result.flops_per_second / *peak_flops_;
  result.checkpoint_stall_seconds = checkpointer_.take_stall_seconds();

  auto progress = Island::Progress::settled;
  if (island_) {
    island_->end_step(counted_tokens);
    progress = island_->settle(false);
    result.round = island_->take_result();
    island_->take_changed();
  }
  const std::int64_t every = config_.train.eval_every;
  if (!data_.validation.empty() && every > 0 && (step % every == 0 || step == steps_)) {
    Evaluation evaluation = evaluate();
    result.validation_loss = evaluation.loss;
    result.validation_losses = std::move(evaluation.losses);
    result.validation_metrics = std::move(evaluation.metrics);
    if (config_.optimizer.ema) result.validation_loss_ema = evaluate_average().loss;
  }
  if (log_) or_end_job(engine_.world, [&] { log_->append(result); });
  if (record_.skipped_in_a_row > config_.train.max_skipped_steps) {
    together(engine_.world, [&] {
      fail(
          "the gradients of the last {} steps were not finite, which is more than "
          "train.max_skipped_steps; try a lower optimizer.lr, or look at the data",
          record_.skipped_in_a_row);
    });
  }
  engine_.use_batch(next_batch());
  tracer_.begin(step + 1);  // already, since a save runs beside the next step
  checkpointer_.after_step(record_, record_.step >= last_step());
  await_islands(progress);
}

Evaluation Trainer::evaluate() {
  if (data_.validation.empty()) refuse("there is nothing to evaluate on; set data.validation");
  const auto watching = watch("evaluating");
  require_references();
  return sennit::evaluate(engine_, loader_, data_.validation, config_.train.eval_batches);
}

Evaluation Trainer::evaluate_average() {
  if (!config_.optimizer.ema) refuse("there are no averaged weights; set optimizer.ema");
  if (data_.validation.empty()) refuse("there is nothing to evaluate on; set data.validation");
  const auto watching = watch("evaluating");
  require_references();
  const auto swap = [&] { or_end_job(engine_.world, [&] { swap_average(engine_); }); };
  swap();
  try {
    Evaluation evaluation =
        sennit::evaluate(engine_, loader_, data_.validation, config_.train.eval_batches);
    swap();
    return evaluation;
  } catch (const Refusal&) {
    swap();  // the caller may train on
    throw;
  }
}

void Trainer::save() {
  const auto watching = watch("saving");
  if (lock_) lock_->hold();
  require_references();
  adopt_callers_state();
  if (has_changed_ && checkpointer_.has_begun(record_.step)) {
    refuse(
        "step {} is saved already, and a checkpoint never changes; set the state and the "
        "parameters before that step, or take another",
        record_.step);
  }
  checkpointer_.save(record_);
  has_changed_ = false;
}

void Trainer::finish_saving() {
  const auto watching = watch("saving");
  checkpointer_.finish();
  if (log_) log_->flush();
}

}  // namespace sennit

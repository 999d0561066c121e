#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/execution/parameters.h"
#include "runtime/islands/island.h"
#include "runtime/reporting/metrics.h"
#include "runtime/reporting/tracing.h"
#include "runtime/saving/checkpointer.h"
#include "runtime/saving/run_lock.h"
#include "runtime/supervision/signals.h"
#include "runtime/supervision/slow_links.h"
#include "runtime/supervision/stragglers.h"
#include "runtime/supervision/watchdog.h"
#include "runtime/training/batches.h"
#include "runtime/training/evaluation.h"
#include "runtime/training/head_clipper.h"

namespace sennit {

/// What the driver knows of a model beyond its graph. The texts are as in `RunRecord`.
struct ModelSource {
  std::string description, tokenizer;
  std::map<std::string, std::string> attachments;
  PartialSource first_weights;  ///< those that are pretrained, or made by the author's code
  Tokenized data;
  /// Lines for the summary, by their titles, if the run starts from those weights.
  std::vector<std::pair<std::string, std::string>> notes = {};
  SavedWeights saved_weights = SavedWeights::last;  ///< a run that trains takes the last
};

/// The training loop. Every member but the constant ones is called by every rank.
class Trainer {
 public:
  /// Resumes what `run.dir` holds, if anything. Only an island writes before the first step.
  /// With `Purpose::evaluate` it can only evaluate, and keeps nothing but the weights.
  Trainer(World& world, Config config, Model model, const ModelSource& source, Purpose purpose);

  /// The start-up summary, with what was resumed and what has changed since.
  const std::string& summary() const { return summary_; }
  std::int64_t steps_done() const { return record_.step; }
  /// Where this job ends: the run's last step, or `train.stop_at`.
  std::int64_t last_step() const;
  /// The last step's, in metrics.jsonl. Empty off rank 0.
  std::string logged_line() const { return log_ ? log_->last_line() : ""; }

  /// Samples in the next step, over all ranks.
  int next_batch() const { return config_.train.batch_at(record_.step + 1); }
  /// What the caller has had saved with the step that the run goes on from, if anything.
  std::string callers_state() const;
  /// Saves take this along, from the next step or `save` on. Empty is none.
  void set_callers_state(std::string state) { next_state_ = std::move(state); }
  void set_parameter(const Parameter& parameter, std::span<const float> values);

  /// Trains on the next batch of `data.train`, or on the caller's; then logs, evaluates and saves.
  /// If a signal has asked any rank to stop, it saves instead, and throws `Stopped`. `lr` stands in
  /// for the schedule's.
  StepResult step(std::optional<double> lr = {});
  StepResult step(const CallersBatch& batch, std::optional<double> lr = {});

  /// Before a fine-tune's first step, which would otherwise do it, validates the weights that it
  /// begins with. Says whether there is such a loss.
  bool validate_start();
  Evaluation evaluate();
  /// The same with the weights of `optimizer.ema`.
  Evaluation evaluate_average();
  /// Commits this step to `run.dir`, and returns when that is done.
  void save();
  /// Waits for the saves that are under way, and throws if one has failed.
  void finish_saving();
  Engine& engine() { return engine_; }
  /// For the caller's own calls among the ranks, which then cannot hang unseen.
  Watchdog::Watch watch(const char* activity) { return {watchdog_, {activity, record_.step}}; }

 private:
  using Clock = std::chrono::steady_clock;

  /// The attachment in which checkpoints keep `callers_state`.
  static constexpr const char* kCallersState = "state.json";

  void open_data(const Tokenized& tokenized);
  void describe_data();
  /// Returns whether the run goes on from a checkpoint's step.
  bool load_weights(const ModelSource& source);
  void load_first_weights(const ModelSource& source);
  void adopt(const RunRecord& saved);
  void adopt_callers_state();
  void require_references();
  void begin_step();
  template <class Load>
  StepResult take_step(std::int64_t samples, std::optional<double> lr, const Load& load);
  [[noreturn]] void stop();
  void train(StepResult& result, std::int64_t counted_tokens);
  void finish_step(StepResult& result, std::int64_t counted_tokens);
  void join_islands(bool is_resumed);
  void await_islands(Island::Progress progress);
  void pass_to(std::int64_t step);
  void note(std::string_view title, const std::string& text);

  const Config config_;
  const Purpose purpose_;
  std::optional<StopSignals> signals_;
  std::optional<RunLock> lock_;
  const std::string run_dir_;  // through the lock's fence, for all that is written there
  Engine engine_;
  Watchdog watchdog_;
  Stragglers stragglers_;
  SlowLinks slow_links_;
  Tracer tracer_;
  BatchLoader loader_;
  std::optional<HeadClipper> clipper_;
  DataSets data_;
  std::int64_t steps_ = 0;
  RunRecord record_;
  std::string summary_;

  bool lacks_references_ = false;
  std::optional<double> initial_loss_;
  double sequence_flops_ = 0;
  std::optional<double> peak_flops_;

  std::string next_state_;
  bool started_ = false;
  bool has_changed_ = false;       // by the caller, since the last step or save
  std::string job_;                // as in run.json
  std::optional<MetricsLog> log_;  // rank 0's
  std::optional<Island> island_;
  std::vector<Range> draws_;
  Checkpointer checkpointer_;  // after the log and the island, which its threads use
  Clock::time_point step_ended_;
};

}  // namespace sennit

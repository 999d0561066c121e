// The members of the training loop that start a job: its data, its weights and its summary.

#include <utility>

#include "comm/alone.h"
#include "config/changes.h"
#include "config/load.h"
#include "runtime/execution/average.h"
#include "runtime/reporting/summary.h"
#include "runtime/saving/restore.h"
#include "runtime/training/length.h"
#include "runtime/training/references.h"
#include "runtime/training/settings.h"
#include "runtime/training/trainer.h"

namespace sennit {
namespace {

std::vector<Purpose> purposes_for(const Config& config, const Model& model, Purpose purpose) {
  std::vector<Purpose> purposes{purpose};
  if (purpose == Purpose::train && config.data.validation) purposes.push_back(Purpose::evaluate);
  if (reads_references(config, model)) purposes.push_back(Purpose::score);
  return purposes;
}

Engine make_engine(World& world, const Config& config, Model model, Purpose purpose) {
  const std::vector<Purpose> purposes = purposes_for(config, model, purpose);
  return {world, config, std::move(model), purposes};
}

/// A run that saves nothing has nothing to gain from outliving a signal.
std::optional<StopSignals> signals_for(const Config& config, Purpose purpose) {
  if (purpose != Purpose::train || !config.checkpoint.every.is_set()) return std::nullopt;
  return std::make_optional<StopSignals>();
}

std::optional<RunLock> lock_for(World& world, const Config& config, Purpose purpose) {
  if (purpose != Purpose::train) return std::nullopt;
  together(world, [&] { check_island_settings(config); });
  return std::make_optional<RunLock>(world, config.job_dir());
}

/// A length in epochs or tokens may come to far fewer steps than its author expects.
bool has_few_steps(const TrainConfig& train, std::int64_t steps) {
  return steps < (train.steps ? 5 : 10);
}

}  // namespace

Trainer::Trainer(World& world, Config config, Model model, const ModelSource& source,
                 Purpose purpose)
    : config_(std::move(config)),
      purpose_(purpose),
      signals_(signals_for(config_, purpose)),
      lock_(lock_for(world, config_, purpose)),
      run_dir_(lock_ ? lock_->directory() : config_.job_dir()),
      engine_(make_engine(world, config_, std::move(model), purpose)),
      watchdog_(world, config_.run.timeout, [this] { return engine_.progress(); }),
      stragglers_(engine_.layout().mesh),
      slow_links_(world),
      tracer_(engine_, config_, run_dir_),
      loader_(engine_, engine_.model().vocabulary(),
              config_.data.format == DataFormat::preference ? Counted::samples : Counted::tokens),
      record_{.precision = std::string(name_of(engine_.layout().target.dtype)),
              .config = to_yaml(config_),
              .model = source.description,
              .tokenizer = source.tokenizer,
              .attachments = source.attachments},
      summary_(summarize(engine_)),
      lacks_references_(reads_references(config_, engine_.model())),
      checkpointer_(engine_, config_, lock_ ? &*lock_ : nullptr) {
  const auto watching = watch("starting from");
  check_settings_apply(config_, engine_.model());
  if (const std::optional<double> limit = config_.optimizer.qk_clip;
      limit && purpose_ == Purpose::train) {
    clipper_.emplace(engine_, *limit);
  }
  open_data(source.data);
  const bool is_resumed = load_weights(source);
  if (lock_ && config_.islands.index) join_islands(is_resumed);
  describe_data();
  if (purpose_ == Purpose::train && has_few_steps(config_.train, steps_)) {
    note("warning", fmt::format("the whole run is only {} step{}, and will learn little; {}",
                                steps_, steps_ == 1 ? "" : "s",
                                config_.train.steps ? "raise train.steps"
                                                    : "lower train.global_batch, or train longer"));
  }
  if (const std::int64_t warmup = config_.optimizer.warmup_steps;
      purpose_ == Purpose::train && steps_ > 1 && warmup > steps_) {
    note("warning", fmt::format("the run's {} steps end before optimizer.warmup_steps, {}, and so "
                                "never reach optimizer.lr",
                                steps_, warmup));
  }
}

void Trainer::note(std::string_view title, const std::string& text) {
  summary_ += summary_line(title, text);
}

void Trainer::open_data(const Tokenized& tokenized) {
  data_ = open_data_sets(engine_.world, config_, tokenized, purpose_ == Purpose::train);
  together(engine_.world, [&] {
    if (purpose_ == Purpose::train) {
      steps_ = count_steps(config_, data_.training ? &*data_.training : nullptr, record_);
    } else if (data_.validation.empty()) {
      refuse("there is nothing to evaluate on; set data.validation");
    }
  });
  if (data_.training) record_.sources = data_.training->resume({});
}

void Trainer::describe_data() {
  if (!data_.training) return;
  const std::int64_t samples =
      config_.islands.count * count_samples(config_.train, record_.step, steps_);
  // A new island stands behind the first batches of those before it, which nobody has read yet.
  const std::vector<SourcePosition> progress =
      record_.step == 0 ? data_.training->resume({}) : record_.sources;
  for (const std::string& line : data_.training->describe(progress, samples)) note("data", line);
}

bool Trainer::load_weights(const ModelSource& source) {
  reset_routers(engine_);
  const Checkpointer::Restored restored = checkpointer_.restore(
      {source.description, source.saved_weights, source.first_weights},
      [&](std::string_view title, const std::string& text) { note(title, text); });
  if (restored.record) adopt(*restored.record);
  if (source.saved_weights == SavedWeights::averaged) {
    if (!restored.has_weights)
      refuse("there are no averaged weights: {} has no checkpoint", config_.job_dir());
    note("", "averaged by optimizer.ema");
  }
  if (!restored.has_weights) load_first_weights(source);
  save_routers(engine_, record_.routers);
  gather_from_replicas(engine_, slot_names::weight);
  if (!restored.record) {
    or_end_job(engine_.world, [&] { start_average(engine_); });
    return false;
  }
  for (const std::string_view slot : optimizer_slots(engine_)) gather_from_replicas(engine_, slot);
  return true;
}

void Trainer::load_first_weights(const ModelSource& source) {
  const std::optional<std::string>& pretrained = config_.model.pretrained;
  note("weights", pretrained ? fmt::format("pretrained, from {}", *pretrained)
                             : fmt::format("random, from run.seed {}", config_.run.seed));
  for (const auto& [title, text] : source.notes) note(title, text);
  together(engine_.world, [&] {
    if (!pretrained && purpose_ == Purpose::evaluate) {
      refuse(
          "there are no weights to evaluate: {} has no checkpoint, and model.pretrained is not set",
          config_.job_dir());
    }
    sennit::load_first_weights(engine_, source.first_weights, config_.run.seed);
  });
}

void Trainer::adopt(const RunRecord& saved) {
  record_.step = saved.step;
  record_.updates = saved.updates;
  record_.skipped_in_a_row = saved.skipped_in_a_row;
  record_.tokens = saved.tokens;
  if (const auto state = saved.attachments.find(kCallersState); state != saved.attachments.end()) {
    next_state_ = record_.attachments[kCallersState] = state->second;
  }
  if (const auto state = saved.attachments.find(Island::kStateFile);
      state != saved.attachments.end() && config_.islands.index) {
    record_.attachments.insert(*state);
  }
  if (lacks_references_) adopt_references(saved.attachments, data_, record_.attachments);
  if (const auto change = changed_code(saved.model, record_.model)) note("changed", *change);
  if (purpose_ != Purpose::train) return;
  record_.sources = data_.training ? data_.training->resume(saved.sources) : saved.sources;
  for (const std::string& change : changed_settings(saved.config, record_.config))
    note("changed", change);
  const std::int64_t steps =
      count_steps(config_, data_.training ? &*data_.training : nullptr, record_);
  if (std::exchange(steps_, steps) != steps) {
    note("length", fmt::format("{} steps, given the {} tokens so far", steps, record_.tokens));
  }
}

}  // namespace sennit

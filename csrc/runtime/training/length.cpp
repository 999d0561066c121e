#include "runtime/training/length.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"

namespace sennit {
namespace {

std::int64_t count_tokens(const Config& config, const TrainingData* training) {
  if (config.train.tokens) return *config.train.tokens;
  if (training == nullptr) refuse("train.epochs needs data.train; give train.steps instead");
  const double samples =
      config.train.epochs.value_or(0) * static_cast<double>(training->blend().per_epoch());
  if (samples > 0x1p62) refuse("train.epochs is more samples than can be counted; lower it");
  return checked_multiply(std::max<std::int64_t>(std::llround(samples), 1), config.data.seq_len);
}

}  // namespace

std::int64_t count_steps(const Config& config, const TrainingData* training,
                         const RunRecord& done) {
  if (config.train.steps) return *config.train.steps;
  const auto tokens_at = [&](std::int64_t step) {
    return std::int64_t{config.train.batch_at(step)} * config.data.seq_len * config.islands.count;
  };
  std::int64_t left = count_tokens(config, training) - done.tokens, last = done.step;
  for (std::int64_t step = 1; step <= done.step; ++step) {
    if (config.data.skips(step)) left -= tokens_at(step);
  }
  const auto steps_left = [&] {
    return ceil_div(std::max<std::int64_t>(left, 0), tokens_at(last + 1));
  };
  for (const BatchStage& stage : config.train.batch_schedule) {
    const std::int64_t steps = std::clamp<std::int64_t>(stage.until - last, 0, steps_left());
    left -= steps * tokens_at(last + 1);
    last += steps;
  }
  return last + steps_left();
}

std::int64_t first_sample_of_island(const Config& config, std::int64_t step) {
  const std::int64_t before = config.islands.index.value_or(0);
  return config.islands.count * count_samples(config.train, 0, step - 1) +
         before * config.train.batch_at(step);
}

std::int64_t samples_of_other_islands(const Config& config, std::int64_t step) {
  const std::int64_t end =
      step == 0 ? 0 : first_sample_of_island(config, step) + config.train.batch_at(step);
  return first_sample_of_island(config, step + 1) - end;
}

std::int64_t count_samples(const TrainConfig& train, std::int64_t done, std::int64_t last) {
  std::int64_t samples = 0;
  const auto add = [&](std::int64_t until, int batch) {
    const std::int64_t steps = std::max<std::int64_t>(std::min(until, last) - done, 0);
    samples = checked_add(samples, checked_multiply(steps, batch));
    done += steps;
  };
  for (const BatchStage& stage : train.batch_schedule) add(stage.until, stage.global_batch);
  add(last, train.global_batch);
  return samples;
}

}  // namespace sennit

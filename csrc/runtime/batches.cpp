#include "runtime/batches.h"

#include <algorithm>
#include <exception>

#include "core/random.h"
#include "runtime/signals.h"

namespace sennit {

Samples training_samples(const Config& config) {
  const DataConfig& data = config.data;
  if (!data.train) refuse("there is nothing to train on; set data.train");
  const random::Key order = random::fold(config.run.seed, "samples");
  return {*data.train, data.seq_len, data.shuffle ? std::optional(order) : std::nullopt};
}

bool passes_over(const DataConfig& data, std::int64_t step) {
  return std::ranges::any_of(data.skip_steps,
                             [&](const auto& span) { return span[0] <= step && step <= span[1]; });
}

BatchLoader::BatchLoader(Engine& engine)
    : engine_(engine),
      at_(engine.layout().mesh.locate(engine.world.rank())),
      vocabulary_(engine.model().vocabulary()),
      sample_(engine.layout().seq_len + 1) {}

template <class Fill>
std::int64_t BatchLoader::fill_and_count(const Fill& fill) {
  const Batch batch = engine_.batch();
  std::exception_ptr failure;
  try {
    fill(batch);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  // One message a step carries the count, and the news that a rank met bad data or a signal.
  std::array<std::int64_t, 3> sums = {0, failure ? 1 : 0, StopSignals::pending() ? 1 : 0};
  auto& [count, failures, signals] = sums;
  if (at_.pipeline == 0 && at_.tensor == 0) {
    count = std::ssize(batch.targets) -
            std::count(batch.targets.begin(), batch.targets.end(), kIgnored);
  }
  engine_.world.sum(sums);
  stop_is_asked_ = signals > 0;
  if (failures > 0) {
    together(engine_.world, [&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
  const float weight = 1.0F / static_cast<float>(std::max<std::int64_t>(count, 1));
  std::transform(batch.targets.begin(), batch.targets.end(), batch.loss_weights.begin(),
                 [&](std::int32_t target) { return target == kIgnored ? 0.0F : weight; });
  return count;
}

std::int64_t BatchLoader::load(const Samples& samples, Range positions) {
  const std::int64_t seq_len = engine_.layout().seq_len,
                     share = engine_.layout().tokens() / seq_len;
  return fill_and_count([&](const Batch& batch) {
    for (std::int64_t i = 0; i < share; ++i) {
      const std::int64_t position = positions.begin + at_.data * share + i;
      samples.read(position, vocabulary_, sample_);
      std::copy_n(sample_.begin(), seq_len, &batch.tokens[i * seq_len]);
      if (position >= positions.end) std::fill(sample_.begin(), sample_.end(), kIgnored);
      std::copy_n(sample_.begin() + 1, seq_len, &batch.targets[i * seq_len]);
    }
  });
}

std::int64_t BatchLoader::load(std::span<const std::int64_t> tokens,
                               std::span<const std::int64_t> targets) {
  return fill_and_count([&](const Batch& batch) {
    if (tokens.size() != batch.tokens.size() || targets.size() != batch.targets.size()) {
      const int seq_len = engine_.layout().seq_len;
      refuse(
          "tokens and targets have to be this data rank's share of the batch: {} sequences of {}",
          batch.tokens.size() / seq_len, seq_len);
    }
    const auto checked = [&](std::int64_t id, std::string_view what) {
      if (id < 0 || id >= vocabulary_) {
        refuse("the {} {} is outside the model's vocabulary of {}", what, id, vocabulary_);
      }
      return static_cast<std::int32_t>(id);
    };
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      batch.tokens[i] = checked(tokens[i], "token");
      batch.targets[i] = targets[i] == kIgnored ? kIgnored : checked(targets[i], "target");
    }
  });
}

}  // namespace sennit

#pragma once

#include <cstdint>

#include "checkpoint/checkpoint.h"
#include "config/config.h"
#include "runtime/training/data_sets.h"

namespace sennit {

/// The number of steps of the whole run, for a run and a plan alike. The steps that are `done` may
/// have had another batch size. Only a length in epochs needs the data.
std::int64_t count_steps(const Config& config, const TrainingData* training,
                         const RunRecord& done = {});

/// Where this island's batch of `step` begins, in the order of all the islands' samples.
std::int64_t first_sample_of_island(const Config& config, std::int64_t step);

/// Those that lie between this island's batch of `step` and its next.
std::int64_t samples_of_other_islands(const Config& config, std::int64_t step);

/// Of the steps after `done`, up to `last`.
std::int64_t count_samples(const TrainConfig& train, std::int64_t done, std::int64_t last);

}  // namespace sennit

// The members of the training loop that only an island runs.

#include "runtime/training/length.h"
#include "runtime/training/trainer.h"

namespace sennit {

void Trainer::join_islands(bool is_resumed) {
  if (lock_) lock_->hold();
  require_references();  // while the weights are still those that the run began from
  std::span<const Ingredient> sources;
  if (data_.training) {
    sources = data_.training->blend().ingredients();
    if (!is_resumed) data_.training->advance(record_.sources, samples_of_other_islands(config_, 0));
  }
  Island& island = island_.emplace(engine_, config_, terms_of(config_, engine_, sources), record_,
                                   steps_, run_dir_, [this](std::int64_t step) { pass_to(step); });
  checkpointer_.attach(Island::kStateFile, [this] { return island_->state(); });
  note("island", island.describe());
  await_islands(island.settle(false));
}

/// The steps between are not this island's to train, and their samples are passed over.
void Trainer::pass_to(std::int64_t step) {
  while (record_.step < step) {
    const std::int64_t passed = ++record_.step, batch = config_.train.batch_at(passed);
    if (data_.training) {
      data_.training->advance(record_.sources, batch + samples_of_other_islands(config_, passed));
    }
    if (config_.data.skips(passed)) continue;
    record_.tokens += batch * config_.data.seq_len * config_.islands.count;
  }
}

void Trainer::await_islands(Island::Progress progress) {
  if (!island_) return;
  const bool saves = config_.checkpoint.every.is_set();
  if (progress == Island::Progress::lacks_quorum) {
    if (saves) checkpointer_.save(record_);
    progress = island_->settle(true);
  }
  if (progress == Island::Progress::asked_to_stop) stop();
  island_->keep_up();
  if (record_.step < last_step()) return;
  island_->store_anchor();
  if (island_->take_changed() && saves) checkpointer_.save_again(record_);
}

}  // namespace sennit

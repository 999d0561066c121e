#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "checkpoint/saver.h"
#include "runtime/execution/engine.h"
#include "runtime/saving/restore.h"
#include "runtime/saving/run_lock.h"
#include "runtime/saving/setback.h"
#include "runtime/saving/start.h"

namespace sennit {

/// Decides what a job starts from, and which steps it saves to which levels. Every member but
/// `take_stall_seconds` is called by every rank.
class Checkpointer {
 public:
  /// Adds a line to the start-up summary.
  using AddToSummary = std::function<void(std::string_view title, const std::string& text)>;

  /// `lock` outlives it, and is null in a job that only reads.
  Checkpointer(Engine& engine, const Config& config, const RunLock* lock);
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  struct Restored {
    bool has_weights = false;
    std::optional<RunRecord> record;  ///< if the run goes on from there
  };
  /// Loads the run's newest checkpoint, or else `checkpoint.load`.
  Restored restore(const Restoration& wanted, const AddToSummary& note);

  /// Each later save has an attachment of this name, with what `contents` gives as the save begins.
  void attach(const std::string& name, std::function<std::string()> contents);
  /// Before the first step. `prepare` runs on another thread, ahead of each commit.
  void start(std::int64_t step, std::function<void()> prepare);
  /// Begins the saves that are due. If an earlier one has failed, it throws, or for a cause that
  /// may pass it warns and saves a later step. After the job's last step it returns only once that
  /// is committed.
  void after_step(const RunRecord& record, bool is_last);
  /// Commits the step to `run.dir`, and returns when that is done.
  void save(const RunRecord& record);
  /// The same in place of any earlier save of the step, whose state has changed since.
  void save_again(const RunRecord& record);
  /// Whether `run.dir` has this step, or is getting it.
  bool has_begun(std::int64_t step) const { return step == begun_step_ || step == shared_step_; }
  /// Waits for the saves under way, and throws if the last one to `run.dir` has failed. It needs
  /// nothing of the other ranks' own threads.
  void finish();

  /// For how long saving has held training up, since the last call.
  double take_stall_seconds();

 private:
  using Clock = std::chrono::steady_clock;

  void describe(const AddToSummary& note) const;
  void shut_out_earlier_jobs();
  Restored branch(const Restoration& wanted, Start start, const AddToSummary& note);
  void open_saver(std::int64_t step);
  std::vector<Level> due_levels(std::int64_t step);
  void begin(const RunRecord& record, std::span<const Level> levels);
  void wait(std::span<const Level> levels);
  Setback& setback(Level level) { return setbacks_[static_cast<int>(level)]; }
  void suffer(Level level, const FailedSave& failure);
  [[noreturn]] void give_up();

  Engine& engine_;
  const CheckpointConfig config_;
  const std::uint64_t seed_;
  const bool is_training_;
  const RunLock* lock_;
  std::array<Interval, kLevels.size()> intervals_;
  Places places_;
  Nodes nodes_;
  std::function<void()> prepare_ = [] {};
  std::map<std::string, std::function<std::string()>> attachments_;
  std::optional<Saver> saver_;

  std::array<Clock::time_point, kLevels.size()> begun_at_;
  std::array<Setback, kLevels.size()> setbacks_;
  std::int64_t step_ = 0;                            ///< of the engine's state
  std::int64_t begun_step_ = -1, shared_step_ = -1;  ///< the last begun and committed in run.dir
  Clock::duration stalled_{};
};

}  // namespace sennit

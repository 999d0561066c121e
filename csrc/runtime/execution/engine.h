#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "program/compiler.h"
#include "program/passes/probe_outputs.h"
#include "runtime/execution/executor.h"
#include "runtime/execution/memory_limits.h"

namespace sennit {

/// This rank's share of the next batch, in host memory.
struct Batch {
  BatchHeader& header;
  std::span<std::int32_t> tokens, targets, positions;
  std::span<float> loss_weights, token_weights;
};

/// One router's numbers in host memory, one for each expert.
struct RouterValues {
  std::span<float> shares, bias;   ///< which the next batch takes along
  std::span<const double> counts;  ///< of the last step
};

/// One rank of a job, compiled, verified and allocated: a state, and a program for each purpose
/// and for each smaller batch of `train.batch_schedule`.
class Engine {
 public:
  /// Called by every rank. Without `Purpose::train` there are no gradients and no optimizer state.
  Engine(World& world, const Config& config, Model model, const std::vector<Purpose>& purposes);

  World& world;

  const Model& model() const { return model_; }
  const Layout& layout() const { return compilers_.front().layout; }
  const Compiler& compiler() const { return compilers_.front(); }
  const State& state() const { return state_; }
  const Device& device() const { return *backend_.device; }
  const Machine& machine() const { return *machine_; }
  /// The first purpose's, for the batch in use.
  const Program& program() const { return programs_[in_use_]; }
  Executor& executor() { return *executors_[in_use_]; }
  /// A data rank's share of that batch.
  std::int64_t sequences() const { return compilers_[in_use_].layout.sequences(); }
  /// Training takes this many samples a step from now on.
  void use_batch(int samples);
  /// Of `debug.check_finite`, as of the last training step.
  const passes::Probes& probes() const { return probes_[in_use_]; }
  std::span<const double> probe_sums() const;
  /// Any thread may ask.
  RankProgress progress() const;

  Batch batch() const;
  /// One of the model's batch columns, in host memory. `T` is its dtype.
  template <class T>
  std::span<T> column(const BatchColumn& which) const {
    expect(size_of(which.dtype) == sizeof(T), "a batch column is read as its dtype");
    return {reinterpret_cast<T*>(column_start(which)), static_cast<std::size_t>(layout().tokens())};
  }
  RouterValues router_values(int router) const;
  /// Of the last step, for each of the model's metrics.
  std::span<const double> metric_sums() const;
  /// Runs the batch on every rank. Training's update goes on after this returns.
  Totals run(Purpose purpose);
  /// Those of the model's named columns that the purpose's program reads.
  std::span<const BatchColumn> columns_read(Purpose purpose) const {
    return columns_read_[index_for(purpose)];
  }
  /// Just after a run of the purpose: what the last block gave for this rank's tokens, row after
  /// row. Empty on the ranks that lack that block.
  std::vector<float> read_output(Purpose purpose);
  /// Of the last training step. A step makes early updates only after one that was not clipped.
  Guess guess() const { return guess_; }
  /// Under QK-clip, the last step's sum for each attention head of a block.
  std::span<const double> peak_sums(int block) const;

  /// Passes `State::saved`, as of the last step, to `sink`, while the next step runs.
  void snapshot(TileSink sink);
  void await_snapshot() { executor().await_snapshot(); }
  /// For how long updates have stood waiting for snapshots, since the last call.
  double take_stall_seconds() { return executor().take_stall_seconds(); }

  /// Both wait for any running program, and take a buffer of the state.
  void read(int buffer, std::int64_t offset, std::span<std::byte> bytes);
  void write(int buffer, std::int64_t offset, std::span<const std::byte> bytes);

 private:
  void freeze_for(const Config& config, Purpose purpose);
  /// With the gradients' tiers decided. Refuses one that does not fit, before it is linked.
  Layout settle_layout(const MemoryLimits& limits, const Config& config, Purpose purpose);
  void compile(const Config& config, const Layout& resolved, const std::vector<Purpose>& purposes);
  std::size_t index_for(Purpose purpose) const;
  void drain();
  std::byte* column_start(const BatchColumn& which) const;

  Model model_;
  Backend backend_;
  std::deque<Compiler> compilers_;
  State state_;
  std::vector<Program> programs_;
  std::vector<passes::Probes> probes_;                  // by program
  std::vector<std::vector<BatchColumn>> columns_read_;  // by program
  std::optional<Machine> machine_;
  std::vector<std::unique_ptr<Executor>> executors_;
  Executor* running_ = nullptr;
  std::size_t in_use_ = 0;
  Guess guess_ = Guess::none;
  bool was_unclipped_ = false;
};

}  // namespace sennit

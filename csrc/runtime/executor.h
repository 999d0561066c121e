#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/machine.h"
#include "runtime/standing.h"
#include "runtime/stopwatch.h"

namespace sennit {

/// The instructions whose ends show where a rank stands: every transfer, and the last kernel before
/// a wait or another routine.
std::vector<int> milestones(const Program& program);

/// Runs a linked program, over and over. It knows nothing of what the instructions are for.
class Executor {
 public:
  Executor(const Machine& machine, const Program& program);
  virtual ~Executor();

  /// Issues one iteration and returns when its result is on the host. The rest of it, the update,
  /// runs on beside what the host does next.
  virtual void run();
  /// Waits for all that was issued.
  virtual void drain();

  /// Any thread may ask.
  Standing standing() const;
  /// Times the compute stream's work up to the next result, without its waits.
  void time_next_run() { timing_ = true; }
  std::chrono::nanoseconds take_compute_time() { return stopwatch_.take(); }

 protected:
  struct Bound {
    Stream* stream = nullptr;
    std::unique_ptr<Operation> operation;
    std::unique_ptr<Event> ended;  ///< only for a milestone, or if something waits for it
  };

  const Program& program_;
  std::vector<Stream*> streams_;
  std::vector<Bound> bound_;

 private:
  bool timing_ = false;
  Stopwatch stopwatch_;
};

/// For tests: runs the instructions in a seeded random order, bound by nothing but their streams
/// and their waits. A missing wait then changes the results.
std::unique_ptr<Executor> make_shuffled_executor(const Machine& machine, const Program& program,
                                                 std::uint64_t seed);

}  // namespace sennit

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/machine.h"

namespace sennit {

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

 protected:
  struct Bound {
    Stream* stream = nullptr;
    std::unique_ptr<Operation> operation;
    std::unique_ptr<Event> ended;  ///< only if something waits for it
  };

  const Program& program_;
  std::vector<Stream*> streams_;
  std::vector<Bound> bound_;
};

/// For tests: runs the instructions in a seeded random order, bound by nothing but their streams
/// and their waits. A missing wait then changes the results.
std::unique_ptr<Executor> make_shuffled_executor(const Machine& machine, const Program& program,
                                                 std::uint64_t seed);

}  // namespace sennit

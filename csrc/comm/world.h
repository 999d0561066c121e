#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace sennit {

/// The job's ranks, and the host channel among them, which is apart from the program's transfers.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Among the ranks of this host.
  virtual int local_rank() const = 0;
  virtual int local_size() const = 0;

  /// Called by the two or more `ranks` alone, each making its teams in one global order.
  virtual std::unique_ptr<Communicator> connect(std::span<const int> ranks) = 0;

  /// Blocking, and called by every rank. `sum` allocates nothing. One thread at a time.
  virtual void sum(std::span<std::int64_t> values) = 0;
  virtual std::vector<std::string> gather(const std::string& text) = 0;  ///< empty off rank 0
  virtual std::string broadcast(const std::string& text, int root) = 0;

  /// Ends every rank.
  [[noreturn]] virtual void abort(int status) = 0;
};

/// The job that this process belongs to: MPI's under a launcher, otherwise `solitary_world()`.
/// At exit the ranks wait for each other; one with a non-zero status ends the job after 5 seconds.
World& job_world();

/// This process alone. It needs no MPI.
World& solitary_world();

/// Runs `work` on every rank. If it throws on any, every rank throws the lowest such rank's
/// message, as a Refusal if that was one and otherwise as an Error. `work` itself does not
/// communicate.
void together(World& world, const std::function<void()>& work);

}  // namespace sennit

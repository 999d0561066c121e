#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace sennit::cuda {

/// Keeps a device's first failure. The host never blocks inside CUDA, where a transfer whose peer
/// has failed would hold it for ever: it polls here.
class Monitor {
 public:
  /// Something that a stream may wait for, and that CUDA knows nothing of.
  class Watched {
   public:
    virtual ~Watched() = default;
    /// Throws if it has failed.
    virtual void poll() = 0;
    /// Lets go of its streams, for good.
    virtual void abort() = 0;
  };

  /// `patience` bounds each wait.
  explicit Monitor(std::chrono::seconds patience) : patience_(patience) {}

  void watch(Watched& watched) { watched_.push_back(&watched); }
  void forget(Watched& watched) { std::erase(watched_, &watched); }

  /// Asks `done` once. On a failure of it or of anything watched, now or earlier, aborts all that
  /// is watched and throws the first failure.
  bool poll(const std::function<bool()>& done);
  /// Polls until `done`. `what` names what is waited for.
  void await(const char* what, const std::function<bool()>& done);

  /// The only calls for other threads than the one that issues work.
  void report(std::exception_ptr failure);
  std::exception_ptr failure() const;

 private:
  std::chrono::seconds patience_;
  std::vector<Watched*> watched_;
  mutable std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace sennit::cuda

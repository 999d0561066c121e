#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <span>

#include "device/device.h"

// What an executor needs for the instructions of a snapshot.
namespace sennit {

/// Takes a snapshot's tiles in order, on the thread of its stream. It may block, and never throws.
using TileSink = std::function<void(std::span<const std::byte>)>;

/// A `Write` of these operands, to whatever `sink` is when it runs.
std::unique_ptr<Operation> bind_write(std::vector<Tensor> operands, const TileSink& sink);

/// Adds up the time for which streams stand at some of their waits.
class StallClock {
 public:
  /// As `Stream::wait`.
  void wait(Stream& stream, Event& event);
  double take_seconds() { return seconds_.exchange(0); }

 private:
  using Clock = std::chrono::steady_clock;

  static inline thread_local Clock::time_point arrived_;  // a stream's calls have their own thread
  std::atomic<double> seconds_ = 0;
  const std::function<void()> arrive_ = [] { arrived_ = Clock::now(); };
  const std::function<void()> leave_ = [this] {
    seconds_ += std::chrono::duration<double>(Clock::now() - arrived_).count();
  };
};

}  // namespace sennit

#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <utility>

#include "core/seconds.h"
#include "device/device.h"

namespace sennit {

/// Adds up stretches of one stream's time. Read it once the stream has passed the last `stop`.
class Stopwatch {
 public:
  Stopwatch() = default;
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  void start(Stream& stream) { stream.call(start_); }
  void stop(Stream& stream) { stream.call(stop_); }
  /// And begins again from zero.
  std::chrono::nanoseconds take() { return std::exchange(total_, {}); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point started_;
  std::chrono::nanoseconds total_{};
  const std::function<void()> start_ = [this] { started_ = Clock::now(); };
  const std::function<void()> stop_ = [this] { total_ += Clock::now() - started_; };
};

/// Adds up the time for which streams stand at some of their waits.
class StallClock {
 public:
  /// As `Stream::wait`.
  void wait(Stream& stream, Event& event) {
    if (event.reached()) return;
    stream.call(arrive_);
    stream.wait(event);
    stream.call(leave_);
  }
  double take_seconds() { return seconds_.exchange(0); }

 private:
  using Clock = std::chrono::steady_clock;

  static inline thread_local Clock::time_point arrived_;  // a stream's calls have their own thread
  std::atomic<double> seconds_ = 0;
  const std::function<void()> arrive_ = [] { arrived_ = Clock::now(); };
  const std::function<void()> leave_ = [this] { seconds_ += to_seconds(Clock::now() - arrived_); };
};

}  // namespace sennit

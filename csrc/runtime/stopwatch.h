#pragma once

#include <chrono>
#include <functional>
#include <utility>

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

}  // namespace sennit

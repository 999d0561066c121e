#pragma once

#include <exception>

namespace sennit {

/// While one of these lives, SIGUSR1 and SIGTERM do not end the process, but ask it to stop. A
/// handler that was there before is still called.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// Whether this process was asked, since the last `acknowledge`.
  static bool pending();
  static void acknowledge();
};

/// Thrown on every rank once a signal's checkpoint is committed.
class Stopped : public std::exception {
 public:
  static constexpr int kExitStatus = 75;  // EX_TEMPFAIL: run it again

  const char* what() const noexcept override { return "stopped by a signal"; }
};

}  // namespace sennit

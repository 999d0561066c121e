#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <optional>
#include <string>

#include "runtime/islands/anchor.h"

namespace sennit {

/// Who has to be in a round, and how long the others are waited for.
struct Quorum {
  int min_count = 1;
  double wait = 0;         ///< seconds
  std::set<int> expected;  ///< besides those that have announced themselves
  bool is_exact = false;   ///< in a replay, the members are just those that are `expected`
};

/// Seconds between two looks into the meeting place.
double polling_interval(double wait);

/// One island's way through the end of one round, on a thread and a channel of its own: it
/// publishes its change, waits until some island has decided the members, and reads their mean.
class Meeting {
 public:
  struct Agenda {
    Membership round;  ///< with this island as its one member
    Quorum quorum;
    std::optional<ChangeWriter> change;  ///< none if it is published already, or there is none
    RouterBiases biases;
    std::string scratch;
  };
  struct Minutes {
    DecidedRound round;
    std::int64_t bytes_written = 0;
  };

  /// Called by every rank. The first three outlive it, and the anchor does not change meanwhile.
  Meeting(World& channel, const MeetingPlace& place, const Anchor& anchor, Agenda agenda);
  /// Gives up waiting, but not before the change is published.
  ~Meeting();
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;

  /// Ready once the change is in place, or has failed to get there.
  std::shared_future<void> publication() const { return publication_; }
  bool ends_within(std::chrono::milliseconds time) const;
  /// On rank 0: whether too few islands have come, for longer than `wait`.
  bool lacks_quorum() const { return lacks_quorum_; }
  /// Once it has ended. Throws what the thread has met.
  Minutes take_minutes() { return minutes_.get(); }

 private:
  using Clock = std::chrono::steady_clock;

  Minutes attend();
  std::int64_t publish();
  bool await_decision();
  bool look_and_decide();

  World& channel_;
  const MeetingPlace& place_;
  const Anchor& anchor_;
  Agenda agenda_;
  const int island_;
  const Clock::time_point began_ = Clock::now();
  std::optional<Clock::time_point> has_quorum_since_;
  std::atomic<bool> lacks_quorum_ = false, is_cancelled_ = false;
  std::promise<void> published_;
  std::shared_future<void> publication_;
  std::future<Minutes> minutes_;
};

}  // namespace sennit

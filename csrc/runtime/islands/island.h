#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/islands/meeting.h"
#include "runtime/islands/shared_run.h"
#include "runtime/reporting/metrics.h"

namespace sennit {

/// This job as one replica of DiLoCo. It trains a round from the anchor, publishes its change, and
/// takes up the next anchor `islands.delay` steps later. If it was left out of a round, or comes
/// back, it *joins*: it takes the newest anchor whole, and begins its optimizer afresh. A round's
/// file says who joined when, and so the files decide every bit of the run.
///
/// Every member but `await_publication` is called by every rank.
class Island {
 public:
  /// The attachment in which its checkpoints keep its own state.
  static constexpr const char* kStateFile = "island.json";

  /// `record` is the run's, restored or new. It outlives the island, which takes `kStateFile` out
  /// of it. `pass_to(step)` has the run go on after that later step.
  Island(Engine& engine, const Config& config, Terms terms, RunRecord& record,
         std::int64_t last_step, const std::string& job_dir,
         std::function<void(std::int64_t)> pass_to);

  /// For the start-up summary.
  std::string describe() const;
  /// What `kStateFile` has to hold in a checkpoint that begins now.
  std::string state() const { return encode_island_state(state_); }

  /// After each step, with the tokens that counted in it.
  void end_step(std::int64_t counted_tokens) { state_.current.tokens += counted_tokens; }

  enum class Progress : std::uint8_t { settled, lacks_quorum, asked_to_stop };
  /// Does what is due before the next step, which may be to wait. Unless it is `patient`, it gives
  /// up if too few islands have come after `islands.wait`. What is left is due at the next call.
  Progress settle(bool patient);
  /// Goes on from the newest anchor, if the others have ended this island's round without it.
  void keep_up();

  /// Whether it has changed the engine's state since the last call.
  bool take_changed() { return std::exchange(has_changed_, false); }
  /// Of the round that has ended since the last call, if one has.
  std::optional<RoundResult> take_result() { return std::exchange(result_, {}); }
  /// So that a job which ends leaves the newest weights to export.
  void store_anchor() { shared_.store(); }
  /// Before a checkpoint's commit, since a resume could not make the change again. Any thread may
  /// call it.
  void await_publication();

 private:
  using Clock = std::chrono::steady_clock;

  void read_log(const std::string& run_dir);
  void fit_to_length();
  std::int64_t end_of_round() const;
  /// The step after which the round that has been published is taken up.
  std::int64_t due_step() const;
  /// Null unless this is a replay, and its log has that round.
  const Membership* replayed(std::int64_t number) const;
  bool sits_out() const;
  void open_meeting(const Contribution& own, std::int64_t step, bool with_change);
  Progress await_meeting(bool patient);
  void take_up_anchor();
  void join();
  void join_as_logged();
  void begin_round();

  Engine& engine_;
  World& world_;
  const IslandsConfig config_;
  const int index_;
  RunRecord& record_;
  const std::int64_t last_step_, stop_at_;  ///< of the run, and of this job
  const std::string scratch_;
  const std::function<void(std::int64_t)> pass_to_;
  SharedRun shared_;
  std::unique_ptr<World> channel_;
  std::vector<Membership> log_;  ///< of the run that `islands.replay` names, from round 1

  IslandState state_;
  bool has_changed_ = false;
  std::optional<RoundResult> result_;
  RoundResult pending_;
  Clock::time_point looked_at_;
  std::mutex mutex_;  ///< guards the next
  std::shared_future<void> publication_;
  std::optional<Meeting> meeting_;  ///< last, since its thread uses the others
};

}  // namespace sennit

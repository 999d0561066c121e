#include "runtime/islands/meeting.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "checkpoint/verified_read.h"
#include "core/progress.h"
#include "core/seconds.h"

namespace sennit {

double polling_interval(double wait) { return std::min(wait / 20, 1.0); }

Meeting::Meeting(World& channel, const MeetingPlace& place, const Anchor& anchor, Agenda agenda)
    : channel_(channel),
      place_(place),
      anchor_(anchor),
      agenda_(std::move(agenda)),
      island_(agenda_.round.members.front().island),
      publication_(published_.get_future()),
      minutes_(std::async(std::launch::async, &Meeting::attend, this)) {}

Meeting::~Meeting() { is_cancelled_ = true; }

bool Meeting::ends_within(std::chrono::milliseconds time) const {
  return minutes_.wait_for(time) == std::future_status::ready;
}

Meeting::Minutes Meeting::attend() {
  Minutes minutes;
  try {
    minutes.bytes_written = publish();
    published_.set_value();
  } catch (const std::exception&) {
    published_.set_exception(std::current_exception());
    throw;
  }
  if (await_decision()) minutes.round = anchor_.read_next_round(channel_, place_, island_);
  return minutes;
}

std::int64_t Meeting::publish() {
  if (!agenda_.change) return 0;
  const std::string draft = fmt::format("{}/change-{}", agenda_.scratch, agenda_.round.number);
  const std::int64_t bytes =
      agenda_.change->write(channel_, draft, encode_round(agenda_.round), agenda_.biases);
  together(channel_, [&] {
    if (channel_.rank() == 0) place_.publish_change(draft, agenda_.round, island_);
  });
  return bytes;
}

bool Meeting::await_decision() {
  for (;;) {
    std::array<std::int64_t, 2> votes{0, is_cancelled_ ? 1 : 0};
    auto& [decided, cancelled] = votes;
    together(channel_, [&] {
      if (channel_.rank() == 0) votes[0] = look_and_decide() ? 1 : 0;
    });
    channel_.sum(votes);
    if (cancelled > 0 || decided > 0) return cancelled == 0;
    // A short wait costs little more than it has to, and a long one spares the file system.
    const double pause = std::min(0.002 + to_seconds(Clock::now() - began_) / 10,
                                  polling_interval(agenda_.quorum.wait));
    std::this_thread::sleep_for(std::chrono::duration<double>(pause));
    ++host_progress;
  }
}

bool Meeting::look_and_decide() {
  const Quorum& quorum = agenda_.quorum;
  const auto is_decided = [&] { return place_.newest_round() >= agenda_.round.number; };
  if (is_decided()) return true;
  Membership round = agenda_.round;
  try {
    auto [awaited, finished] = place_.attendance(round);
    if (quorum.is_exact) {
      awaited.clear();
      std::erase_if(finished, [&](int island) { return !quorum.expected.contains(island); });
    }
    awaited.insert(quorum.expected.begin(), quorum.expected.end());

    const Clock::time_point now = Clock::now();
    const bool has_quorum = std::ssize(finished) >= quorum.min_count;
    lacks_quorum_ = !has_quorum && to_seconds(now - began_) >= quorum.wait;
    if (!has_quorum) return false;
    const Clock::time_point since = has_quorum_since_.value_or(now);
    has_quorum_since_ = since;
    if (!std::ranges::includes(finished, awaited) && to_seconds(now - since) < quorum.wait) {
      return false;
    }
    round.members.clear();
    for (const int island : finished) {
      const std::string path = header_path(place_.change_path(round, island));
      round.members.push_back(decode_round(read_stored(open_stored(path)), path).members.front());
    }
  } catch (const Error&) {
    if (is_decided()) return true;  // this job was frozen, and the changes have gone meanwhile
    throw;
  }
  place_.decide(round, agenda_.scratch);
  return true;
}

}  // namespace sennit

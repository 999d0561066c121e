#include "comm/mpi/transport.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace sennit {
namespace {

using namespace std::chrono_literals;

/// A reply that comes this soon is cheaper to spin for than to sleep for.
constexpr std::chrono::nanoseconds kSpin = 30us;
/// A nap is this fraction of the quiet so far, which bounds what napping adds to any wait.
constexpr int kQuietPerNap = 8;
constexpr std::chrono::nanoseconds kShortestNap = 30us, kLongestNap = 1ms;

/// So short a piece arrives whole in one poll, which tells a napping rank that its peer has come.
constexpr std::int64_t kFirstPieceBytes = 2 * kKiB;

/// The first version of Linux's `sched_attr`, which older C libraries do not declare.
struct Scheduling {
  std::uint32_t size = sizeof(Scheduling), policy = 0;
  std::uint64_t flags = 0;
  std::int32_t nice = 0;
  std::uint32_t priority = 0;
  std::uint64_t slice_nanoseconds = 0, deadline = 0, period = 0;
};

/// By default Linux lets a timer run 50 microseconds late, which is longer than a short nap. And a
/// thread that wakes on a core that computes waits some milliseconds for its turn, unless it has
/// asked for shorter turns. Both requests are advice, and kernels before 6.12 ignore the second.
void ask_to_wake_promptly() {
  thread_local bool has_asked = false;
  if (std::exchange(has_asked, true)) return;
  constexpr unsigned long kSlackNanoseconds = 5000;
  prctl(PR_SET_TIMERSLACK, kSlackNanoseconds);

  constexpr std::uint64_t kNotInherited = 1, kShortestSlice = 100'000;
  Scheduling own;
  if (syscall(SYS_sched_getattr, 0, &own, sizeof own, 0) != 0 || own.policy != SCHED_OTHER) return;
  own.flags = kNotInherited;
  own.slice_nanoseconds = kShortestSlice;
  syscall(SYS_sched_setattr, 0, &own, 0);
}

}  // namespace

void check_mpi(int code, const char* doing) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI could not {}: {}", doing, text.data());
}

Flow::Flow(Kind kind, void* data, std::int64_t bytes, Peer peer, std::int64_t piece_bytes)
    : kind_(kind),
      peer_(peer),
      data_(static_cast<std::byte*>(data)),
      bytes_(bytes),
      piece_bytes_(piece_bytes),
      pieces_(1 + ceil_div(bytes - bytes_of(0).end, piece_bytes)) {}

Flow Flow::receive(void* to, std::int64_t bytes, Peer peer, std::int64_t piece_bytes) {
  return {Kind::receive, to, bytes, peer, piece_bytes};
}

Flow Flow::send(const void* from, std::int64_t bytes, Peer peer, std::int64_t piece_bytes,
                bool synchronous) {
  return {synchronous ? Kind::synchronous_send : Kind::send, const_cast<void*>(from), bytes, peer,
          piece_bytes};
}

Range Flow::bytes_of(std::int64_t piece) const {
  const std::int64_t end = std::min(kFirstPieceBytes, piece_bytes_) + piece * piece_bytes_;
  return intersect(Range{end - piece_bytes_, end}, {0, bytes_});
}

void Flow::start(std::int64_t piece, MPI_Comm comm) {
  const Range bytes = bytes_of(piece);
  const auto post = [&](auto function) {
    return function(data_ + bytes.begin, static_cast<int>(bytes.size()), MPI_BYTE, peer_.rank,
                    peer_.tag, comm, &requests_[piece % kWindow]);
  };
  if (kind_ == Kind::receive) return check_mpi(post(MPI_Irecv), "start a receive");
  check_mpi(post(kind_ == Kind::send ? MPI_Isend : MPI_Issend), "start a send");
}

bool Flow::has_ended(std::int64_t piece) {
  int ended = 0;
  MPI_Status status;
  if (const int code = MPI_Test(&requests_[piece % kWindow], &ended, &status)) {
    const char* verb = kind_ == Kind::receive ? "receive from" : "send to";
    check_mpi(code, fmt::format("{} rank {}", verb, peer_.rank).c_str());
  }
  if (ended && kind_ == Kind::receive) {
    int length = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &length), "size a message");
    if (const Range expected = bytes_of(piece); length != expected.size()) {
      fail("rank {} sent {} bytes where {} were expected", peer_.rank, expected.begin + length,
           bytes_);
    }
  }
  return ended != 0;
}

bool Flow::advance(MPI_Comm comm) {
  const std::int64_t before = started_ + ended_;
  while (ended_ < started_ && has_ended(ended_)) ++ended_;
  for (; started_ < std::min(pieces_, ended_ + kWindow); ++started_) start(started_, comm);
  return started_ + ended_ != before;
}

void Flow::abandon() {
  for (; ended_ < started_; ++ended_) {
    MPI_Request& request = requests_[ended_ % kWindow];
    if (request == MPI_REQUEST_NULL) continue;
    if (kind_ == Kind::receive) MPI_Cancel(&request);
    MPI_Request_free(&request);
  }
  started_ = ended_ = pieces_;
}

struct Transport::Waiter {
  std::span<Flow> flows;
  Waiter* next = nullptr;
  bool released = false;
  std::exception_ptr failure;
  std::condition_variable wake;
};

void Transport::complete(std::span<Flow> flows) {
  if (flows.empty()) return;  // nothing would move to release it
  ask_to_wake_promptly();
  std::unique_lock lock(mutex_);
  Waiter waiter{.flows = flows, .next = waiters_};
  waiters_ = &waiter;
  if (poller_) {
    poller_->wake.notify_one();
  } else {
    poller_ = &waiter;
  }
  waiter.wake.wait(lock, [&] { return waiter.released || poller_ == &waiter; });
  if (!waiter.released) {
    poll_until_done(waiter, lock);
    poller_ = waiters_;
    if (poller_) poller_->wake.notify_one();
  }
  if (waiter.failure) std::rethrow_exception(waiter.failure);
}

void Transport::poll_until_done(Waiter& poller, std::unique_lock<std::mutex>& lock) {
  while (true) {
    Waiter* const polled = waiters_;
    lock.unlock();
    const bool moved = advance(polled);
    lock.lock();
    const bool joined = waiters_ != polled;
    if (moved) {
      last_moved_ = Clock::now();
      release_finished();
      if (poller.released) return;
    } else if (const auto quiet = Clock::now() - last_moved_; quiet > kSpin && !joined) {
      poller.wake.wait_for(lock, std::clamp(quiet / kQuietPerNap, kShortestNap, kLongestNap));
    }
  }
}

bool Transport::advance(Waiter* waiters) {
  const std::lock_guard lock(calling_);
  bool moved = false;
  for (Waiter* waiter = waiters; waiter; waiter = waiter->next) {
    try {
      for (Flow& flow : waiter->flows) moved |= flow.advance(comm_);
    } catch (const std::exception&) {
      waiter->failure = std::current_exception();
      for (Flow& flow : waiter->flows) flow.abandon();
      moved = true;
    }
  }
  return moved;
}

void Transport::release_finished() {
  for (Waiter** link = &waiters_; *link;) {
    Waiter& waiter = **link;
    if (std::ranges::all_of(waiter.flows, &Flow::done)) {
      *link = waiter.next;
      waiter.released = true;
      waiter.wake.notify_one();
    } else {
      link = &waiter.next;
    }
  }
}

std::vector<int> Transport::awaited() {
  const auto right = borrow();  // flows change only under it
  if (!right) return {};
  const std::lock_guard lock(mutex_);
  std::set<int> peers;
  for (const Waiter* waiter = waiters_; waiter; waiter = waiter->next) {
    for (const Flow& flow : waiter->flows) {
      if (!flow.done()) peers.insert(flow.peer());
    }
  }
  return {peers.begin(), peers.end()};
}

std::unique_lock<std::timed_mutex> Transport::borrow() { return {calling_, 200ms}; }

void Transport::halt() {
  // A poller that is stuck inside MPI must not keep the job from ending.
  [[maybe_unused]] const bool idle = calling_.try_lock_for(2s);
}

}  // namespace sennit

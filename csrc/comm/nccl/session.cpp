#include "comm/nccl/session.h"

#include <cstring>
#include <thread>
#include <utility>

namespace sennit::cuda {
namespace {

void check(ncclResult_t result, const char* action) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail("NCCL could not {}: {}. {} (NCCL_DEBUG=INFO tells more)", action, ncclGetErrorString(result),
       ncclGetLastError(nullptr));
}

/// Runs host operations at once, on the calling thread.
class ImmediateStream final : public Stream {
 public:
  void record(Event& /*event*/) override {}
  void wait(Event& /*event*/) override {}
  void copy(void* to, const void* from, std::int64_t bytes) override {
    std::memmove(to, from, bytes);
  }
  void call(const std::function<void()>& work) override { work(); }
  void synchronize() override {}
};

/// The first member's new id. If it cannot make one, all members fail.
ncclUniqueId share_id(Communicator& host, int self) {
  struct Offer {
    ncclUniqueId id;
    ncclResult_t result;
  } offer{};
  if (self == 0) offer.result = ncclGetUniqueId(&offer.id);
  ImmediateStream now;  // the others add zeros
  host.all_reduce(&offer, &offer, sizeof offer / size_of(DType::i32), DType::i32)->enqueue(now);
  check(offer.result, "start");
  return offer.id;
}

}  // namespace

Session::Session(std::shared_ptr<Monitor> monitor) : monitor_(std::move(monitor)) {
  monitor_->watch(*this);
}

Session::~Session() {
  using namespace std::chrono_literals;
  monitor_->forget(*this);
  if (handle_ != nullptr && !monitor_->failure()) {
    // A rank that leaves alone must not wait long for the others.
    const auto deadline = std::chrono::steady_clock::now() + 5s;
    ncclResult_t result = ncclCommFinalize(handle_);
    while (result == ncclInProgress && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
      result = state();
    }
    if (result == ncclSuccess) ncclCommDestroy(std::exchange(handle_, nullptr));
  }
  abort();
}

void Session::join(Communicator& host, int self, int size) {
  if (int version = 0; ncclGetVersion(&version) != ncclSuccess || version < 22600) {
    refuse("this NCCL cannot order the launches of several communicators; install 2.26 or later");
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  settle(ncclCommInitRankConfig(&handle_, size, share_id(host, self), self, &config),
         "connect the ranks");
}

void Session::settle(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  monitor_->await("NCCL", [&] {
    if (result == ncclInProgress) result = state();
    check(result, action);
    return result == ncclSuccess;
  });
}

ncclResult_t Session::state() const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(handle_, &state);
  return asked == ncclSuccess ? state : asked;
}

void Session::poll() {
  if (handle_ != nullptr) check(state(), "finish a transfer");
}

void Session::abort() {
  if (handle_ != nullptr) ncclCommAbort(std::exchange(handle_, nullptr));
}

}  // namespace sennit::cuda

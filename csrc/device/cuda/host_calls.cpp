#include "device/cuda/host_calls.h"

#include <cudaTypedefs.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <utility>

namespace sennit::cuda {
namespace {

/// The runtime lacks this call, and linking to the driver would need one to be installed.
PFN_cuStreamWaitValue32_v11070 find_wait_value() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuStreamWaitValue32", &function, 11070, cudaEnableDefault,
                                         nullptr),
        "find cuStreamWaitValue32 in the driver");
  expect(function != nullptr, "the driver has cuStreamWaitValue32");
  return reinterpret_cast<PFN_cuStreamWaitValue32_v11070>(function);
}

}  // namespace

struct HostCalls::Shared {
  using Lock = std::unique_lock<std::mutex>;

  /// How many calls have ended. The GPU reads it, and compares modulo 2^32.
  std::atomic_ref<std::uint32_t> ended() const {
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(counter.get()));
  }

  static void CUDART_CB arrive(void* self) {
    auto& shared = *static_cast<Shared*>(self);
    const Lock lock(shared.mutex);
    ++shared.due;
    shared.changed.notify_all();
  }

  void serve() {
    Lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return closed || due > 0; });
      if (closed) return;
      const std::function<void()>& work = *calls.front();
      calls.pop_front();
      --due;
      running = true;
      lock.unlock();
      try {
        if (!monitor->failure()) work();
      } catch (...) {
        monitor->report(std::current_exception());
      }
      lock.lock();
      running = false;
      if (!closed) ++ended();
      changed.notify_all();
    }
  }

  std::shared_ptr<Monitor> monitor;
  Memory counter = allocate(Tier::host, sizeof(std::uint32_t));
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<const std::function<void()>*> calls;
  int due = 0;  ///< those of `calls` that the stream has reached
  bool running = false, closed = false;
};

HostCalls::HostCalls(cudaStream_t stream, std::shared_ptr<Monitor> monitor)
    : stream_(stream), shared_(std::make_shared<Shared>()) {
  shared_->monitor = std::move(monitor);
  shared_->monitor->watch(*this);
}

HostCalls::~HostCalls() {
  shared_->monitor->forget(*this);
  abort();
  if (!worker_.joinable()) return;
  Shared::Lock lock(shared_->mutex);
  const bool blocked = shared_->running;
  lock.unlock();
  blocked ? worker_.detach() : worker_.join();
  shared_->counter.reset();  // waits for the GPU, and so for any `arrive` that is still to come
}

void HostCalls::abort() {
  Shared::Lock lock(shared_->mutex);
  shared_->ended() = issued_;
  if (std::exchange(shared_->closed, true)) return;
  shared_->changed.notify_all();
  // Its operands are about to be freed, but a call may be blocked on a peer that will never answer.
  shared_->changed.wait_for(lock, std::chrono::seconds(2), [&] { return !shared_->running; });
}

void HostCalls::enqueue(const std::function<void()>& work) {
  static const auto wait_value = find_wait_value();
  if (shared_->monitor->failure()) return;
  if (!worker_.joinable()) worker_ = std::thread([shared = shared_] { shared->serve(); });
  {
    const Shared::Lock lock(shared_->mutex);
    shared_->calls.push_back(&work);
  }
  check(cudaLaunchHostFunc(stream_, Shared::arrive, shared_.get()), "queue host code");
  // Under unified addressing the GPU knows pinned memory by the host's address.
  const auto counter = reinterpret_cast<CUdeviceptr>(shared_->counter.get());
  if (const CUresult status = wait_value(stream_, counter, ++issued_, CU_STREAM_WAIT_VALUE_GEQ)) {
    fail("CUDA could not make a stream wait for the host: driver error {}",
         static_cast<int>(status));
  }
}

}  // namespace sennit::cuda

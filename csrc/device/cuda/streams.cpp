#include "device/cuda/streams.h"

#include "device/cuda/host_calls.h"

namespace sennit::cuda {
namespace {

bool has_ended(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "run the GPU's work");
  return true;
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(std::shared_ptr<Monitor> monitor) : monitor_(std::move(monitor)) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
    event_.reset(event);
    check(cudaGetDevice(&gpu_), "tell its GPU");
  }

  cudaEvent_t handle() const { return event_.get(); }

  /// The watchdog's thread asks too. It may not poll the monitor, and would open the first GPU.
  bool reached() override {
    check(cudaSetDevice(gpu_), "select the GPU");
    const bool ended = has_ended(cudaEventQuery(handle()));
    if (const std::exception_ptr failure = monitor_->failure()) std::rethrow_exception(failure);
    return ended;
  }

  void synchronize() override {
    monitor_->await("the GPU", [this] { return has_ended(cudaEventQuery(handle())); });
  }

 private:
  std::shared_ptr<Monitor> monitor_;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
  int gpu_ = 0;
};

cudaStream_t create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  return stream;
}

class CudaStream final : public Stream {
 public:
  explicit CudaStream(const std::shared_ptr<Monitor>& monitor)
      : monitor_(monitor), stream_(create_stream()), host_calls_(handle(), monitor) {}

  ~CudaStream() override {
    try {
      synchronize();
    } catch (const std::exception&) {
      // The monitor keeps the failure for whoever waits next.
    }
  }

  cudaStream_t handle() const { return stream_.get(); }

  void record(Event& event) override {
    check(cudaEventRecord(dynamic_cast<CudaEvent&>(event).handle(), handle()), "record an event");
  }

  void wait(Event& event) override {
    check(cudaStreamWaitEvent(handle(), dynamic_cast<CudaEvent&>(event).handle(), 0),
          "queue a wait");
  }

  void copy(void* to, const void* from, std::int64_t bytes) override {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle()), "queue a copy");
  }

  void call(const std::function<void()>& work) override { host_calls_.enqueue(work); }

  void synchronize() override {
    monitor_->await("the GPU", [this] { return has_ended(cudaStreamQuery(handle())); });
  }

 private:
  std::shared_ptr<Monitor> monitor_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  HostCalls host_calls_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(const std::shared_ptr<Monitor>& monitor) {
  return std::make_unique<CudaStream>(monitor);
}

std::unique_ptr<Event> make_event(const std::shared_ptr<Monitor>& monitor) {
  return std::make_unique<CudaEvent>(monitor);
}

cudaStream_t handle_of(Stream& stream) { return dynamic_cast<CudaStream&>(stream).handle(); }

}  // namespace sennit::cuda

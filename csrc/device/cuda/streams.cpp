#include "device/cuda/streams.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <utility>
#include <variant>

#include "device/cuda/host_calls.h"

namespace sennit::cuda {
namespace {

using EventHandle = Owned<cudaEvent_t, cudaEventDestroy>;

bool has_ended(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "run the GPU's work");
  return true;
}

EventHandle create_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return EventHandle(event);
}

cudaStream_t create_stream(Use use) {
  int least = 0, greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "tell its priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     use == Use::transfers ? greatest : least),
        "make a stream");
  return stream;
}

/// An event's records and waits are a sequence, since a wait sees the latest record before it.
struct EventState : Sequence {
  bool reached() const { return issued >= recorded && has_ended(cudaEventQuery(handle.get())); }

  EventHandle handle = create_event();
  std::int64_t recorded = 0;  ///< the length of the sequence up to its latest record
};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(std::shared_ptr<Feeder> feeder) : feeder_(std::move(feeder)) {}

  /// The watchdog's threads ask too. They may not poll the monitor, and would open the first GPU.
  bool reached() override {
    const Monitor::Lock lock = feeder_->monitor->lock();
    check(cudaSetDevice(feeder_->gpu), "select the GPU");
    const bool ended = state->reached();
    if (const auto failure = feeder_->monitor->failure()) std::rethrow_exception(failure);
    return ended;
  }

  void synchronize() override {
    feeder_->monitor->await("the GPU", [this] { return state->reached(); });
  }

  const std::shared_ptr<EventState> state = std::make_shared<EventState>();

 private:
  std::shared_ptr<Feeder> feeder_;
};

/// Bounds the commands in a stream's queue, by an event after each batch of them. A command takes a
/// few of the queue's entries, of which there are about a thousand.
class QueueDepth {
 public:
  bool has_space() const { return issued_ < (passed_ + kBatches) * kBatch; }

  void measure() {
    if (has_space()) return;
    const std::int64_t batches = issued_ / kBatch;
    while (passed_ < batches && has_ended(cudaEventQuery(ends_[passed_ % kBatches].get()))) {
      ++passed_;
    }
  }

  void count(cudaStream_t stream) {
    if (++issued_ % kBatch != 0) return;
    EventHandle& end = ends_[(issued_ / kBatch - 1) % kBatches];
    if (!end) end = create_event();
    check(cudaEventRecord(end.get(), stream), "record an event");
  }

 private:
  static constexpr std::int64_t kBatch = 64, kBatches = 4;

  std::array<EventHandle, kBatches> ends_;
  std::int64_t issued_ = 0;
  std::int64_t passed_ = 0;  ///< the batches that are known to have ended
};

struct Command {
  struct Record {
    cudaEvent_t event;
  };
  struct Wait {
    cudaEvent_t event;
  };
  struct Copy {
    void* to;
    const void* from;
    std::int64_t bytes;
  };

  std::variant<Record, Wait, Copy, const std::function<void()>*, const Issue*> action;
  /// If there is one, `turn` of its commands are issued first. Those were enqueued earlier, so the
  /// oldest command of all never waits for its turn.
  std::shared_ptr<Sequence> sequence;
  std::int64_t turn = 0;
  /// The host reads what the stream's earlier commands have written, so they have to end first.
  bool needs_idle_stream = false;
  const char* label = nullptr;
};

class NvtxRange {
 public:
  explicit NvtxRange(const char* label) : is_open_(label != nullptr) {
    if (is_open_) nvtxRangePushA(label);
  }
  ~NvtxRange() {
    if (is_open_) nvtxRangePop();
  }

 private:
  bool is_open_;
};

class CudaStream final : public Stream, Feeder::Backlog {
 public:
  CudaStream(const std::shared_ptr<Feeder>& feeder, Use use)
      : feeder_(feeder),
        monitor_(*feeder->monitor),
        stream_(create_stream(use)),
        host_calls_(stream_.get(), feeder->monitor) {}

  ~CudaStream() override {
    try {
      synchronize();
    } catch (const std::exception&) {
      // The monitor keeps the failure for whoever waits next.
    }
    const Monitor::Lock lock = monitor_.lock();
    feeder_->forget(*this);
  }

  void record(Event& event) override {
    const Monitor::Lock lock = monitor_.lock();
    const std::shared_ptr<EventState>& state = dynamic_cast<CudaEvent&>(event).state;
    state->recorded = state->enqueued + 1;
    submit({Command::Record{state->handle.get()}, state, state->enqueued});
  }

  void wait(Event& event) override {
    const Monitor::Lock lock = monitor_.lock();
    const std::shared_ptr<EventState>& state = dynamic_cast<CudaEvent&>(event).state;
    submit({Command::Wait{state->handle.get()}, state, state->recorded});
  }

  void copy(void* to, const void* from, std::int64_t bytes) override {
    const Monitor::Lock lock = monitor_.lock();
    if (bytes > 0) submit({Command::Copy{to, from, bytes}});
  }

  void call(const std::function<void()>& work) override {
    const Monitor::Lock lock = monitor_.lock();
    submit({&work});
  }

  void launch(const Issue& issue, Use use) {
    const Monitor::Lock lock = monitor_.lock();
    if (use == Use::kernels) return submit({&issue});
    submit({&issue, feeder_->transfers, feeder_->transfers->enqueued});
  }

  void launch_when_idle(const Issue& transfer) {
    const Monitor::Lock lock = monitor_.lock();
    submit({&transfer, feeder_->transfers, feeder_->transfers->enqueued, true});
  }

  void synchronize() override {
    monitor_.await("the GPU", [this] { return empty() && is_idle(); });
  }

  const char* label = nullptr;  ///< of what is being enqueued

 private:
  void submit(Command command) {
    if (monitor_.failure()) return;
    command.label = label;
    if (command.sequence) ++command.sequence->enqueued;
    if (empty()) {
      depth_.measure();
      if (may_issue(command)) return issue(command);
      feeder_->add(*this);
    }
    backlog_.push_back(std::move(command));
  }

  bool is_idle() const { return has_ended(cudaStreamQuery(stream_.get())); }

  bool may_issue(const Command& command) const {
    return depth_.has_space() && (!command.sequence || command.sequence->issued >= command.turn) &&
           (!command.needs_idle_stream || is_idle());
  }

  void issue(const Command& command) {
    const NvtxRange range(command.label);
    try {
      std::visit([&](const auto& action) { issue(action); }, command.action);
      depth_.count(stream_.get());
    } catch (...) {
      monitor_.report(std::current_exception());  // what follows would wait for it in vain
      throw;
    }
    if (command.sequence) ++command.sequence->issued;
  }

  void issue(Command::Record record) {
    check(cudaEventRecord(record.event, stream_.get()), "record an event");
  }
  void issue(Command::Wait wait) {
    check(cudaStreamWaitEvent(stream_.get(), wait.event, 0), "queue a wait");
  }
  void issue(const Command::Copy& copy) {
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream_.get()),
          "queue a copy");
  }
  void issue(const std::function<void()>* work) { host_calls_.enqueue(*work); }
  void issue(const Issue* work) { (*work)(stream_.get()); }

  void measure_space() override { depth_.measure(); }
  bool empty() const override { return next_ == std::ssize(backlog_); }
  bool is_urgent() const override { return !empty() && backlog_[next_].needs_idle_stream; }

  bool feed() override {
    const std::int64_t first = next_;
    for (; !empty() && may_issue(backlog_[next_]); ++next_) issue(backlog_[next_]);
    if (next_ == first) return false;
    // The vector keeps its capacity, so after the first steps nothing is allocated.
    if (2 * next_ >= std::ssize(backlog_)) {
      backlog_.erase(backlog_.begin(), backlog_.begin() + std::exchange(next_, 0));
    }
    return true;
  }

  std::shared_ptr<Feeder> feeder_;
  Monitor& monitor_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  HostCalls host_calls_;
  QueueDepth depth_;
  std::vector<Command> backlog_;
  std::int64_t next_ = 0;  ///< the first of `backlog_` that has not been issued
};

class IssuedOperation final : public Operation {
 public:
  IssuedOperation(Issue issue, Use use) : issue_(std::move(issue)), use_(use) {}

  void enqueue(Stream& stream) override { dynamic_cast<CudaStream&>(stream).launch(issue_, use_); }

 private:
  Issue issue_;
  Use use_;
};

class DeferredTransfer final : public Operation {
 public:
  DeferredTransfer(Issue fetch, Issue issue) : fetch_(std::move(fetch)), issue_(std::move(issue)) {}

  void enqueue(Stream& stream) override {
    auto& own = dynamic_cast<CudaStream&>(stream);
    own.launch(fetch_, Use::kernels);
    own.launch_when_idle(issue_);
  }

 private:
  Issue fetch_, issue_;
};

class LabelledOperation final : public Operation {
 public:
  LabelledOperation(std::unique_ptr<Operation> operation, std::string label)
      : operation_(std::move(operation)), label_(std::move(label)) {}

  /// If this throws the device has failed, and the label that is left behind is never read.
  void enqueue(Stream& stream) override {
    const char*& label = dynamic_cast<CudaStream&>(stream).label;
    label = label_.c_str();
    operation_->enqueue(stream);
    label = nullptr;
  }

 private:
  std::unique_ptr<Operation> operation_;
  std::string label_;
};

}  // namespace

std::unique_ptr<Stream> make_stream(const std::shared_ptr<Feeder>& feeder, Use use) {
  return std::make_unique<CudaStream>(feeder, use);
}

std::unique_ptr<Event> make_event(const std::shared_ptr<Feeder>& feeder) {
  return std::make_unique<CudaEvent>(feeder);
}

std::unique_ptr<Operation> make_operation(Issue issue, Use use) {
  return std::make_unique<IssuedOperation>(std::move(issue), use);
}

std::unique_ptr<Operation> make_deferred_transfer(Issue fetch, Issue issue) {
  return std::make_unique<DeferredTransfer>(std::move(fetch), std::move(issue));
}

std::vector<double> time_on_gpu(std::span<const std::unique_ptr<Operation>> operations,
                                Stream& stream) {
  std::vector<EventHandle> stamps(operations.size() + 1);
  for (EventHandle& stamp : stamps) stamp = create_event(cudaEventDefault);
  std::size_t recorded = 0;
  const Issue record_next = [&](cudaStream_t own) {
    check(cudaEventRecord(stamps[recorded++].get(), own), "record an event");
  };
  IssuedOperation stamp(record_next, Use::kernels);
  stamp.enqueue(stream);
  for (const std::unique_ptr<Operation>& operation : operations) {
    operation->enqueue(stream);
    stamp.enqueue(stream);
  }
  stream.synchronize();
  std::vector<double> seconds;
  for (std::size_t i = 1; i < stamps.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, stamps[i - 1].get(), stamps[i].get()),
          "time a kernel");
    seconds.push_back(milliseconds * 1e-3);
  }
  return seconds;
}

std::unique_ptr<Operation> with_label(std::unique_ptr<Operation> operation, std::string label) {
  return std::make_unique<LabelledOperation>(std::move(operation), std::move(label));
}

}  // namespace sennit::cuda

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

// The device seam. Every call on a stream is asynchronous, and host code never dereferences device
// memory. Work is bound to its addresses once, so that issuing it allocates nothing.
namespace sennit {

/// A point in a stream. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;

  /// Both rethrow the first failure of any of the device's streams.
  virtual bool reached() = 0;
  virtual void synchronize() = 0;
};

class Stream {
 public:
  virtual ~Stream() = default;

  virtual void record(Event& event) = 0;
  /// Later work waits for the event's latest `record`, as of this call.
  virtual void wait(Event& event) = 0;
  /// Between any two tiers.
  virtual void copy(void* to, const void* from, std::int64_t bytes) = 0;
  /// Runs host code, which may block, in stream order. `work` must live until it has run.
  virtual void call(const std::function<void()>& work) = 0;
  virtual void synchronize() = 0;
};

/// A kernel or a transfer, bound to its operands. It must live until it has run.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual void enqueue(Stream& stream) = 0;
};

/// An operation that is host code.
class HostOperation final : public Operation {
 public:
  explicit HostOperation(std::function<void()> work) : work_(std::move(work)) {}
  void enqueue(Stream& stream) override { stream.call(work_); }

 private:
  std::function<void()> work_;
};

/// docs/kernels.md gives each kernel's operands and attributes.
struct KernelCall {
  std::string_view name;
  std::vector<Tensor> inputs, outputs;
  Attributes attributes;
  /// The stream that will run it. Each has a workspace of its own, in which its kernels take turns.
  std::string stream = "compute";
};

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

class Device {
 public:
  virtual ~Device() = default;

  /// One line for the start-up summary.
  virtual std::string description() const = 0;
  /// The bytes that this rank can still allocate.
  virtual std::int64_t available(Tier tier) const = 0;
  /// Page-aligned and zeroed.
  virtual Memory allocate(Tier tier, std::int64_t bytes) = 0;

  virtual std::unique_ptr<Stream> make_stream() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  /// Chooses the kernel, and reserves its stream's workspace. Binding happens while streams are
  /// idle.
  virtual std::unique_ptr<Operation> bind(const KernelCall& call) = 0;

  /// Runs the operations in turn and waits for them. Returns the seconds that each has taken.
  virtual std::vector<double> time(std::span<const std::unique_ptr<Operation>> operations,
                                   Stream& stream) = 0;

  /// The same operation, under a name that a profiler shows, where the device has one.
  virtual std::unique_ptr<Operation> label(std::unique_ptr<Operation> operation,
                                           const std::string& /*text*/) {
    return operation;
  }
};

}  // namespace sennit

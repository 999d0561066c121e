#include "device/cpu/cpu_device.h"

#include "device/cpu/host.h"
#include "device/cpu/streams.h"

namespace sennit::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Options& options)
      : local_ranks_(options.local_ranks), plan_(plan_threads(options, find_cpus())) {}

  std::string description() const override { return fmt::format("CPU, {} threads", plan_.threads); }

  std::int64_t available(Tier /*tier*/) const override { return available_memory() / local_ranks_; }
  Memory allocate(Tier /*tier*/, std::int64_t bytes) override { return map_pages(bytes); }

  std::unique_ptr<Stream> make_stream() override { return streams_.make_stream(); }
  std::unique_ptr<Event> make_event() override { return streams_.make_event(); }

  std::unique_ptr<Operation> bind(const KernelCall& call) override {
    fail("the CPU has no kernel '{}'", call.name);
  }

 private:
  int local_ranks_;
  ThreadPlan plan_;
  Streams streams_;
};

}  // namespace

std::unique_ptr<Device> make_device(const Options& options) {
  return std::make_unique<CpuDevice>(options);
}

}  // namespace sennit::cpu

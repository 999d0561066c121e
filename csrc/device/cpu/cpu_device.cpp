#include "device/cpu/cpu_device.h"

#include <unordered_map>

#include "device/cpu/blas/blas.h"
#include "device/cpu/host.h"
#include "device/cpu/kernel.h"
#include "device/cpu/streams.h"

namespace sennit::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Options& options) : local_ranks_(options.local_ranks) {
    const ThreadPlan plan = plan_threads(options, find_cpus());
    context_ = std::make_shared<Context>(plan.threads, !plan.warning.empty());
    description_ = fmt::format("CPU, {} thread{}, {} kernels, {}", plan.threads,
                               plan.threads == 1 ? "" : "s", simd_target(), blas::library());
    if (!plan.warning.empty()) description_ += "; warning: " + plan.warning;

    for (const auto table :
         {attention_kernels, attention_backward_kernels, elementwise_kernels, linear_kernels,
          loss_kernels, norm_kernels, optimizer_kernels, token_kernels}) {
      for (const Kernel& kernel : table()) kernels_.emplace(kernel.name, kernel);
    }
  }

  std::string description() const override { return description_; }

  std::int64_t available(Tier /*tier*/) const override { return available_memory() / local_ranks_; }
  Memory allocate(Tier /*tier*/, std::int64_t bytes) override { return map_pages(bytes); }

  std::unique_ptr<Stream> make_stream() override { return streams_.make_stream(); }
  std::unique_ptr<Event> make_event() override { return streams_.make_event(); }

  std::unique_ptr<Operation> bind(const KernelCall& call) override {
    const auto found = kernels_.find(call.name);
    if (found == kernels_.end()) fail("internal error: the CPU has no kernel '{}'", call.name);
    const Kernel& kernel = found->second;
    Binding binding(call, *context_);
    Work work = binding.has_bf16() ? kernel.bf16(binding) : kernel.fp32(binding);
    binding.finish();
    return std::make_unique<HostOperation>([context = context_, work = std::move(work)] {
      context->team.lead();
      work(*context);
    });
  }

 private:
  int local_ranks_;
  std::string description_;
  std::shared_ptr<Context> context_;
  std::unordered_map<std::string_view, Kernel> kernels_;
  Streams streams_;
};

}  // namespace

std::unique_ptr<Device> make_device(const Options& options) {
  return std::make_unique<CpuDevice>(options);
}

}  // namespace sennit::cpu

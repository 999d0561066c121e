#include "device/cpu/cpu_device.h"

#include <map>
#include <unordered_map>

#include "core/seconds.h"
#include "device/cpu/blas/blas.h"
#include "device/cpu/host.h"
#include "device/cpu/kernel.h"
#include "device/cpu/streams.h"

namespace sennit::cpu {
namespace {

std::vector<Kernel>& registered_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

/// What bound kernels need, and so keep alive.
struct Resources {
  Resources(int threads, bool oversubscribed) : pool(threads, oversubscribed) {}

  const ThreadPool pool;
  std::map<std::string, Context> contexts;  ///< by stream
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Options& options) : local_ranks_(options.local_ranks) {
    const ThreadPlan plan = plan_threads(options, find_cpus());
    resources_ = std::make_shared<Resources>(plan.threads, !plan.warning.empty());
    description_ = fmt::format("CPU, {} thread{}, {} kernels, {}", plan.threads,
                               plan.threads == 1 ? "" : "s", simd_target(), blas::library());
    if (!plan.warning.empty()) description_ += "; warning: " + plan.warning;

    for (const auto table :
         {attention_kernels, attention_backward_kernels, collective_kernels, convolution_kernels,
          delta_rule_kernels, dispatch_kernels, elementwise_kernels, fp8_kernels,
          grouped_linear_kernels, heads_kernels, linear_kernels, loss_kernels, norm_kernels,
          optimizer_kernels, orthogonalize_kernels, router_kernels, token_kernels}) {
      for (const Kernel& kernel : table()) kernels_.emplace(kernel.name, kernel);
    }
    for (const Kernel& kernel : registered_kernels()) kernels_.emplace(kernel.name, kernel);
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
    Context& context =
        resources_->contexts.try_emplace(call.stream, resources_->pool).first->second;
    Binding binding(call, context);
    Work work = binding.has_bf16() ? kernel.bf16(binding) : kernel.fp32(binding);
    binding.finish();
    return std::make_unique<HostOperation>(
        [resources = resources_, &context, work = std::move(work)] {
          resources->pool.lead();
          work(context);
        });
  }

  std::vector<double> time(std::span<const std::unique_ptr<Operation>> operations,
                           Stream& stream) override {
    using Clock = std::chrono::steady_clock;
    std::vector<Clock::time_point> stamps;
    stamps.reserve(operations.size() + 1);
    const std::function<void()> stamp = [&] { stamps.push_back(Clock::now()); };
    stream.call(stamp);
    for (const std::unique_ptr<Operation>& operation : operations) {
      operation->enqueue(stream);
      stream.call(stamp);
    }
    stream.synchronize();
    std::vector<double> seconds;
    for (std::size_t i = 1; i < stamps.size(); ++i)
      seconds.push_back(to_seconds(stamps[i] - stamps[i - 1]));
    return seconds;
  }

 private:
  int local_ranks_;
  std::string description_;
  std::shared_ptr<Resources> resources_;
  std::unordered_map<std::string_view, Kernel> kernels_;
  Streams streams_;
};

}  // namespace

void register_kernel(const Kernel& kernel) { registered_kernels().push_back(kernel); }

std::unique_ptr<Device> make_device(const Options& options) {
  return std::make_unique<CpuDevice>(options);
}

}  // namespace sennit::cpu

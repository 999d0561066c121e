#include "device/cuda/cuda_device.h"

#include <map>
#include <unordered_map>

#include "core/text.h"
#include "device/cuda/attention.h"
#include "device/cuda/blas.h"
#include "device/cuda/kernel.h"
#include "device/cuda/streams.h"

namespace sennit::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

std::string format_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  return properties;
}

int architecture_of(const cudaDeviceProp& gpu) { return 10 * gpu.major + gpu.minor; }

cudaDeviceProp select(int gpu) {
  const cudaDeviceProp properties = properties_of(gpu);
  if (architecture_of(properties) < kOldestArchitecture) {
    refuse("the {} is sm_{}, and Sennit needs sm_{} (Ampere) or later", properties.name,
           architecture_of(properties), kOldestArchitecture);
  }
  check(cudaSetDevice(gpu), "open the GPU");
  return properties;
}

void require_on_device(const KernelCall& call, const Tensor& operand) {
  if (!operand || operand.size() == 0) return;
  cudaPointerAttributes memory{};
  check(cudaPointerGetAttributes(&memory, operand.data), "tell where an operand lies");
  if (memory.type != cudaMemoryTypeDevice) {
    fail("internal error: the kernel '{}' has an operand in host memory", call.name);
  }
}

/// What the kernels of one device share.
struct Resources {
  Resources(int architecture, const Options& options)
      : blas(architecture), attention(architecture, options) {}

  std::map<std::string, Workspace> workspaces;  ///< by stream
  Blas blas;
  AttentionRouter attention;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Options& options)
      : options_(options),
        gpu_(select(options.gpu)),
        feeder_(std::make_shared<Feeder>(std::make_shared<Monitor>(options), options.gpu)),
        resources_(std::make_shared<Resources>(architecture_of(gpu_), options)) {
    for (const auto table :
         {attention_kernels, bias_kernels, convolution_kernels, delta_rule_kernels,
          delta_rule_backward_kernels, dispatch_kernels, elementwise_kernels, fp8_matmul_kernels,
          grouped_linear_kernels, heads_kernels, linear_kernels, loss_kernels, norm_kernels,
          optimizer_kernels, orthogonalize_kernels, quantize_kernels, router_kernels, sort_kernels,
          token_kernels}) {
      for (const Kernel& kernel : table()) kernels_.emplace(kernel.name, kernel);
    }
  }

  const std::shared_ptr<Feeder>& feeder() const { return feeder_; }

  std::string description() const override {
    std::string text = fmt::format("{} (GPU {}, sm_{}, {}), CUDA {}", gpu_.name, options_.gpu,
                                   architecture_of(gpu_), format_bytes(gpu_.totalGlobalMem),
                                   format_version(CUDART_VERSION));
    if (!options_.transfers.empty()) text += "; " + options_.transfers;
    for (const std::string& choice : resources_->attention.choices()) text += "; " + choice;
    return text;
  }

  std::int64_t available(Tier tier) const override {
    if (tier == Tier::host) return options_.host_bytes;
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "measure the GPU's free memory");
    return static_cast<std::int64_t>(free) / options_.sharers;
  }

  Memory allocate(Tier tier, std::int64_t bytes) override { return cuda::allocate(tier, bytes); }

  std::unique_ptr<Stream> make_stream() override {
    return cuda::make_stream(feeder_, Use::kernels);
  }
  std::unique_ptr<Event> make_event() override { return cuda::make_event(feeder_); }

  std::unique_ptr<Operation> bind(const KernelCall& call) override {
    const auto found = kernels_.find(call.name);
    if (found == kernels_.end()) fail("internal error: CUDA has no kernel '{}'", call.name);
    for (const Tensor& operand : call.inputs) require_on_device(call, operand);
    for (const Tensor& operand : call.outputs) require_on_device(call, operand);
    Workspace& workspace = resources_->workspaces[call.stream];
    Binding binding(call, workspace, resources_->blas, resources_->attention);
    Work work = binding.has_bf16() ? found->second.bf16(binding) : found->second.fp32(binding);
    binding.finish();
    const auto issue = [resources = resources_, &workspace,
                        work = std::move(work)](cudaStream_t stream) {
      work({stream, workspace.data()});
    };
    return make_operation(issue, Use::kernels);
  }

  std::vector<double> time(std::span<const std::unique_ptr<Operation>> operations,
                           Stream& stream) override {
    return time_on_gpu(operations, stream);
  }

  std::unique_ptr<Operation> label(std::unique_ptr<Operation> operation,
                                   const std::string& text) override {
    return with_label(std::move(operation), text);
  }

 private:
  Options options_;
  cudaDeviceProp gpu_;
  std::shared_ptr<Feeder> feeder_;
  std::shared_ptr<Resources> resources_;
  std::unordered_map<std::string_view, Kernel> kernels_;
};

}  // namespace

std::vector<Gpu> find_gpus() {
  int count = 0;  // a failure leaves it unwritten
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) refuse("no NVIDIA driver is installed");
    refuse(
        "the NVIDIA driver is for CUDA {}, and Sennit was built with {}; update the driver, or "
        "build with an older CUDA_HOME",
        format_version(driver), format_version(CUDART_VERSION));
  }
  if (status != cudaSuccess) refuse("CUDA reports: {}", cudaGetErrorString(status));
  std::vector<Gpu> gpus;
  for (int gpu = 0; gpu < count; ++gpu) {
    const cudaDeviceProp properties = properties_of(gpu);
    std::string uuid;
    for (const unsigned char byte : properties.uuid.bytes) uuid += fmt::format("{:02x}", byte);
    gpus.push_back(
        {properties.name, uuid, architecture_of(properties), static_cast<int>(cudnnGetVersion())});
  }
  return gpus;
}

std::unique_ptr<Device> make_device(const Options& options) {
  return std::make_unique<CudaDevice>(options);
}

std::shared_ptr<Monitor> monitor_of(Device& device) {
  return dynamic_cast<CudaDevice&>(device).feeder()->monitor;
}

std::unique_ptr<Stream> make_transfer_stream(Device& device) {
  return make_stream(dynamic_cast<CudaDevice&>(device).feeder(), Use::transfers);
}

}  // namespace sennit::cuda

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "device/cuda/gpu.h"

// All that the CUDA plug-in offers. No CUDA header is needed.
namespace sennit::cuda {

struct Plugin {
  /// Those that this process sees. Refuses, with the reason, if there are none.
  std::vector<Gpu> (*find_gpus)();
  std::unique_ptr<Device> (*make_device)(const Options& options);
  /// A stream of that device, whose kernels get SMs ahead of those of its other streams.
  std::unique_ptr<Stream> (*make_transfer_stream)(Device& device);
  /// NCCL among the members of `host`, which carries their introductions. Each has a GPU of
  /// its own, and the device is idle.
  std::unique_ptr<Communicator> (*connect)(Device& device, Communicator& host,
                                           const NcclOptions& options);
  std::string (*nccl_version)();
};

}  // namespace sennit::cuda

/// The plug-in's one symbol. Its number rises with any change to `Plugin`, or to the device and
/// communicator seams.
extern "C" [[gnu::visibility("default")]] const sennit::cuda::Plugin* sennit_cuda_plugin_4();

#include "comm/nccl/plugin.h"

#include "comm/nccl/nccl_communicator.h"
#include "device/cuda/cuda_device.h"

const sennit::cuda::Plugin* sennit_cuda_plugin_4() {
  using namespace sennit::cuda;
  static constexpr Plugin kPlugin{find_gpus, make_device, make_transfer_stream, connect_nccl,
                                  nccl_version};
  return &kPlugin;
}

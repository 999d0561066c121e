#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "device/device.h"

// Small tools for NVIDIA's C interfaces.
namespace sennit::cuda {

/// Fails with "CUDA could not `action`", and the reason.
void check(cudaError_t status, const char* action);

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

/// Zeroed and page-aligned; host memory is pinned. Allocating and freeing wait for the whole GPU,
/// and so would deadlock against a transfer that waits for a peer: both are for an idle GPU.
Memory allocate(Tier tier, std::int64_t bytes);

/// Device memory that operations take turns in. It grows as they are bound, which may move it.
class Workspace {
 public:
  void reserve(std::int64_t bytes);
  std::byte* data() const { return memory_.get(); }

 private:
  Memory memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace sennit::cuda

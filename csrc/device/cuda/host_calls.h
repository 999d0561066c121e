#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "device/cuda/api.h"
#include "device/cuda/monitor.h"

namespace sennit::cuda {

/// Runs host code in one stream's order. CUDA's callbacks may share a thread, so none may block:
/// ours only wakes a worker, and the stream then waits for a count that the worker raises.
class HostCalls final : Monitor::Watched {
 public:
  HostCalls(cudaStream_t stream, std::shared_ptr<Monitor> monitor);
  /// The stream must be idle, or the device must have failed.
  ~HostCalls() override;

  void enqueue(const std::function<void()>& work);

 private:
  struct Shared;

  void poll() override {}
  void abort() override;

  cudaStream_t stream_;
  std::shared_ptr<Shared> shared_;
  std::uint32_t issued_ = 0;
  std::thread worker_;  ///< started by the first call
};

}  // namespace sennit::cuda

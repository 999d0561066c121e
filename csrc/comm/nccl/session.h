#pragma once

#include <nccl.h>

#include <memory>

#include "comm/communicator.h"
#include "device/cuda/monitor.h"

namespace sennit::cuda {

/// One NCCL communicator, from its start to its end. It is non-blocking, which is what lets the
/// monitor abort it when anything fails.
class Session final : Monitor::Watched {
 public:
  explicit Session(std::shared_ptr<Monitor> monitor);
  ~Session() override;

  /// Called by each of the `size` members of `host`.
  void join(Communicator& host, int self, int size);

  /// Returns once the operation that `call(handle)` starts is in its stream.
  template <class Call>
  void issue(const char* action, const Call& call) {
    if (handle_ == nullptr) std::rethrow_exception(monitor_->failure());
    settle(call(handle_), action);
  }

 private:
  void settle(ncclResult_t result, const char* action);
  ncclResult_t state() const;
  void poll() override;
  void abort() override;

  std::shared_ptr<Monitor> monitor_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace sennit::cuda

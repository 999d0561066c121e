#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/cuda/api.h"
#include "device/cuda/feeder.h"

namespace sennit::cuda {

/// What a stream or an operation is for.
enum class Use : std::uint8_t { kernels, transfers };

/// No call on it waits for the GPU, however much is enqueued. One for transfers has high priority.
std::unique_ptr<Stream> make_stream(const std::shared_ptr<Feeder>& feeder, Use use);
std::unique_ptr<Event> make_event(const std::shared_ptr<Feeder>& feeder);

/// Makes a few calls that queue work in a stream. It runs under the monitor's lock, on any thread.
using Issue = std::function<void(cudaStream_t)>;

/// Transfers are issued in the order in which they are enqueued, whatever their streams.
std::unique_ptr<Operation> make_operation(Issue issue, Use use);

/// A transfer whose arguments lie on the device. `fetch` queues their copy to the host, and `issue`
/// is held back until that has ended. So are the stream's later commands and all later transfers,
/// but not the caller.
std::unique_ptr<Operation> make_deferred_transfer(Issue fetch, Issue issue);

/// By the GPU's own clock, since a call of host code would hold the stream for longer than many
/// kernels take.
std::vector<double> time_on_gpu(std::span<const std::unique_ptr<Operation>> operations,
                                Stream& stream);

/// The same operation, issued within an NVTX range.
std::unique_ptr<Operation> with_label(std::unique_ptr<Operation> operation, std::string label);

}  // namespace sennit::cuda

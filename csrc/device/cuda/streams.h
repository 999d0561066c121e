#pragma once

#include <memory>

#include "device/cuda/api.h"
#include "device/cuda/monitor.h"

namespace sennit::cuda {

std::unique_ptr<Stream> make_stream(const std::shared_ptr<Monitor>& monitor);
std::unique_ptr<Event> make_event(const std::shared_ptr<Monitor>& monitor);

cudaStream_t handle_of(Stream& stream);

}  // namespace sennit::cuda

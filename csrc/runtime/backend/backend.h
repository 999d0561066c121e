#pragma once

#include <functional>
#include <memory>
#include <span>

#include "comm/world.h"
#include "config/config.h"
#include "device/device.h"
#include "program/layout.h"

namespace sennit {

/// A device, what it asks of the compiler, and the transport for its memory.
struct Backend {
  std::unique_ptr<Device> device;
  Target target;
  /// The host's cores, for offloaded updates. Null where they are the device.
  std::unique_ptr<Device> host;
  /// As `World::connect`.
  std::function<std::unique_ptr<Communicator>(std::span<const int> ranks)> connect;
};

/// Called by every rank, and refuses on all of them or on none.
Backend open_backend(const Config& config, World& world);

}  // namespace sennit

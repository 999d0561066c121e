#pragma once

#include <atomic>
#include <cstdint>

namespace sennit {

/// Counts the pieces of host work that have ended, such as reads and writes, on any thread. It is
/// how the watchdog tells a long save from a hung one.
inline std::atomic<std::uint64_t> host_progress = 0;

}  // namespace sennit

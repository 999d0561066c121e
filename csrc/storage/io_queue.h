#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace sennit {

/// One read or write, which may be done only in part.
struct IoRequest {
  int descriptor = -1;
  bool writes = false;
  std::int64_t offset = 0;
  std::span<std::byte> bytes;
  std::int64_t result = 0;  ///< the bytes done, or minus an errno
};

/// Has many requests under way at once, as a drive needs. One thread at a time uses it.
class IoQueue {
 public:
  static constexpr int kDepth = 32;

  virtual ~IoQueue() = default;

  /// Returns when each of up to `kDepth` requests has its result. It allocates nothing.
  virtual void run(std::span<IoRequest> requests) = 0;
};

/// Throws a FileError where the kernel has no io_uring, or forbids it.
std::unique_ptr<IoQueue> make_uring_queue();
std::unique_ptr<IoQueue> make_thread_queue();

}  // namespace sennit

#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "storage/file.h"
#include "storage/io_queue.h"
#include "storage/page_buffer.h"

namespace sennit {

/// An arena on drives: zeroed, and striped over one preallocated file in each directory. The files
/// have no names, so they vanish however the process ends, and jobs may share a directory.
class Swap {
 public:
  static constexpr std::int64_t kStripeBytes = 512 * kKiB;

  Swap(const std::vector<std::string>& directories, std::int64_t bytes);

  /// What it takes of each of so many directories.
  static std::int64_t file_bytes(std::int64_t bytes, std::int64_t directories);
  /// How it does its I/O, and why if that is not the best way.
  std::string method() const { return method_ + warnings_; }

  /// One thread's way in. Whole pages, to or from aligned memory, move without a copy. Ports that
  /// are in use together must not write to one page. The swap outlives it.
  class Port {
   public:
    explicit Port(Swap& swap);

    /// Transfer every byte, or throw. Neither allocates.
    void read(std::int64_t offset, std::span<std::byte> bytes) { transfer(false, offset, bytes); }
    void write(std::int64_t offset, Bytes bytes);

   private:
    void transfer(bool writes, std::int64_t offset, std::span<std::byte> bytes);
    std::int64_t bounce(bool writes, std::int64_t offset, std::span<std::byte> bytes);
    std::int64_t move_pages(bool writes, std::int64_t offset, std::span<std::byte> pages);

    const Swap& swap_;
    std::unique_ptr<IoQueue> queue_;
    PageBuffer buffer_;
    std::span<std::byte> bounce_;
  };

 private:
  /// The kernel may allow some rings and then no more.
  std::unique_ptr<IoQueue> make_queue();

  std::vector<File> files_;
  bool has_uring_ = true;
  std::string method_ = "io_uring with direct I/O", warnings_;
};

/// The file system in which a directory lies, or would.
struct Volume {
  std::uint64_t id = 0;
  std::int64_t free_bytes = 0;
  bool is_memory = false;
};

Volume volume_of(const std::string& directory);

}  // namespace sennit

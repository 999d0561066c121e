#pragma once

#include "storage/file.h"
#include "storage/page_buffer.h"

namespace sennit {

/// Writes a new file from start to end by direct I/O, from parts of any size and alignment. A long
/// part that lies in its page of memory as it will in its page of the file is not copied.
class PageWriter {
 public:
  /// For less, a write of its own costs more than a copy.
  static constexpr std::int64_t kLeastUncopied = 512 * kKiB;

  explicit PageWriter(const std::string& path);

  std::int64_t size() const { return written_ + gathered_; }
  /// If it throws, `size` falls short of the end of `bytes`.
  void append(Bytes bytes);
  /// Syncs and closes.
  void finish();

 private:
  void gather(Bytes bytes);
  void flush();

  File file_;
  PageBuffer pages_;
  std::span<std::byte> buffer_;
  std::int64_t written_ = 0;  ///< whole pages, until the end
  std::int64_t gathered_ = 0;
};

}  // namespace sennit

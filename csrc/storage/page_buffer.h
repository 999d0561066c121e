#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "storage/file.h"

namespace sennit {

/// Memory that is aligned for direct I/O.
class PageBuffer {
 public:
  /// What it held before is lost.
  std::span<std::byte> take(std::int64_t bytes) {
    pages_.resize(ceil_div(bytes, kDirectAlignment));
    return std::as_writable_bytes(std::span(pages_)).first(bytes);
  }

 private:
  struct alignas(kDirectAlignment) Page {
    std::array<std::byte, kDirectAlignment> bytes;
  };
  std::vector<Page> pages_;
};

}  // namespace sennit

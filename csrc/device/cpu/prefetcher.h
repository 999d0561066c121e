#pragma once

#include <array>
#include <cstdint>

#include "device/matrix.h"

namespace sennit::cpu {

/// Fetches tiles into the second-level cache, a few lines at a time. Their rows are too short and
/// far apart for the processor to foresee, and asking for a whole tile at once would stall it.
class Prefetcher {
 public:
  /// It holds eight tiles, and fetches them in the order in which they were added.
  template <class T>
  Prefetcher& add(const Matrix<T>& tile) {
    constexpr std::int64_t kSize = sizeof(T);
    if (tile.rows <= 0) return *this;
    tiles_.at(count_++) = {reinterpret_cast<const char*>(tile.data), tile.rows, tile.cols * kSize,
                           tile.stride * kSize};
    return *this;
  }

  void fetch(std::int64_t lines) {
    for (; lines > 0 && current_ < count_; --lines) {
      Matrix<const char>& tile = tiles_[current_];
      const char* next = tile.data + done_;
      __builtin_prefetch(next, 0, 2);
      done_ += kLine - reinterpret_cast<std::uintptr_t>(next) % kLine;
      if (done_ < tile.cols) continue;
      done_ = 0;
      tile.data += tile.stride;
      if (--tile.rows == 0) ++current_;
    }
  }

 private:
  static constexpr std::int64_t kLine = 64;

  std::array<Matrix<const char>, 8> tiles_;
  int count_ = 0, current_ = 0;
  std::int64_t done_ = 0;  ///< the bytes of the current row that are fetched
};

}  // namespace sennit::cpu

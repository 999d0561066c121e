#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "storage/checksum.h"
#include "storage/file.h"

// Reading all of a file in constant memory.
namespace sennit {

template <class Work>
void for_each_chunk(const File& file, const Work& work) {
  std::vector<std::byte> buffer(kMiB);
  for (std::int64_t offset = 0, size = file.size(); offset < size; offset += kMiB) {
    const std::span<std::byte> chunk = std::span(buffer).first(std::min(kMiB, size - offset));
    file.read(offset, chunk);
    work(chunk);
  }
}

inline std::uint64_t checksum_of(const File& file, std::uint64_t seed = 0) {
  RunningChecksum running(seed);
  for_each_chunk(file, [&](Bytes chunk) { running.add(chunk); });
  return running.take();
}

}  // namespace sennit

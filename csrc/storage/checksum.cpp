#include "storage/checksum.h"

#include <xxhash.h>

namespace sennit {

static_assert(XXH_VERSION_NUMBER >= 800, "XXH3's values are stable from xxHash 0.8");

std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace sennit

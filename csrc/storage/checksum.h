#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace sennit {

/// The 64-bit XXH3 hash.
std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed = 0);

}  // namespace sennit

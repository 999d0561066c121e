#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "storage/scratch.h"

// A target may refuse its input. Any other exception, a broken `expect` too, is a finding.
namespace sennit::testing {

inline std::string_view text_of(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// Returns the path of a file that holds `contents`.
inline std::string file_with(std::string_view name, std::string_view contents) {
  static const Scratch kScratch;
  put(kScratch / name, contents);
  return kScratch / name;
}

}  // namespace sennit::testing

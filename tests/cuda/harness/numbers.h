#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace harness {

/// Element `index` of an array of fp32 or bf16.
inline float load(const void* array, bool bf16, std::int64_t index) {
  return bf16 ? widen(static_cast<const sennit::BFloat16*>(array)[index])
              : static_cast<const float*>(array)[index];
}

inline void store(void* array, bool bf16, std::int64_t index, double value) {
  if (bf16) {
    static_cast<sennit::BFloat16*>(array)[index] = sennit::narrow(static_cast<float>(value));
  } else {
    static_cast<float*>(array)[index] = static_cast<float>(value);
  }
}

}  // namespace harness

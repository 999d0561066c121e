#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sennit {

/// A tensor whose element type is known.
template <class T>
struct Matrix {
  T* data = nullptr;
  std::int64_t rows = 0, cols = 0, stride = 0;

  SENNIT_PORTABLE explicit operator bool() const { return data != nullptr; }
  SENNIT_PORTABLE T* operator[](std::int64_t row) const { return data + row * stride; }
  SENNIT_PORTABLE std::int64_t size() const { return rows * cols; }

  SENNIT_PORTABLE Matrix block(std::int64_t row, std::int64_t col, std::int64_t height,
                               std::int64_t width) const {
    return {(*this)[row] + col, height, width, stride};
  }
};

}  // namespace sennit

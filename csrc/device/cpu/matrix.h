#pragma once

#include <cstdint>

namespace sennit::cpu {

/// A tensor whose element type is known.
template <class T>
struct Matrix {
  T* data = nullptr;
  std::int64_t rows = 0, cols = 0, stride = 0;

  explicit operator bool() const { return data != nullptr; }
  T* operator[](std::int64_t row) const { return data + row * stride; }
  std::int64_t size() const { return rows * cols; }

  Matrix block(std::int64_t row, std::int64_t col, std::int64_t height, std::int64_t width) const {
    return {(*this)[row] + col, height, width, stride};
  }
};

}  // namespace sennit::cpu

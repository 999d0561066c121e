#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace sennit {

/// Where memory lies. The CPU back end keeps the first two in RAM, in separate arenas.
enum class Tier : std::uint8_t { device, host, nvme };
inline constexpr int kTiers = 3;

/// Every tensor is a row-major matrix: activations are tokens by features.
struct Shape {
  DType dtype = DType::f32;
  std::int64_t rows = 0, cols = 0;

  constexpr std::int64_t size() const { return rows * cols; }
  friend bool operator==(const Shape&, const Shape&) = default;
};

/// A view of memory. Rows lie `stride` elements apart, and what lies between them belongs to
/// others.
struct Tensor : Shape {
  std::int64_t stride = 0;
  void* data = nullptr;

  /// False for an optional operand that was left out.
  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* row(std::int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

}  // namespace sennit

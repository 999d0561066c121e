#pragma once

#include <string>

#include "device/cpu/kernel.h"

// The matmul library. The build takes either onednn.cpp or the Eigen files.
namespace sennit::cpu::blas {

/// A factor of a matmul, as it lies in memory, and whether it is to be read transposed.
template <class T>
struct Factor {
  Matrix<T> stored;
  bool transposed = false;

  std::int64_t rows() const { return transposed ? stored.cols : stored.rows; }
  std::int64_t cols() const { return transposed ? stored.rows : stored.cols; }

  Factor block(std::int64_t row, std::int64_t col, std::int64_t height, std::int64_t width) const {
    return {
        transposed ? stored.block(col, row, width, height) : stored.block(row, col, height, width),
        transposed};
  }
};

/// Such as "oneDNN 2.6.3".
std::string library();

/// `c = a b`, or `c += a b`, on the whole pool, or on the caller alone inside a parallel region.
/// No size is 0.
void multiply(const Factor<float>& a, const Factor<float>& b, const Matrix<float>& c, bool add);

/// Whether `a b` is faster by way of a copy of `b` that is padded and not transposed.
bool prefers_copy(const Factor<float>& a, const Factor<float>& b);

/// Whether `multiply_packed` beats the library on one thread, for factors that come from memory.
bool prefers_packing(const Factor<float>& a, const Factor<float>& b, bool add);

/// Whether the library finds bf16 instructions in the processor, and is allowed to use them.
bool has_bf16_instructions();

/// `c = a b + bias`, or with `add`, `c += a b + bias`, by the processor's bf16 instructions. Empty
/// if it has none, or the library does not use them.
template <class C>
Work bind_bf16(Binding& call, const Factor<BFloat16>& a, const Factor<BFloat16>& b,
               const Matrix<BFloat16>& bias, const Matrix<C>& c, bool add);

}  // namespace sennit::cpu::blas

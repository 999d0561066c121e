#pragma once

#include <cublasLt.h>

#include "device/cuda/kernel.h"

namespace sennit::cuda {

/// A row-major matrix as a factor of a product.
struct Factor {
  Tensor matrix;
  bool transposed = false;
};

/// `result` = `left` `right` + `bias`, or with `accumulate` `result` += `left` `right`.
struct Product {
  Factor left, right;
  Tensor result;
  const void* bias = nullptr;  ///< one row, of the result's type
  bool accumulate = false;
};

/// Products by cuBLASLt, summed in fp32 and never in TF32.
class Blas {
 public:
  explicit Blas(int architecture);

  /// Empty if cuBLASLt has no algorithm for the product, which must not be of size 0.
  Work bind(Binding& call, const Product& product) const;

 private:
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::uint64_t workspace_limit_;
};

}  // namespace sennit::cuda

#include "device/cuda/blas.h"

// cuBLASLt fuses a bias only in column-major order, in which a row-major matrix reads as its own
// transpose. So it is asked for the transposed product: its A is our right factor, and B the left.
namespace sennit::cuda {
namespace {

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Description = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt could not {}: {}", action, cublasLtGetStatusString(status));
}

Layout layout_of(const Tensor& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, matrix.dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F,
                                   matrix.cols, matrix.rows, matrix.stride),
        "describe a matrix");
  return Layout(layout);
}

Description describe(const Product& product) {
  cublasLtMatmulDesc_t handle = nullptr;
  check(cublasLtMatmulDescCreate(&handle, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  Description description(handle);
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check(cublasLtMatmulDescSetAttribute(handle, name, &value, sizeof value), "describe a product");
  };
  const auto operation = [](const Factor& factor) -> std::int32_t {
    return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, operation(product.right));
  set(CUBLASLT_MATMUL_DESC_TRANSB, operation(product.left));
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_BIAS});
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }
  return description;
}

/// Of every row, in bytes. Unless told otherwise, the heuristics assume 256.
std::uint32_t alignment_of(const Tensor& matrix) {
  const auto bits =
      reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.stride * size_of(matrix.dtype) | 256;
  return bits & -bits;
}

Preference prefer(const Product& product, std::uint64_t workspace_limit) {
  cublasLtMatmulPreference_t handle = nullptr;
  check(cublasLtMatmulPreferenceCreate(&handle), "take preferences");
  Preference preference(handle);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(handle, name, &value, sizeof value),
          "take a preference");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit);
  // The other schemes round partial sums to the result's type, or add them in any order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.right.matrix));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.left.matrix));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.result));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.result));
  return preference;
}

struct Plan {
  Description description;
  Layout a, b, d;
  cublasLtMatmulHeuristicResult_t choice{};
};

}  // namespace

Blas::Blas(int architecture) : workspace_limit_(architecture >= 90 ? 32 * kMiB : 4 * kMiB) {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "start");
  handle_.reset(handle);
}

Work Blas::bind(Binding& call, const Product& product) const {
  const auto plan =
      std::make_shared<Plan>(Plan{describe(product), layout_of(product.right.matrix),
                                  layout_of(product.left.matrix), layout_of(product.result)});
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), plan->description.get(), plan->a.get(), plan->b.get(), plan->d.get(),
      plan->d.get(), prefer(product, workspace_limit_).get(), 1, &plan->choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose an algorithm");
  if (found == 0) return {};
  call.reserve(static_cast<std::int64_t>(workspace_limit_));
  return [=, this](const Queue& queue) {
    const float alpha = 1, beta = product.accumulate ? 1 : 0;
    check(cublasLtMatmul(handle_.get(), plan->description.get(), &alpha, product.right.matrix.data,
                         plan->a.get(), product.left.matrix.data, plan->b.get(), &beta,
                         product.result.data, plan->d.get(), product.result.data, plan->d.get(),
                         &plan->choice.algo, queue.workspace, workspace_limit_, queue.stream),
          "queue a product");
  };
}

}  // namespace sennit::cuda

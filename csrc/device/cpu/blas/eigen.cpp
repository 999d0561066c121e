#include <Eigen/Core>

#include "device/cpu/blas/blas.h"

namespace sennit::cpu::blas {

// The two builds of eigen_matmul.cpp. The second exists on x86 alone.
decltype(multiply) multiply_baseline, multiply_avx2;

std::string library() {
  return fmt::format("Eigen {}.{}.{}", EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION,
                     EIGEN_MINOR_VERSION);
}

void multiply(const Factor<float>& a, const Factor<float>& b, const Matrix<float>& c, bool add) {
  expect(!a.transposed || !b.transposed, "at most one factor is transposed");
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return multiply_avx2(a, b, c, add);
  }
#endif
  multiply_baseline(a, b, c, add);
}

bool prefers_copy(const Factor<float>& /*a*/, const Factor<float>& /*b*/) { return false; }

bool prefers_packing(const Factor<float>& a, const Factor<float>& /*b*/, bool /*add*/) {
  constexpr std::int64_t kRowsThatRepay = 192;
  return a.rows() >= kRowsThatRepay;
}

bool has_bf16_instructions() { return false; }

template <class C>
Work bind_bf16(Binding& /*call*/, const Factor<BFloat16>& /*a*/, const Factor<BFloat16>& /*b*/,
               const Matrix<BFloat16>& /*bias*/, const Matrix<C>& /*c*/, bool /*add*/) {
  return {};
}

template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<float>&, bool);
template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<BFloat16>&, bool);

}  // namespace sennit::cpu::blas

#include <Eigen/Core>

#include "device/cpu/blas/blas.h"

namespace sennit::cpu::blas {
namespace {

using View = Eigen::Map<Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>,
                        Eigen::Unaligned, Eigen::OuterStride<>>;

View view(const Matrix<float>& m) { return {m.data, m.rows, m.cols, {m.stride}}; }

}  // namespace

std::string library() {
  return fmt::format("Eigen {}.{}.{}", EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION,
                     EIGEN_MINOR_VERSION);
}

void multiply(const Factor<float>& a, const Factor<float>& b, const Matrix<float>& c, bool add) {
  expect(!a.transposed || !b.transposed, "at most one factor is transposed");
  View result = view(c);
  if (!add) result.setZero();
  if (a.transposed) {
    result.noalias() += view(a.stored).transpose() * view(b.stored);
  } else if (b.transposed) {
    result.noalias() += view(a.stored) * view(b.stored).transpose();
  } else {
    result.noalias() += view(a.stored) * view(b.stored);
  }
}

template <class C>
Work bind_bf16(Binding& /*call*/, const Factor<BFloat16>& /*a*/, const Factor<BFloat16>& /*b*/,
               const Matrix<BFloat16>& /*bias*/, const Matrix<C>& /*c*/) {
  return {};
}

template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<float>&);
template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<BFloat16>&);

}  // namespace sennit::cpu::blas

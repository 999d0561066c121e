#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "core/arithmetic.h"
#include "device/cpu/matrix.h"
#include "device/cpu/team.h"
#include "device/device.h"

// A kernel is a function that reads its operands from a `Binding` and returns the `Work` to do on
// them, and a row in the table at the end of its file.
namespace sennit::cpu {

/// What the kernels of one device share.
class Context {
 public:
  Context(int threads, bool oversubscribed) : team(threads, oversubscribed) {}

  /// Grows the workspace, which may move it.
  void reserve(std::int64_t bytes);

  /// Page-aligned, and holds whatever the last kernel left.
  template <class T = float>
  T* workspace() const {
    return reinterpret_cast<T*>(workspace_.get());
  }

  const Team team;

 private:
  Memory workspace_;
  std::int64_t reserved_ = 0;
};

using Work = std::function<void(const Context&)>;

constexpr std::int64_t kAny = -1;

/// The size that an operand must have.
struct Extent {
  std::int64_t rows = kAny, cols = kAny;
};

template <class T>
Extent like(const Matrix<T>& matrix) {
  return {matrix.rows, matrix.cols};
}

/// Hands a kernel the operands of a call in their order, each checked against the contract.
class Binding {
 public:
  Binding(const KernelCall& call, Context& context) : call_(call), context_(context) {}

  template <class T>
  Matrix<T> input(const char* name, Extent extent = {}) {
    return take<T>(inputs_, name, extent, false);
  }
  template <class T>
  Matrix<T> optional_input(const char* name, Extent extent) {
    return take<T>(inputs_, name, extent, true);
  }
  template <class T>
  Matrix<T> output(const char* name, Extent extent = {}) {
    return take<T>(outputs_, name, extent, false);
  }
  template <class T>
  Matrix<T> optional_output(const char* name, Extent extent) {
    return take<T>(outputs_, name, extent, true);
  }

  /// For the few kernels whose operands differ in type.
  DType next_input_type() const { return peek(inputs_).dtype; }
  DType next_output_type() const { return peek(outputs_).dtype; }

  template <class T = std::int64_t>
  T attribute(std::string_view name) const {
    return call_.attributes.get<T>(name);
  }

  void require(bool holds, const char* what) const;
  /// Checks that the kernel took every operand.
  void finish() const;

  const Team& team() const { return context_.team; }

  template <class T = float>
  void reserve(std::int64_t count) {
    context_.reserve(checked_multiply(count, sizeof(T)));
  }

 private:
  struct Operands {
    std::span<const Tensor> all;
    std::size_t taken = 0;
  };

  template <class T>
  Matrix<T> take(Operands& operands, const char* name, Extent extent, bool optional) {
    constexpr DType kType = std::is_same_v<T, float>      ? DType::f32
                            : std::is_same_v<T, BFloat16> ? DType::bf16
                            : std::is_same_v<T, double>   ? DType::f64
                                                          : DType::i32;
    const Tensor tensor = take(operands, name, kType, extent, optional);
    return {static_cast<T*>(tensor.data), tensor.rows, tensor.cols, tensor.stride};
  }
  Tensor take(Operands& operands, const char* name, DType dtype, Extent extent, bool optional);
  const Tensor& peek(const Operands& operands) const;

  const KernelCall& call_;
  Context& context_;
  Operands inputs_{call_.inputs}, outputs_{call_.outputs};
};

struct Kernel {
  std::string_view name;
  Work (*fp32)(Binding&);
  Work (*bf16)(Binding&);  ///< taken when any operand is bf16
};

/// The best of the compiled SIMD targets that this processor has.
std::string_view simd_target();

/// The tables of the files in kernels/, for that target.
std::span<const Kernel> attention_kernels();
std::span<const Kernel> attention_backward_kernels();
std::span<const Kernel> elementwise_kernels();
std::span<const Kernel> linear_kernels();
std::span<const Kernel> loss_kernels();
std::span<const Kernel> norm_kernels();
std::span<const Kernel> optimizer_kernels();
std::span<const Kernel> token_kernels();

}  // namespace sennit::cpu

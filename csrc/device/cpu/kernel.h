#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "core/arithmetic.h"
#include "device/call_reader.h"
#include "device/cpu/thread_pool.h"

// A kernel is a function that reads its operands from a `Binding` and returns the `Work` to do on
// them, and a row in the table at the end of its file.
namespace sennit::cpu {

/// What the kernels of one stream share.
class Context {
 public:
  explicit Context(const ThreadPool& pool) : pool(pool) {}

  /// Grows the workspace, which may move it.
  void reserve(std::int64_t bytes);

  /// Page-aligned, and holds whatever the last kernel left.
  template <class T = float>
  T* workspace() const {
    return reinterpret_cast<T*>(workspace_.get());
  }

  const ThreadPool& pool;

 private:
  Memory workspace_;
  std::int64_t reserved_ = 0;
};

using Work = std::function<void(const Context&)>;

class Binding : public CallReader {
 public:
  Binding(const KernelCall& call, Context& context) : CallReader(call), context_(context) {}

  const ThreadPool& pool() const { return context_.pool; }

  template <class T = float>
  void reserve(std::int64_t count) {
    context_.reserve(checked_multiply(count, sizeof(T)));
  }

 private:
  Context& context_;
};

struct Kernel {
  std::string_view name;
  Work (*fp32)(Binding&);
  Work (*bf16)(Binding&);  ///< taken when any operand is bf16
};

/// Adds a kernel that no table has, for the devices that are made from now on.
void register_kernel(const Kernel& kernel);

/// The best of the compiled SIMD targets that this processor has.
std::string_view simd_target();

/// The tables of the files in kernels/, for that target.
std::span<const Kernel> attention_kernels();
std::span<const Kernel> attention_backward_kernels();
std::span<const Kernel> collective_kernels();
std::span<const Kernel> convolution_kernels();
std::span<const Kernel> delta_rule_kernels();
std::span<const Kernel> dispatch_kernels();
std::span<const Kernel> elementwise_kernels();
std::span<const Kernel> fp8_kernels();
std::span<const Kernel> grouped_linear_kernels();
std::span<const Kernel> heads_kernels();
std::span<const Kernel> linear_kernels();
std::span<const Kernel> loss_kernels();
std::span<const Kernel> norm_kernels();
std::span<const Kernel> optimizer_kernels();
std::span<const Kernel> orthogonalize_kernels();
std::span<const Kernel> router_kernels();
std::span<const Kernel> token_kernels();

}  // namespace sennit::cpu

#include <omp.h>

#include <array>
#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>

#include "device/cpu/blas/blas.h"

namespace sennit::cpu::blas {
namespace {

using Description = dnnl::memory::desc;
using Type = dnnl::memory::data_type;

bool has(dnnl_cpu_isa_t instructions) {
  return (dnnl_get_effective_cpu_isa() & instructions) == instructions;
}

/// Everything about a bf16 matmul but its addresses.
struct Problem {
  std::int64_t m, n, k;
  dnnl::memory::dims a_strides, b_strides, c_strides;
  bool bias, accumulate, wide_result;
  int threads;

  friend auto operator<=>(const Problem&, const Problem&) = default;
};

dnnl::memory::dims strides_of(const Factor<BFloat16>& factor) {
  const std::int64_t stride = factor.stored.stride;
  return factor.transposed ? dnnl::memory::dims{1, stride} : dnnl::memory::dims{stride, 1};
}

/// A matmul primitive, which serves every call of its problem on one device.
class Primitive {
 public:
  explicit Primitive(const Problem& problem) {
    const Description a({problem.m, problem.k}, Type::bf16, problem.a_strides);
    const Description b({problem.k, problem.n}, Type::bf16, problem.b_strides);
    const Description c({problem.m, problem.n}, problem.wide_result ? Type::f32 : Type::bf16,
                        problem.c_strides);
    const Description bias =
        problem.bias ? Description({1, problem.n}, Type::bf16, dnnl::memory::format_tag::ab)
                     : Description();
    dnnl::post_ops after;
    if (problem.accumulate) after.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);

    // A primitive is laid out for the thread count of the thread that makes it.
    const int own_threads = omp_get_max_threads();
    omp_set_num_threads(problem.threads);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc chosen(engine_, a, b, bias, c, attributes, true);
#else
    const dnnl::matmul::primitive_desc chosen({a, b, bias, c}, attributes, engine_, true);
#endif
    if (chosen && !std::string_view(chosen.impl_info_str()).starts_with("ref")) {
      primitive_ = dnnl::matmul(chosen);
      const std::array descriptions{a, b, bias, c, chosen.scratchpad_desc()};
      for (std::size_t i = 0; i < kRoles.size(); ++i) {
        operands_[i] = dnnl::memory(descriptions[i], engine_, DNNL_MEMORY_NONE);
      }
      scratch_bytes_ = static_cast<std::int64_t>(descriptions.back().get_size());
    }
    omp_set_num_threads(own_threads);
  }

  /// False if oneDNN has nothing but its slow reference code for the problem.
  bool usable() const { return static_cast<bool>(primitive_); }
  std::int64_t scratch_bytes() const { return scratch_bytes_; }

  /// The addresses are in the order of `kRoles`.
  void run(const std::array<void*, 5>& addresses) {
    std::array<dnnl_exec_arg_t, kRoles.size()> arguments{};
    int count = 0;
    for (std::size_t i = 0; i < kRoles.size(); ++i) {
      if (addresses[i] == nullptr) continue;
      operands_[i].set_data_handle(addresses[i]);
      arguments[count++] = {kRoles[i], operands_[i].get()};
    }
    const auto status =
        dnnl_primitive_execute(primitive_.get(), stream_.get(), count, arguments.data());
    if (status != dnnl_success) fail("oneDNN failed with status {}", static_cast<int>(status));
    stream_.wait();
  }

 private:
  static constexpr std::array kRoles{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST,
                                     DNNL_ARG_SCRATCHPAD};

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::matmul primitive_;
  std::array<dnnl::memory, kRoles.size()> operands_;
  std::int64_t scratch_bytes_ = 0;
};

/// Making a primitive takes far longer than binding one, so calls share them while any is bound.
std::shared_ptr<Primitive> find_matmul(const ThreadPool& pool, const Problem& problem) {
  static std::mutex mutex;
  static std::map<std::pair<const ThreadPool*, Problem>, std::weak_ptr<Primitive>> made;
  const std::lock_guard lock(mutex);
  std::weak_ptr<Primitive>& entry = made[{&pool, problem}];
  std::shared_ptr<Primitive> matmul = entry.lock();
  if (!matmul) entry = matmul = std::make_shared<Primitive>(problem);
  return matmul;
}

}  // namespace

bool has_bf16_instructions() { return has(dnnl_cpu_isa_avx512_core_bf16); }

std::string library() {
  const dnnl_version_t& version = *dnnl_version();
  return fmt::format("oneDNN {}.{}.{}{}", version.major, version.minor, version.patch,
                     has_bf16_instructions() ? " with bf16 instructions" : "");
}

void multiply(const Factor<float>& a, const Factor<float>& b, const Matrix<float>& c, bool add) {
  const auto status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', c.rows, c.cols,
                                 a.cols(), 1.0F, a.stored.data, a.stored.stride, b.stored.data,
                                 b.stored.stride, add ? 1.0F : 0.0F, c.data, c.stride);
  if (status != dnnl_success) fail("oneDNN failed with status {}", static_cast<int>(status));
}

// sgemm does not pack the factors of a matmul with a short side. With AVX-512, reading `b` in place
// then costs up to a third more if it is transposed. Otherwise it costs up to twice as much if its
// rows share cache sets.
bool prefers_copy(const Factor<float>& a, const Factor<float>& b) {
  constexpr std::int64_t kShort = 512, kAliasingStride = 256;
  const std::int64_t rows = a.rows(), cols = b.cols();
  if (has(dnnl_cpu_isa_avx512_core)) {
    constexpr std::int64_t kRowsThatRepay = 256;
    return b.transposed && rows >= kRowsThatRepay && rows * cols <= kShort * (rows + cols);
  }
  constexpr std::int64_t kRowsThatRepay = 64;
  return !b.transposed && b.stored.stride % kAliasingStride == 0 && rows >= kRowsThatRepay &&
         (rows <= kShort || cols <= kShort / 2);
}

// With AVX-512, sgemm is usually a tenth faster. But it takes up to three times as long if `b` is
// transposed, and it waits for memory when it adds a short sum to `c`.
bool prefers_packing(const Factor<float>& a, const Factor<float>& b, bool add) {
  if (has(dnnl_cpu_isa_avx512_core)) {
    constexpr std::int64_t kRowsThatRepay = 12, kShortSum = 128;
    return b.transposed ? a.rows() >= kRowsThatRepay : add && a.cols() < kShortSum;
  }
  constexpr std::int64_t kRowsThatRepay = 192;
  return a.rows() >= kRowsThatRepay;
}

template <class C>
Work bind_bf16(Binding& call, const Factor<BFloat16>& a, const Factor<BFloat16>& b,
               const Matrix<BFloat16>& bias, const Matrix<C>& c, bool add) {
  if (!has_bf16_instructions()) return {};
  const auto matmul = find_matmul(call.pool(), {.m = c.rows,
                                                .n = c.cols,
                                                .k = a.cols(),
                                                .a_strides = strides_of(a),
                                                .b_strides = strides_of(b),
                                                .c_strides = {c.stride, 1},
                                                .bias = static_cast<bool>(bias),
                                                .accumulate = add,
                                                .wide_result = std::is_same_v<C, float>,
                                                .threads = call.pool().size()});
  if (!matmul->usable()) return {};
  call.reserve<std::byte>(matmul->scratch_bytes());
  return [=](const Context& context) {
    matmul->run({a.stored.data, b.stored.data, bias.data, c.data, context.workspace()});
  };
}

template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<float>&, bool);
template Work bind_bf16(Binding&, const Factor<BFloat16>&, const Factor<BFloat16>&,
                        const Matrix<BFloat16>&, const Matrix<BFloat16>&, bool);

}  // namespace sennit::cpu::blas

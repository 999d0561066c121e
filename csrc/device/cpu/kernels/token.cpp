// Kernels that look up a table by each token's id or position.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/token.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
Work embedding(Binding& call) {
  const auto ids = call.input<std::int32_t>("ids", {kAny, 1});
  const auto table = call.input<T>("table");
  const auto y = call.output<T>("y", {ids.rows, table.cols});
  const int64_t first_id = call.attribute("first_id");
  return [=](const Context& context) {
    for_rows(context.team, like(y), [&](int64_t row) {
      const int64_t entry = *ids[row] - first_id;
      if (entry >= 0 && entry < table.rows) {
        std::copy_n(table[entry], y.cols, y[row]);
      } else {
        std::fill_n(y[row], y.cols, T{});
      }
    });
  };
}

template <class T>
Work embedding_gradient(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto ids = call.input<std::int32_t>("ids", {dy.rows, 1});
  const auto dtable = call.output<float>("dtable", {kAny, dy.cols});
  const int64_t first_id = call.attribute("first_id");
  const int parts = call.team().parts_for(dy.size());
  return [=](const Context& context) {
    // Each entry has one owner, which adds its rows in order.
    context.team.split(parts, parts, [&](Range /*range*/, int part) {
      for (int64_t row = 0; row < dy.rows; ++row) {
        const int64_t entry = *ids[row] - first_id;
        if (entry < 0 || entry >= dtable.rows || entry % parts != part) continue;
        for_vectors({0, dy.cols}, [to = dtable[entry], from = dy[row]](auto at)
                                      SENNIT_INLINE { at.add(to, at.get(from)); });
      }
    });
  };
}

template <class T>
Work rotary(Binding& call) {
  const auto x = call.input<T>("x");
  const auto positions = call.input<std::int32_t>("positions", {x.rows, 1});
  const auto table = call.input<float>("table");
  const auto y = call.output<T>("y", like(x));
  call.require(table.cols > 0 && table.cols % 2 == 0 && x.cols % table.cols == 0,
               "whole heads of an even size");
  const float direction = call.attribute<bool>("inverse") ? -1 : 1;
  return [=](const Context& context) {
    for (int64_t row = 0; row < x.rows; ++row) {
      if (*positions[row] < 0 || *positions[row] >= table.rows) {
        fail("position {} is outside the rotary table of {} rows", *positions[row], table.rows);
      }
    }
    for_rows(context.team, like(y), [&](int64_t row) {
      const int64_t half = table.cols / 2, width = x.cols;
      const float* angles = table[*positions[row]];
      const T* from = x[row];
      T* to = y[row];
      for_vectors({0, half}, [&](auto at) SENNIT_INLINE {
        const Floats cosine = at.get(angles), sine = at.get(angles + half) * splat(direction);
        for (int64_t head = 0; head < width; head += 2 * half) {
          const Floats a = at.get(from + head), b = at.get(from + head + half);
          at.set(to + head, hn::NegMulAdd(b, sine, a * cosine));
          at.set(to + head + half, hn::MulAdd(a, sine, b * cosine));
        }
      });
    });
  };
}

constexpr Kernel kKernels[] = {
    {"embedding", embedding<float>, embedding<BFloat16>},
    {"embedding_gradient", embedding_gradient<float>, embedding_gradient<BFloat16>},
    {"rotary", rotary<float>, rotary<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> token_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

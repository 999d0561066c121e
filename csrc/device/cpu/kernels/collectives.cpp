// The kernels that do part of a collective's work: a sum of what has arrived, and int8 codes.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/collectives.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/simd-inl.h"
#include "device/operands/collectives.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr hn::Rebind<std::int8_t, decltype(kFloats)> kCodes;
constexpr int64_t kBlock = Int8Block::kElements;

template <class T>
Work sum_segments(Binding& call) {
  const operands::SumSegments<T> op(call);
  return [=](const Context& context) {
    for_elements(context.pool, like(op.sum), [=](int64_t row, auto at) SENNIT_INLINE {
      Floats sum = at.get(op.first[row]);
      for (int64_t i = 0; i < op.segments; ++i) sum += at.get(op.others[i * op.sum.rows + row]);
      at.set(op.sum[row], sum);
    });
  };
}

template <class T>
Work encode_int8(Binding& call) {
  const auto op = operands::Int8Codes<T>::to_encode(call);
  return [=](const Context& context) {
    for_rows(context.pool, {op.blocks, kBlock}, [&](int64_t index) {
      const T* x = op.values_of(index);
      auto largest = hn::Zero(kIntegers);
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        largest = hn::Max(largest, hn::BitCast(kIntegers, hn::Abs(load(x + i))));
      }
      Int8Block& block = op.block(0, index);
      block.scale = Int8Block::scale_for(hn::GetLane(hn::MaxOfLanes(kIntegers, largest)));
      const Floats inverse = splat(1 / block.scale);
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        const Floats scaled = load(x + i) * inverse;
        const auto codes = hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(scaled), scaled));
        hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, block.codes + i);
      }
    });
  };
}

template <class T>
Work decode_int8(Binding& call) {
  const auto op = operands::Int8Codes<T>::to_decode(call);
  return [=](const Context& context) {
    for_rows(context.pool, {op.blocks, kBlock}, [&](int64_t index) {
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        Floats sum = zeros();
        for (int64_t row = 0; row < op.words.rows; ++row) {
          const Int8Block& block = op.block(row, index);
          const auto codes = hn::PromoteTo(kIntegers, hn::LoadU(kCodes, block.codes + i));
          sum += hn::ConvertTo(kFloats, codes) * splat(block.scale);
        }
        store(op.values_of(index) + i, sum);
      }
    });
  };
}

constexpr Kernel kKernels[] = {
    {"sum_segments", sum_segments<float>, sum_segments<BFloat16>},
    {"encode_int8", encode_int8<float>, encode_int8<BFloat16>},
    {"decode_int8", decode_int8<float>, decode_int8<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> collective_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

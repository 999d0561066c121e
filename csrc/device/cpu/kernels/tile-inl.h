// Matmuls of tiles that lie in the cache, where a library's packing would cost more than it saves.
#if defined(SENNIT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SENNIT_TILE_INL_H
#undef SENNIT_TILE_INL_H
#else
#define SENNIT_TILE_INL_H
#endif

#include <utility>

#include "device/cpu/kernels/simd-inl.h"
#include "device/cpu/prefetcher.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {

/// A matmul is computed in strips two vectors wide, as many rows at a time as fit in registers.
constexpr int64_t kStrip = 2 * kLanes;
constexpr int kStripRows = HWY_TARGET == HWY_AVX2 ? 6 : 8;

/// The left factor of a matmul. It is read an element at a time, so either orientation will do.
struct Scalars {
  const float* data;
  int64_t row_stride, col_stride;
};

HWY_INLINE Scalars as_is(const Matrix<float>& m) { return {m.data, m.stride, 1}; }
HWY_INLINE Scalars transposed(const Matrix<float>& m) { return {m.data, 1, m.stride}; }

/// A row stride of an odd number of cache lines, so that a column spreads over the whole cache.
constexpr int64_t padded(int64_t cols) { return round_up(cols, 2 * kCacheLine) + kCacheLine; }

/// How a matmul's sums enter its result: in its place, in its place times one scale, added to it,
/// or added to it after each of its columns is scaled.
enum class Into : std::uint8_t { set, set_scaled, add, rescale };

/// What a lane of a factor holds: one number, or two in bf16 that are neighbours in a dot product.
enum class Lane : std::uint8_t { single, pair };

template <Lane kLane>
HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kLane == Lane::pair) {
    // The intrinsic would need a SIMD target of its own, and so one more copy of every kernel.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#else
  static_assert(kLane == Lane::single);
#endif
  return hn::MulAdd(a, b, sum);
}

/// One strip of `kRows` rows, whose sums stay in registers.
template <Into kInto, Lane kLane, int kRows>
HWY_INLINE void multiply_rows(Scalars a, Matrix<float> b, const Matrix<float> c,
                              const float* scales) {
  Floats left[kRows], right[kRows];
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
    left[i] = right[i] = zeros();
    if (kInto == Into::rescale || kInto == Into::set_scaled) continue;  // those are in the cache
    __builtin_prefetch(c[i]);
    __builtin_prefetch(c[i] + kStrip - 1);
  }
#pragma GCC unroll 2
  for (; b.rows > 0; --b.rows, a.data += a.col_stride, b.data += b.stride) {
    const Floats b_left = load(b.data), b_right = load(b.data + kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      const Floats scalar = splat(a.data[i * a.row_stride]);
      left[i] = multiply_add<kLane>(scalar, b_left, left[i]);
      right[i] = multiply_add<kLane>(scalar, b_right, right[i]);
    }
  }
  const auto finish = [&](float* row, int64_t col, Floats sum) SENNIT_INLINE {
    if (kInto == Into::set_scaled) sum *= splat(*scales);
    if (kInto == Into::add) sum += load(row + col);
    if (kInto == Into::rescale) sum = hn::MulAdd(load(row + col), load(scales + col), sum);
    store(row + col, sum);
  };
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
    finish(c[i], 0, left[i]);
    finish(c[i], kLanes, right[i]);
  }
}

/// Multiplies `a` by one strip `b` into `c`, and fetches `ahead` at a pace that the work hides.
template <Into kInto, Lane kLane = Lane::single, int kRows = kStripRows>
HWY_NOINLINE void multiply_strip(Scalars a, const Matrix<float> b, Matrix<float> c,
                                 Prefetcher& ahead, const float* scales = nullptr) {
  constexpr int64_t kMultipliesPerLine = 1536;
  const int64_t lines = ceil_div(b.rows * kRows * kStrip, kMultipliesPerLine);
  // Fewer than four rows leave the multipliers waiting, so eight go as four and four.
  const int64_t spared = kRows == 6 && c.rows % kRows == 2 ? 8 : 0;
  for (; c.rows >= kRows + spared;
       c.rows -= kRows, c.data = c[kRows], a.data += kRows * a.row_stride) {
    ahead.fetch(lines);
    multiply_rows<kInto, kLane, kRows>(a, b, c, scales);
  }
  if constexpr (kRows > 1) {
    if (c.rows > 0)
      multiply_strip<kInto, kLane, (kRows > 4 ? 4 : kRows / 2)>(a, b, c, ahead, scales);
  }
}

/// The strip of `m` that starts at a column.
HWY_INLINE Matrix<float> strip_of(const Matrix<float>& m, int64_t col) {
  return m.block(0, col, m.rows, kStrip);
}

template <class T>
HWY_INLINE Matrix<T> rows_of(const Matrix<T>& m, Range rows) {
  return m.block(rows.begin, 0, rows.size(), m.cols);
}

/// Transposes the four rows and columns from `from` on.
HWY_INLINE void transpose_square(const Matrix<float> from, const Matrix<float> to) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) to[i % 4][i / 4] = from[i / 4][i % 4];
#else
  const hn::Full128<float> quad;
  const auto r0 = hn::LoadU(quad, from[0]), r1 = hn::LoadU(quad, from[1]);
  const auto r2 = hn::LoadU(quad, from[2]), r3 = hn::LoadU(quad, from[3]);
  const auto low02 = hn::InterleaveLower(quad, r0, r2), low13 = hn::InterleaveLower(quad, r1, r3);
  const auto top02 = hn::InterleaveUpper(quad, r0, r2), top13 = hn::InterleaveUpper(quad, r1, r3);
  hn::StoreU(hn::InterleaveLower(quad, low02, low13), quad, to[0]);
  hn::StoreU(hn::InterleaveUpper(quad, low02, low13), quad, to[1]);
  hn::StoreU(hn::InterleaveLower(quad, top02, top13), quad, to[2]);
  hn::StoreU(hn::InterleaveUpper(quad, top02, top13), quad, to[3]);
#endif
}

/// Sets `to` to the transpose of `from`, and to zeros beyond it up to a whole strip.
inline void transpose(const Matrix<float> from, const Matrix<float> to) {
  // Rows whose stride is a power of two share cache sets, which hold about this many.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t rows = from.rows / kRowsAtOnce * kRowsAtOnce, cols = from.cols / 4 * 4;
  for (int64_t i = 0; i < rows; i += kRowsAtOnce) {
    for (int64_t j = 0; j < cols; j += 4) {
      transpose_square(from.block(i, j, 4, 4), to.block(j, i, 4, 4));
      transpose_square(from.block(i + 4, j, 4, 4), to.block(j, i + 4, 4, 4));
    }
  }
  const int64_t width = round_up(from.rows, kStrip);
  for (int64_t j = rows == width ? cols : 0; j < from.cols; ++j) {
    for (int64_t i = j < cols ? rows : 0; i < width; ++i) to[j][i] = i < from.rows ? from[i][j] : 0;
  }
}

/// Sets the corner of `to` that `from` covers to `scale` times that.
template <class From, class To>
void copy_tile(const Matrix<From> from, const Matrix<To> to, float scale = 1) {
  for (int64_t row = 0; row < from.rows; ++row) {
    for_vectors({0, from.cols},
                [&](auto at) SENNIT_INLINE { at.set(to[row], at.get(from[row]) * splat(scale)); });
  }
}

/// Copies `from` to `spare` in fp32, with zeros beyond it up to a whole strip.
template <class T>
Matrix<float> pack(const Matrix<T> from, const Matrix<float> spare) {
  for (int64_t row = 0; row < from.rows; ++row) {
    if (from.cols % kStrip != 0) store(spare[row] + round_up(from.cols, kStrip) - kLanes, zeros());
    for_vectors({0, from.cols},
                [&](auto at) SENNIT_INLINE { store(spare[row] + at.first, at.get(from[row])); });
  }
  return spare.block(0, 0, from.rows, from.cols);
}

/// Deals out one thread's part of the workspace.
class Scratch {
 public:
  explicit Scratch(float* start) : next_(start) {}

  static constexpr int64_t size(int64_t rows, int64_t cols) { return rows * padded(cols); }

  Matrix<float> take(int64_t rows, int64_t cols) {
    return {std::exchange(next_, next_ + size(rows, cols)), rows, cols, padded(cols)};
  }

 private:
  float* next_;
};

}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

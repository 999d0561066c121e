// Makes the FP8 codes of a matrix and of its transpose. A block of threads takes a tile into shared
// memory from a source, which reads the values or works them out, and encodes its rows and its
// columns from there. So a norm's or an activation's result need never be stored in bf16.
//
// The int8 codes that cross between nodes are made here too, by a warp for each block.
#include "device/cuda/kernels/activations.cuh"
#include "device/operands/collectives.h"
#include "device/operands/fp8.h"

namespace sennit::cuda {
namespace {

using operands::Quantized;
using operands::ScaledCodes;

constexpr int N = kPack<BFloat16>;
using At = Pack<N>;

/// A thread encodes this many neighbours of a line, and so a warp a whole line of a tile.
constexpr int kCodes = kFp8Tile / kWarp;

struct Stored {
  __device__ Floats<N> operator()(At at) const { return at.get(x); }

  Matrix<BFloat16> x;
};

template <Activation kFunction>
struct Activated {
  __device__ Floats<N> operator()(At at) const {
    const auto xs = at.get(x), gates = at.get_or(gate, 1);
    return at.map([&](int i) { return activate<kFunction>(xs[i]).value * gates[i]; });
  }

  Matrix<BFloat16> x, gate;
};

/// The gradients of `x` and of `gate`, side by side.
template <Activation kFunction>
struct ActivationGradients {
  __device__ Floats<N> operator()(At at) const {
    const bool of_gate = at.col >= x.cols;
    if (of_gate) at.col -= x.cols;
    const auto dys = at.get(dy), xs = at.get(x);
    const auto gates = at.get_or(of_gate ? Matrix<BFloat16>{} : gate, 1);
    return at.map([&](int i) {
      const Tangent f = activate<kFunction>(xs[i]);
      return dys[i] * gates[i] * (of_gate ? f.value : f.derivative);
    });
  }

  Matrix<BFloat16> dy, x, gate;
};

struct Normalized {
  __device__ Floats<N> operator()(At at) const {
    const float mean = statistics[at.row][0], scale = statistics[at.row][1];
    const auto xs = at.get(x);
    at.row = 0;
    const auto gains = at.get(gain), biases = at.get_or(bias, 0);
    return at.map([&](int i) { return fmaf((xs[i] - mean) * scale, gains[i], biases[i]); });
  }

  Matrix<BFloat16> x, gain, bias;
  Matrix<float> statistics;
};

struct Greater {
  __device__ unsigned operator()(unsigned a, unsigned b) const { return a > b ? a : b; }
};

/// The corner of the block's tile.
struct Corner {
  __device__ explicit Corner(const Quantized& to) {
    const int64_t across = (to.cols + kFp8Tile - 1) / kFp8Tile;
    top = blockIdx.x / across * kFp8Tile;
    left = blockIdx.x % across * kFp8Tile;
  }

  int64_t top, left;
};

/// Calls `keep(row, col, value)` for the thread's elements of the tile, each rounded to bf16 as if
/// it had been stored, and 0 outside the matrix. Returns the largest of their magnitudes.
template <class Source, class Keep>
__device__ unsigned read_tile(const Source& source, const Quantized& to, Keep keep) {
  const Corner corner(to);
  unsigned largest = 0;
#pragma unroll 2
  for (int pack = threadIdx.x; pack < kFp8Tile * kFp8Tile / N; pack += kThreads) {
    const int row = pack / (kFp8Tile / N), col = pack % (kFp8Tile / N) * N;
    const bool exists = corner.top + row < to.rows && corner.left + col < to.cols;
    const Floats<N> values =
        exists ? source(At{corner.top + row, corner.left + col, N}) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const BFloat16 value = narrow(values[i]);
      largest = Greater{}(largest, magnitude_bits(widen(value)));
      keep(row, col + i, value);
    }
  }
  return largest;
}

template <class Source>
__global__ void __launch_bounds__(kThreads)
    find_largest(Source source, Quantized to, unsigned* parts) {
  const unsigned largest = join_block(read_tile(source, to, [](int, int, BFloat16) {}), Greater{});
  if (threadIdx.x == 0) parts[blockIdx.x] = largest;
}

/// Leaves the largest of the parts in the first.
__global__ void __launch_bounds__(kThreads) join_largest(unsigned* parts, int64_t count) {
  unsigned largest = 0;
  for (int64_t part = threadIdx.x; part < count; part += kThreads)
    largest = Greater{}(largest, parts[part]);
  largest = join_block(largest, Greater{});
  if (threadIdx.x == 0) parts[0] = largest;
}

/// `value(line, place)` reads the tile, which lies at (`top`, `left`) of `to`. `largest` is the
/// tile's or the matrix's, where a scale has so many elements.
template <class Code, class Value>
__device__ void encode_lines(const ScaledCodes& to, int64_t top, int64_t left, unsigned largest,
                             Value value) {
  const Fp8Block block = to.layout.block;
  const int first = lane_index() * kCodes;
#pragma unroll 1
  for (int line = threadIdx.x / kWarp; line < kFp8Tile; line += kWarps) {
    const auto values = Pack<kCodes>::map([&](int i) { return widen(value(line, first + i)); });
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < kCodes; ++i) own = Greater{}(own, magnitude_bits(values[i]));
    bool leads = line == 0 && first == 0 && (block != Fp8Block::tensor || blockIdx.x == 0);
    if (block == Fp8Block::row_of_128) {
      largest = join_lanes(own, Greater{});
      leads = first == 0 && top + line < to.codes.rows;
    } else if (block == Fp8Block::row_of_32) {
      largest = join_lanes<32 / kCodes>(own, Greater{});
      leads = first % 32 == 0;  // the padding of a tile's scales too, which cuBLASLt reads
    }
    const float scale = scale_for<Code>(largest), factor = 1 / scale;
    if (leads) to.set_scale(top + line, left + first, scale);
    if (top + line >= to.codes.rows || left + first >= to.codes.cols) continue;
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < kCodes; ++i)
      word |= unsigned{Code::nearest(values[i] * factor).bits} << 8 * i;
    *reinterpret_cast<unsigned*>(to.codes[top + line] + left + first) = word;
  }
}

/// `of_all` is the matrix's largest magnitude, if it has one scale.
template <class Code, class Source>
__global__ void __launch_bounds__(kThreads)
    encode_tiles(Source source, Quantized to, const unsigned* of_all) {
  // An odd number of words in a row spreads a column over the banks.
  __shared__ BFloat16 tile[kFp8Tile][kFp8Tile + 2];
  unsigned largest =
      read_tile(source, to, [&](int row, int col, BFloat16 value) { tile[row][col] = value; });
  largest = join_block(largest, Greater{});  // whose barrier also completes the tile
  if (of_all != nullptr) largest = *of_all;
  const Corner corner(to);
  if (to.plain) {
    encode_lines<Code>(to.plain, corner.top, corner.left, largest,
                       [&](int line, int place) { return tile[line][place]; });
  }
  if (to.transposed) {
    encode_lines<Code>(to.transposed, corner.left, corner.top, largest,
                       [&](int line, int place) { return tile[place][line]; });
  }
}

template <class Code, class Source>
Work encode_as(Binding& call, const Source& source, const Quantized& to) {
  for (const ScaledCodes* each : {&to.plain, &to.transposed}) {
    const auto bits = reinterpret_cast<std::uintptr_t>(each->codes.data) | each->codes.stride;
    call.require(bits % kCodes == 0, "rows of codes that are aligned");
  }
  const int64_t tiles = ceil_div(to.rows, kFp8Tile) * ceil_div(to.cols, kFp8Tile);
  call.reserve(tiles * sizeof(unsigned));
  return [=](const Queue& queue) {
    auto* parts =
        to.block == Fp8Block::tensor ? reinterpret_cast<unsigned*>(queue.workspace) : nullptr;
    if (parts != nullptr) {
      launch(queue, tiles, find_largest<Source>, source, to, parts);
      launch(queue, 1, join_largest, parts, tiles);
    }
    launch(queue, tiles, encode_tiles<Code, Source>, source, to, parts);
  };
}

/// For what may be a gradient.
template <class Source>
Work encode(Binding& call, const Source& source, const Quantized& to) {
  return to.dtype == DType::e4m3 ? encode_as<E4M3>(call, source, to)
                                 : encode_as<E5M2>(call, source, to);
}

Quantized activations_like(Binding& call, const Matrix<BFloat16>& x) {
  const Quantized to(call, like(x));
  call.require(to.dtype == DType::e4m3, "the 'dtype' of activations");
  return to;
}

Work quantize(Binding& call) {
  const auto x = call.input<BFloat16>("x");
  return encode(call, Stored{x}, Quantized(call, like(x)));
}

Work quantize_activation(Binding& call) {
  const auto x = call.input<BFloat16>("x"), gate = call.optional_input<BFloat16>("gate", like(x));
  const Quantized to = activations_like(call, x);
  return operands::with_function(call, [&]<Activation kFunction>() {
    return encode_as<E4M3>(call, Activated<kFunction>{x, gate}, to);
  });
}

Work quantize_activation_backward(Binding& call) {
  const auto dy = call.input<BFloat16>("dy"), x = call.input<BFloat16>("x", like(dy));
  const auto gate = call.optional_input<BFloat16>("gate", like(dy));
  call.require(x.cols % N == 0, "whole packs in each half");
  const Quantized to(call, {x.rows, x.cols + gate.cols});
  return operands::with_function(call, [&]<Activation kFunction>() {
    return encode(call, ActivationGradients<kFunction>{dy, x, gate}, to);
  });
}

/// A warp for each row. It leaves `x + residual` in `sum`, and takes the statistics of that.
__global__ void __launch_bounds__(kThreads)
    measure_rows(Matrix<BFloat16> x, Matrix<BFloat16> residual, Matrix<BFloat16> sum,
                 Matrix<float> statistics, float eps, bool centered) {
  const int64_t row = warp_index();  // the rows are a multiple of a block's warps
  const auto mean_of = [&](auto term) {
    float total = 0;
    for (int64_t col = lane_index() * N; col < x.cols; col += kWarp * N)
      total += term(At{row, col, N});
    return join_lanes(total, Plus{}) / static_cast<float>(x.cols);
  };
  const Matrix<BFloat16> normalized = residual ? sum : x;
  const float mean_or_zero = !residual && !centered ? 0 : mean_of([&](At at) {
    if (residual) {
      const auto xs = at.get(x), residuals = at.get(residual);
      at.set(sum, at.map([&](int i) { return xs[i] + residuals[i]; }));
    }
    const auto values = at.get(normalized);
    return centered ? at.sum([&](int i) { return values[i]; }) : 0.0F;
  });
  const float variance = mean_of([&](At at) {
    const auto values = at.get(normalized);
    return at.sum([&](int i) { return (values[i] - mean_or_zero) * (values[i] - mean_or_zero); });
  });
  if (lane_index() != 0) return;
  statistics[row][0] = mean_or_zero;
  statistics[row][1] = 1 / sqrtf(variance + eps);
}

Work quantize_norm(Binding& call) {
  const auto x = call.input<BFloat16>("x"), gain = call.input<BFloat16>("gain", {1, x.cols});
  const auto bias = call.optional_input<BFloat16>("bias", like(gain));
  const auto residual = call.optional_input<BFloat16>("residual", like(x));
  const Quantized to = activations_like(call, x);
  const auto statistics = call.output<float>("statistics", {x.rows, 2});
  const auto sum = call.optional_output<BFloat16>("sum", like(x));
  call.require(!residual == !sum, "a 'residual' and a 'sum' together");
  const auto eps = call.attribute<float>("eps");
  const auto centered = call.attribute<bool>("centered");
  const Work measure = [=](const Queue& queue) {
    launch(queue, x.rows / kWarps, measure_rows, x, residual, sum, statistics, eps, centered);
  };
  return in_turn(
      {measure, encode_as<E4M3>(call, Normalized{residual ? sum : x, gain, bias, statistics}, to)});
}

/// A lane's four codes are one word of its block.
static_assert(Int8Block::kElements == kCodes * kWarp);

template <class T>
__global__ void __launch_bounds__(kThreads) encode_blocks(operands::Int8Codes<T> op) {
  if (warp_index() >= op.blocks) return;
  const Pack<kCodes> at{0, lane_index() * kCodes, kCodes};
  const auto values = at.get(op.values_of(warp_index()));
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < kCodes; ++i) largest = Greater{}(largest, magnitude_bits(values[i]));
  const float scale = Int8Block::scale_for(join_lanes(largest, Greater{})), inverse = 1 / scale;
  unsigned word = 0;
#pragma unroll
  for (int i = 0; i < kCodes; ++i) {
    const int code = scale == scale ? static_cast<int>(rintf(values[i] * inverse)) : 0;
    word |= (static_cast<unsigned>(code) & 0xffU) << 8 * i;
  }
  Int8Block& block = op.block(0, warp_index());
  reinterpret_cast<unsigned*>(block.codes)[lane_index()] = word;
  if (lane_index() == 0) block.scale = scale;
}

template <class T>
Work encode_int8(Binding& call) {
  const auto op = operands::Int8Codes<T>::to_encode(call);
  return
      [=](const Queue& queue) { launch(queue, ceil_div(op.blocks, kWarps), encode_blocks<T>, op); };
}

template <class T>
Work decode_int8(Binding& call) {
  const auto op = operands::Int8Codes<T>::to_decode(call);
  const Packs<kCodes> packs(Extent{op.blocks, Int8Block::kElements});
  return for_packs(packs, [=] __device__(Pack<kCodes> at) {
    Floats<kCodes> sums{};
    for (int64_t row = 0; row < op.words.rows; ++row) {
      const Int8Block& block = op.block(row, at.row);
      const unsigned word = reinterpret_cast<const unsigned*>(block.codes)[at.col / kCodes];
      sums = at.map([&](int i) {
        return sums[i] + static_cast<float>(static_cast<std::int8_t>(word >> 8 * i)) * block.scale;
      });
    }
    at.set(op.values_of(at.row), sums);
  });
}

constexpr Kernel kKernels[] = {
    {"encode_int8", encode_int8<float>, encode_int8<BFloat16>},
    {"decode_int8", decode_int8<float>, decode_int8<BFloat16>},
    {"quantize", quantize, quantize},
    {"quantize_activation", quantize_activation, quantize_activation},
    {"quantize_activation_backward", quantize_activation_backward, quantize_activation_backward},
    {"quantize_norm", quantize_norm, quantize_norm},
};

}  // namespace

std::span<const Kernel> quantize_kernels() { return kKernels; }

}  // namespace sennit::cuda

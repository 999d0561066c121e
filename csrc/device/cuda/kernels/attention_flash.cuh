#pragma once

#include <numbers>

#include "device/cuda/kernels/attention.cuh"
#include "device/cuda/kernels/tensor_core.cuh"

// Attention on tensor cores, after FlashAttention-2 (Dao, 2023): what both passes are made of.
//
// A block owns `kRows` positions of one head, either queries or keys, and keeps their inputs in
// shared memory and their results in registers. It walks over the positions of the other kind that
// they meet, `kStep` at a time, so the scores exist only as one tile [kRows, kStep] in registers.
// Each result has one owner and one order of summation: there are no atomics, and the bits repeat.
//
//     q, k   [positions, kDim]         s   scores, scale q k^T, perhaps capped
//     v, o   [positions, kValueDim]    p   probabilities, the softmax of each query's scores
//     dx     the gradient of x
namespace sennit::cuda {

/// The shapes of one kernel. Narrower heads are padded with zeros as they are loaded.
///
/// More rows make each load from shared memory feed more matmuls, and longer steps need fewer
/// barriers. Both are bounded by a thread's 255 registers and by `kMostSharedBytes`.
template <int kDim_, int kValueDim_, int kRows_, int kStep_>
struct Tiling {
  static constexpr int kDim = kDim_, kValueDim = kValueDim_, kRows = kRows_, kStep = kStep_;
  using Scores = Sums<kRows, kStep>;
};

/// Calls `bind` with the first of the tilings that is wide enough.
template <class First, class... Wider, class Bind>
auto with_tiling(const operands::AttentionSettings& settings, Bind bind) {
  const bool fits = settings.dim <= First::kDim && settings.value_dim <= First::kValueDim;
  if constexpr (sizeof...(Wider) > 0) {
    if (!fits) return with_tiling<Wider...>(settings, bind);
  }
  expect(fits, "attention on tensor cores has a tiling for these heads");
  return bind(First{});
}

/// Returns what launches `kernel`, whose blocks each own `kRows` positions and keep a `Shared`.
template <class Shared, int kRows, class Arguments>
auto flash_launcher(void (*kernel)(Arguments), int sequences, int heads, int length) {
  grant_shared_memory<Shared>(kernel);
  const Grid grid{ceil_div(length, kRows) * sequences * heads, kMmaThreads, sizeof(Shared)};
  return [=](const Queue& queue, const Arguments& arguments) {
    launch(queue, grid, kernel, arguments);
  };
}

enum class Owns : std::uint8_t { queries, keys };

/// What this block owns. Late queries and early keys have the most work, so they start first, and
/// short blocks fill the gaps at the end. Blocks that run together are of one sequence, and so find
/// each other's loads in the cache.
template <Owns kOwns, int kRows>
__device__ BlockPlace place_of_block(const operands::AttentionSettings& settings) {
  constexpr bool kQueries = kOwns == Owns::queries;
  const unsigned heads = kQueries ? settings.heads : settings.heads / settings.group;
  const unsigned tiles = ((kQueries ? settings.length : settings.key_length) + kRows - 1) / kRows;
  const unsigned turn = blockIdx.x / heads % tiles;
  return {static_cast<int>(blockIdx.x / heads / tiles), static_cast<int>(blockIdx.x % heads),
          static_cast<int>(kQueries ? tiles - 1 - turn : turn) * kRows};
}

/// The whole mask, as the span of positions that each of a block's rows meets. As the bounds never
/// fall, the first and the last of some rows tell what any of them meets, and what all of them do.
template <class T>
class Mask {
 public:
  template <Owns kOwns>
  __device__ void find(const operands::AttentionSettings& settings, BlockPlace place) {
    static_assert(T::kRows <= kMmaThreads);
    if (const int row = threadIdx.x; row < T::kRows) {
      spans_[row] = kOwns == Owns::queries
                        ? keys_seen_by(settings, place.sequence, place.first + row)
                        : queries_seeing(settings, place.sequence, place.first + row);
    }
    __syncthreads();  // all threads read the first span and the last
  }

  __device__ Positions met_by_block() const { return {spans_[0].first, spans_[T::kRows - 1].last}; }

  /// Whether this warp's rows meet any of the step from `first` on.
  __device__ bool shows_any(int first) const {
    const Positions any{top().first, bottom().last};
    return any.first <= any.last && any.first < first + T::kStep && first <= any.last;
  }

  /// Calls `hide(i, j)` for each of this lane's hidden scores. Most steps have none in the warp.
  template <class Hide>
  __device__ __forceinline__ void each_hidden(int first, Hide hide) const {
    if (bottom().first <= first && first + T::kStep - 1 <= top().last) return;
    Scores::each([&](int i, int j) {
      if (!spans_[Scores::row(i)].has(first + Scores::col(j))) hide(i, j);
    });
  }

 private:
  using Scores = typename T::Scores;

  __device__ Positions top() const { return spans_[Scores::first_row_of_warp()]; }
  __device__ Positions bottom() const {
    return spans_[Scores::first_row_of_warp() + Scores::kWarpRows - 1];
  }

  Positions spans_[T::kRows];
};

/// The pipeline. It goes `rounds` times over the steps that the mask shows to the block, and while
/// `use(stage, first)` computes with one stage, `fetch(stage, round, first)` fills the other.
/// Whatever was fetched before the walk is whole by the first use.
template <class T, class Stage, class Fetch, class Use>
__device__ __forceinline__ void walk(const Mask<T>& mask, int rounds, Stage (&stages)[2],
                                     Fetch fetch, Use use) {
  constexpr int kNone = -1;
  const Positions span = mask.met_by_block();
  const int start = span.first / T::kStep * T::kStep;
  int current = kNone, next = span.first <= span.last ? start : kNone, round = 0, filling = 0;
  do {
    if (next != kNone) fetch(stages[filling], round, next);
    if (current != kNone && mask.shows_any(current)) use(stages[1 - filling], current);
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is whole, and the other is free
    filling = 1 - filling;
    current = next;
    next += T::kStep;
    if (next > span.last) next = ++round < rounds ? start : kNone;
  } while (current != kNone);
}

template <class T, int kCount>
struct KeysAndValues {
  template <class Operands>
  __device__ void fetch(const Operands& op, BlockPlace place) {
    k.fetch(op.k[place]);
    v.fetch(op.v[place]);
  }

  SharedTile<kCount, T::kDim> k;
  SharedTile<kCount, T::kValueDim> v;
};

constexpr float kLog2E = std::numbers::log2e_v<float>, kLn2 = std::numbers::ln2_v<float>;

/// Turns a dot product into a score. The hardware's exponential is 2^x, so scores are kept in
/// units of ln 2: the score is `unit` times the dot product, or under a soft cap times its `tanh`.
struct Scoring {
  explicit Scoring(const operands::AttentionSettings& settings)
      : is_capped(settings.soft_cap > 0),
        unit(kLog2E * (is_capped ? settings.soft_cap : settings.scale)),
        rate_(is_capped ? 2 * kLog2E * settings.scale / settings.soft_cap : 0) {}

  /// tanh(scale dot / cap). The hardware's own tanh has 11 bits, and the cap multiplies its error.
  __device__ float tanh(float dot) const { return 1 - __fdividef(2, ptx::ex2(rate_ * dot) + 1); }

  bool is_capped;
  float unit;

 private:
  float rate_;
};

}  // namespace sennit::cuda

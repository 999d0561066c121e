// The forward pass on tensor cores: o = softmax(s) v. attention_flash.cuh has the scheme.
#include "device/cuda/kernels/attention_flash.cuh"

namespace sennit::cuda {
namespace {

/// The softmax of rows that arrive a step at a time. A score's weight is 2^(score - `base`), and
/// the sums of weights and of weighted values are divided only at the end. Any base gives the same
/// quotient, so it need only be near enough to the row's largest score that nothing overflows.
template <class T>
class OnlineSoftmax {
 public:
  using Scores = typename T::Scores;
  using Output = Sums<T::kRows, T::kValueDim>;

  /// It starts as if it had met one score, the sink.
  __device__ explicit OnlineSoftmax(float sink) {
    unrolled<kRows>([&](int i) {
      base_[i] = fmaxf(sink, kLowest);
      total_[i] = ptx::ex2(sink - base_[i]) / kLanes;
    });
  }

  /// Turns scores into weights. If a base has to rise for that, what `o` has summed shrinks.
  __device__ __forceinline__ void weigh(Scores& s, Output& o) {
    float highest[kRows];
    bool outgrown = false;
    unrolled<kRows>([&](int i) {
      highest[i] = base_[i];
      unrolled<Scores::kLaneCols>([&](int j) { highest[i] = fmaxf(highest[i], s(i, j)); });
      outgrown |= highest[i] - base_[i] > kHeadroom;
    });
    if (__ballot_sync(kAllLanes, outgrown) != 0) {
      unrolled<kRows>([&](int i) {
        // A row moves for its own sake alone, so that its bits owe nothing to its neighbours.
        const float peak = join_lanes<kLanes>(highest[i], Larger{});
        const float base = peak - base_[i] > kHeadroom ? peak : base_[i];
        const float shrink = ptx::ex2(base_[i] - base);
        base_[i] = base;
        total_[i] *= shrink;
        unrolled<Output::kLaneCols>([&](int j) { o(i, j) *= shrink; });
      });
    }
    Scores::each([&](int i, int j) {
      s(i, j) = ptx::ex2(s(i, j) - base_[i]);
      total_[i] += s(i, j);
    });
    // Left to itself, the compiler sums after dropout, and so copies every weight to keep it.
    unrolled<kRows>([&](int i) { ptx::compute_here(total_[i]); });
  }

  /// Divides `o` by the sums of the weights, and writes each row's log-sum-exp.
  __device__ __forceinline__ void finish(Output& o, const Matrix<float>& statistics) const {
    unrolled<kRows>([&](int i) {
      const float total = join_lanes<kLanes>(total_[i], Plus{}), share = __fdividef(1, total);
      unrolled<Output::kLaneCols>([&](int j) { o(i, j) *= share; });
      if (Scores::col(0) == 0 && Scores::row(i) < statistics.rows) {
        *statistics[Scores::row(i)] = (base_[i] + log2f(total)) * kLn2;
      }
    });
  }

 private:
  static constexpr int kRows = Scores::kLaneRows, kLanes = Scores::kLanesInRow;
  /// Weights may reach 2^8, so that after a row's first steps its base seldom moves.
  static constexpr float kHeadroom = 8;

  float base_[kRows];
  float total_[kRows];  ///< of this lane's columns alone
};

struct FlashForward : ForwardOperands<BFloat16> {
  const RowsDone* done;
  Scoring scoring{settings};
};

template <class T>
struct ForwardMemory {
  SharedTile<T::kRows, T::kDim> q;
  KeysAndValues<T, T::kStep> stages[2];
  Mask<T> mask;
  random::Key dropout_keys[T::kRows];
};

template <class T>
__global__ void __launch_bounds__(kMmaThreads, 1) flash_forward(FlashForward op) {
  using Scores = typename T::Scores;
  const operands::AttentionSettings& settings = op.settings;
  auto& shared = shared_memory<ForwardMemory<T>>();
  const BlockPlace own = place_of_block<Owns::queries, T::kRows>(settings);
  const int end = own.first + T::kRows < settings.length ? own.first + T::kRows : settings.length;
  if (op.done != nullptr && int64_t{own.sequence} * settings.length + end <= op.done->queries)
    return;
  const int kv_head = own.head / settings.group;

  shared.q.fetch(op.q[own]);
  if (const int row = threadIdx.x; row < T::kRows && settings.dropout.drops()) {
    shared.dropout_keys[row] = settings.dropout_key(own.sequence, own.head, own.first + row);
  }
  shared.mask.template find<Owns::queries>(settings, own);

  Sums<T::kRows, T::kValueDim> o{};
  OnlineSoftmax<T> softmax(kLog2E * op.sink(own.head));
  const auto fetch = [&](auto& keys, int, int first_key) {
    keys.fetch(op, {own.sequence, kv_head, first_key});
  };
  walk(shared.mask, 1, shared.stages, fetch, [&](const auto& keys, int first_key) {
    Scores s = dots(shared.q, keys.k);
    if (op.scoring.is_capped) {
      Scores::each([&](int i, int j) { s(i, j) = op.scoring.tanh(s(i, j)); });
    }
    Scores::each([&](int i, int j) { s(i, j) *= op.scoring.unit; });
    shared.mask.each_hidden(first_key, [&](int i, int j) { s(i, j) = -INFINITY; });
    softmax.weigh(s, o);
    if (settings.dropout.drops()) {
      Scores::each([&](int i, int j) {
        s(i, j) *= settings.dropout.factor(shared.dropout_keys[s.row(i)], first_key + s.col(j));
      });
    }
    add_weighted(o, s, keys.v);
  });
  softmax.finish(o, op.statistics[own]);
  shared.q.write(o, op.o[own]);
}

}  // namespace

RemainingWork tensor_core_attention(Binding&, const operands::Attention<BFloat16>& op) {
  const operands::AttentionSettings& settings = op.settings;
  const ForwardOperands<BFloat16> forward(op);
  return with_tiling<Tiling<64, 64, 128, 64>, Tiling<128, 128, 128, 32>, Tiling<192, 128, 128, 32>,
                     Tiling<256, 256, 64, 32>>(settings, [&]<class T>(T) -> RemainingWork {
    const auto run = flash_launcher<ForwardMemory<T>, T::kRows>(
        flash_forward<T>, settings.sequences, settings.heads, settings.length);
    return [=](const Queue& queue, const RowsDone* done) { run(queue, {forward, done}); };
  });
}

}  // namespace sennit::cuda

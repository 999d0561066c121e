// The backward pass on tensor cores. attention_flash.cuh has the scheme.
//
//     p  = exp(s - statistics)      dv = p^T do
//     dp = do v^T                   dq = scale ds k
//     ds = p (dp - delta)           dk = scale ds^T q
//
// dq sums over keys, and dk and dv over queries. One kernel for all three would have to add to dq
// with atomics, in no fixed order. So there are two, which each compute s and dp: seven matmuls in
// place of five. The kernel that owns keys computes s^T and dp^T, and so transposes nothing.
#include "device/cuda/kernels/attention_flash.cuh"

namespace sennit::cuda {
namespace {

struct FlashBackward : BackwardOperands<BFloat16> {
  Scoring scoring{settings};
};

/// All that the backward pass reads of `kCount` queries.
template <class T, int kCount>
struct Queries {
  struct alignas(16) Note {
    float statistic, delta;
    random::Key dropout_key;
  };

  __device__ void fetch(const FlashBackward& op, BlockPlace place) {
    const operands::AttentionSettings& settings = op.settings;
    q.fetch(op.q[place]);
    dout.fetch(op.dout[place]);
    if (const int row = threadIdx.x; row < kCount) {
      const BlockPlace query{place.sequence, place.head, place.first + row};
      const bool exists = query.first < settings.length;
      Note& note = notes[row];
      ptx::cp_async_4(&note.statistic, op.statistics[query].data, exists);
      ptx::cp_async_4(&note.delta, op.deltas[query].data, exists);
      if (settings.dropout.drops()) {
        note.dropout_key = settings.dropout_key(query.sequence, query.head, query.first);
      }
    }
  }

  SharedTile<kCount, T::kDim> q;
  SharedTile<kCount, T::kValueDim> dout;
  Note notes[kCount];
};

/// Turns a step's dot products into p, as dropout left it, and its dp into ds. The step starts at
/// position `first`, and the block's rows at `own_first`. Dropout and the cap each have a loop of
/// their own, so that a call without them pays for a branch and no more.
template <Owns kOwns, class T, class Note>
__device__ __forceinline__ void differentiate(const FlashBackward& op, const Mask<T>& mask,
                                              const Note* notes, int own_first, int first,
                                              typename T::Scores& p, typename T::Scores& ds) {
  using Scores = typename T::Scores;
  constexpr bool kRowsAreQueries = kOwns == Owns::queries;
  const auto note = [&](int i, int j) -> const Note& {
    return notes[kRowsAreQueries ? Scores::row(i) : Scores::col(j)];
  };
  const auto key = [&](int i, int j) {
    return kRowsAreQueries ? first + Scores::col(j) : own_first + Scores::row(i);
  };
  static_assert(Scores::kLaneRows * Scores::kLaneCols <= 32);
  const auto bit = [](int i, int j) { return 1U << (i * Scores::kLaneCols + j); };

  const operands::DropoutSite& dropout = op.settings.dropout;
  unsigned kept = 0;
  if (dropout.drops()) {
    Scores::each([&](int i, int j) {
      const float factor = dropout.factor(note(i, j).dropout_key, key(i, j));
      ds(i, j) *= factor;
      if (factor != 0) kept |= bit(i, j);
    });
  }
  Scores::each([&](int i, int j) { ds(i, j) -= note(i, j).delta; });
  if (op.scoring.is_capped) {
    Scores::each([&](int i, int j) {
      p(i, j) = op.scoring.tanh(p(i, j));
      ds(i, j) *= 1 - p(i, j) * p(i, j);
    });
  }
  Scores::each([&](int i, int j) {
    p(i, j) = ptx::ex2(fmaf(p(i, j), op.scoring.unit, -kLog2E * note(i, j).statistic));
    ds(i, j) *= p(i, j);
  });
  if (dropout.drops()) {
    Scores::each([&](int i, int j) { p(i, j) *= kept & bit(i, j) ? dropout.gain : 0; });
  }
  mask.each_hidden(first, [&](int i, int j) { p(i, j) = ds(i, j) = 0; });
}

template <class T>
struct QueryMemory {
  Queries<T, T::kRows> own;
  KeysAndValues<T, T::kStep> stages[2];
  Mask<T> mask;
};

template <class T>
__global__ void __launch_bounds__(kMmaThreads, 1) flash_query_gradients(FlashBackward op) {
  const operands::AttentionSettings& settings = op.settings;
  auto& shared = shared_memory<QueryMemory<T>>();
  const BlockPlace own = place_of_block<Owns::queries, T::kRows>(settings);
  const int kv_head = own.head / settings.group;
  shared.own.fetch(op, own);
  shared.mask.template find<Owns::queries>(settings, own);

  Sums<T::kRows, T::kDim> dq{};
  const auto fetch = [&](auto& keys, int, int first) {
    keys.fetch(op, {own.sequence, kv_head, first});
  };
  walk(shared.mask, 1, shared.stages, fetch, [&](const auto& keys, int first) {
    auto p = dots(shared.own.q, keys.k), ds = dots(shared.own.dout, keys.v);
    differentiate<Owns::queries>(op, shared.mask, shared.own.notes, own.first, first, p, ds);
    add_weighted(dq, ds, keys.k);
  });
  dq.each([&](int i, int j) { dq(i, j) *= settings.scale; });
  shared.own.q.write(dq, op.dq[own]);
}

template <class T>
struct KeyMemory {
  KeysAndValues<T, T::kRows> own;
  Queries<T, T::kStep> stages[2];
  Mask<T> mask;
};

/// It walks once for each query head of its group. Keys that no query sees get zeros.
template <class T, bool kWantsDk, bool kWantsDv>
__global__ void __launch_bounds__(kMmaThreads, 1) flash_key_gradients(FlashBackward op) {
  const operands::AttentionSettings& settings = op.settings;
  auto& shared = shared_memory<KeyMemory<T>>();
  const BlockPlace own = place_of_block<Owns::keys, T::kRows>(settings);
  shared.own.fetch(op, own);
  shared.mask.template find<Owns::keys>(settings, own);

  Sums<T::kRows, T::kDim> dk{};
  Sums<T::kRows, T::kValueDim> dv{};
  const auto fetch = [&](auto& queries, int member, int first) {
    queries.fetch(op, {own.sequence, own.head * settings.group + member, first});
  };
  walk(shared.mask, settings.group, shared.stages, fetch, [&](const auto& queries, int first) {
    typename T::Scores p = dots(shared.own.k, queries.q), ds{};
    if constexpr (kWantsDk) ds = dots(shared.own.v, queries.dout);
    differentiate<Owns::keys>(op, shared.mask, queries.notes, own.first, first, p, ds);
    if constexpr (kWantsDv) add_weighted(dv, p, queries.dout);
    if constexpr (kWantsDk) add_weighted(dk, ds, queries.q);
  });
  if constexpr (kWantsDk) {
    dk.each([&](int i, int j) { dk(i, j) *= settings.scale; });
    shared.own.k.write(dk, op.dk[own]);
  }
  if constexpr (kWantsDv) shared.own.v.write(dv, op.dv[own]);
}

using BackwardLaunch = std::function<void(const Queue&, const FlashBackward&)>;

BackwardLaunch query_pass(const operands::AttentionSettings& settings) {
  return with_tiling<Tiling<64, 64, 128, 32>, Tiling<128, 128, 64, 64>, Tiling<192, 128, 64, 32>,
                     Tiling<256, 256, 64, 16>>(settings, [&]<class T>(T) -> BackwardLaunch {
    return flash_launcher<QueryMemory<T>, T::kRows>(flash_query_gradients<T>, settings.sequences,
                                                    settings.heads, settings.length);
  });
}

BackwardLaunch key_pass(const operands::AttentionSettings& settings) {
  return with_tiling<Tiling<64, 64, 128, 32>, Tiling<128, 128, 64, 32>, Tiling<192, 128, 64, 32>,
                     Tiling<256, 256, 64, 16>>(settings, [&]<class T>(T) -> BackwardLaunch {
    const auto launcher = [&](void (*kernel)(FlashBackward)) {
      return flash_launcher<KeyMemory<T>, T::kRows>(
          kernel, settings.sequences, settings.heads / settings.group, settings.key_length);
    };
    if constexpr (T::kValueDim < 256) {
      return launcher(flash_key_gradients<T, true, true>);
    } else {
      // dk and dv together would need more registers than a thread has.
      return [dk = launcher(flash_key_gradients<T, true, false>),
              dv = launcher(flash_key_gradients<T, false, true>)](const Queue& queue,
                                                                  const FlashBackward& op) {
        dk(queue, op);
        dv(queue, op);
      };
    }
  });
}

}  // namespace

RemainingWork tensor_core_attention(Binding& call,
                                    const operands::AttentionBackward<BFloat16>& op) {
  const Deltas<BFloat16> deltas(call, op.dout, op.o, op.settings.heads);
  const BackwardLaunch queries = query_pass(op.settings), keys = key_pass(op.settings);
  return [=](const Queue& queue, const RowsDone* done) {
    expect(done == nullptr, "no other kernel shares a backward pass");
    const FlashBackward backward{{op, deltas.find(queue)}};
    keys(queue, backward);
    queries(queue, backward);
  };
}

}  // namespace sennit::cuda

// Attention's forward pass, with a running softmax.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

/// This pass keeps less for each query than the backward one, so more of them share a block of
/// keys.
constexpr int64_t kQueries = 2 * kBlock;

/// One block of queries of one head. Its outputs are summed as columns, so the matmul that adds to
/// them can also rescale them to a new peak, at no cost.
template <class T, Lane kLane>
class ForwardPass {
 public:
  using Keys = PackedKeys<kLane, false>;

  static int64_t scratch_size(const AttentionProblem& p) {
    return Scratch::size(kQueries, std::max(p.dim, p.value_dim)) +
           Scratch::size(p.dim + p.value_dim, kQueries);
  }

  ForwardPass(const AttentionProblem& p, const operands::Attention<T>& op, const QueryTask& task,
              const Keys& keys, Scratch scratch)
      : p_(p),
        queries_(p, task),
        keys_(keys),
        q_(p.query_rows(op.q, task)),
        o_(p.query_rows(op.o, task)),
        statistics_(p.query_rows(op.statistics, task)),
        spare_(scratch.take(kQueries, std::max(p.dim, p.value_dim))),
        q_columns_(scratch.take(p.dim, kQueries)),
        o_columns_(scratch.take(p.value_dim, kQueries)) {
    // A sink is a first score, whose value is 0.
    const float sink = op.sinks ? to_float(op.sinks[0][p.head_number(task)]) * kLog2E : -kInfinity;
    std::fill_n(peaks_, kQueries, std::max(sink, kLowest));
    std::fill_n(sums_, kQueries, sink == -kInfinity ? 0 : 1);
  }

  /// `later` has the rows that the thread's next task begins with.
  void run(Prefetcher later) {
    const Range rows = queries_.rows;
    transpose(pack_across<kLane>(q_, spare_), q_columns_);
    std::fill(o_columns_.data, o_columns_[p_.value_dim], 0.0F);

    later.add(o_);
    for (int64_t block = queries_.keys().begin / kBlock; !queries_.keys_in(block).empty();
         ++block) {
      const Range next = queries_.keys_in(block + 1);
      Prefetcher next_keys;
      next_keys.add(rows_of(keys_.k_across, next)).add(rows_of(keys_.v, lanes_of<kLane>(next)));
      Prefetcher& ahead = next.empty() || Keys::stay_cached(p_) ? later : next_keys;
      attend(queries_.keys_in(block), ahead);
    }

    for (int64_t strip = 0; strip < rows.size(); strip += kStrip) {
      const Floats left = splat(1) / load(sums_ + strip);
      const Floats right = splat(1) / load(sums_ + strip + kLanes);
      update_strip(strip_of(o_columns_, strip), [&](int64_t, int64_t col, Floats x) SENNIT_INLINE {
        return x * (col == 0 ? left : right);
      });
    }
    transpose(o_columns_.block(0, 0, p_.value_dim, rows.size()), spare_);
    copy_tile(spare_.block(0, 0, rows.size(), p_.value_dim), o_);
    for (int64_t i = 0; i < rows.size(); ++i) {
      *statistics_[i] = (peaks_[i] + std::log2(sums_[i])) / kLog2E;
    }
  }

 private:
  void attend(Range keys, Prefetcher& ahead) {
    const Matrix<float> q = rows_of(q_columns_, {0, keys_.k_across.cols});
    HWY_ALIGN float tile[kBlock * kStrip], fades[kStrip];
    for (int64_t strip = 0; strip < queries_.rows.size(); strip += kStrip) {
      const Range seen = intersect(keys, queries_.keys_of(strip));
      if (seen.empty()) continue;
      const Matrix<float> scores{tile, seen.size(), kStrip, kStrip};
      score<kLane>(p_, rows_of(keys_.k_across, seen), strip_of(q, strip), scores, ahead);
      queries_.hide(scores, strip, seen.begin, -kInfinity);
      raise_peaks(scores, strip, fades);
      soften(scores, strip, fades);
      if (p_.dropout.drops()) {
        update_strip(scores, [&](int64_t row, int64_t col, Floats weight) SENNIT_INLINE {
          return weight * queries_.kept(strip + col, seen.begin + row);
        });
      }
      multiply_strip<Into::rescale, kLane>(transposed(rows_of(keys_.v, lanes_of<kLane>(seen))),
                                           narrow_down<kLane>(scores, scores),
                                           strip_of(o_columns_, strip), ahead, fades);
    }
  }

  /// Takes in each query's highest score, and gives the factors by which its earlier weights fade.
  void raise_peaks(const Matrix<float> scores, int64_t strip, float* fades) {
    const Floats before[] = {load(peaks_ + strip), load(peaks_ + strip + kLanes)};
    const float* last = scores[scores.rows - 1];
    // Even and odd rows have chains of their own, so that fewer steps wait for the one before.
    Floats peaks[] = {before[0], before[1], load(last), load(last + kLanes)};
    for (int64_t row = 0; row + 1 < scores.rows; row += 2) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        peaks[i] = hn::Max(peaks[i], load(scores[row + i / 2] + i % 2 * kLanes));
      }
    }
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const Floats peak = hn::Max(peaks[i], peaks[i + 2]);
      store(peaks_ + strip + i * kLanes, peak);
      store(fades + i * kLanes, exp2_bounded(before[i] - peak));
    }
  }

  /// Turns scores into weights, relative to the peaks.
  void soften(const Matrix<float> scores, int64_t strip, const float* fades) {
    Floats left = zeros(), right = zeros();
    for_weights(scores, peaks_ + strip, [&](int64_t row, int64_t col, Floats weight) SENNIT_INLINE {
      store(scores[row] + col, weight);
      (col == 0 ? left : right) += weight;
    });
    float* sums = sums_ + strip;
    store(sums, hn::MulAdd(load(sums), load(fades), left));
    store(sums + kLanes, hn::MulAdd(load(sums + kLanes), load(fades + kLanes), right));
  }

  const AttentionProblem& p_;
  const QueryBlock<kQueries> queries_;
  Keys keys_;
  Matrix<T> q_, o_;
  Matrix<float> statistics_, spare_, q_columns_, o_columns_;
  HWY_ALIGN float peaks_[kQueries] = {}, sums_[kQueries] = {};
};

template <class T, Lane kLane>
Work bind_attention(Binding& call) {
  using Pass = ForwardPass<T, kLane>;
  const operands::Attention<T> op(call);
  const AttentionProblem p(op.settings);
  const int64_t threads = call.pool().size(), scratch = Pass::scratch_size(p),
                keys_start = scratch * threads;
  const int64_t blocks = ceil_div(p.length, kQueries), unit_tasks = p.group * blocks;
  // A head's blocks are neighbours, which keeps its keys in the cache. The longest go first.
  const auto task_at = [=](int64_t index) -> QueryTask {
    return {index / unit_tasks, index % unit_tasks / blocks,
            block_of(blocks - 1 - index % blocks, p.length, kQueries)};
  };
  // Where there are enough units to keep the threads even, each one's keys stay in one cache.
  if (p.units() >= 4 * threads) {
    call.reserve(keys_start + threads * Pass::Keys::size(p));
    return [=](const Context& context) {
      context.pool.share(p.units(), p.cost(), [&](int64_t unit, int thread) {
        const typename Pass::Keys keys(p, context.workspace() + keys_start, thread);
        keys.fill(p, op.k, op.v, unit, {0, p.key_length});
        const int64_t next_unit = unit + threads;  // while the threads keep in step
        for (int64_t i = 0; i < unit_tasks; ++i) {
          const int64_t index = unit * unit_tasks + i;
          const QueryTask next = task_at(i + 1 < unit_tasks ? index + 1 : next_unit * unit_tasks);
          const Range share = part_of(p.key_length, unit_tasks, i);
          Prefetcher later;
          later.add(p.query_rows(op.q, next));
          if (Pass::Keys::stay_cached(p)) {
            later.add(p.kv_rows(op.k, next_unit, share)).add(p.kv_rows(op.v, next_unit, share));
          }
          Pass(p, op, task_at(index), keys, Scratch(context.workspace() + thread * scratch))
              .run(later);
        }
      });
    };
  }
  call.reserve(keys_start + p.units() * Pass::Keys::size(p));
  return [=](const Context& context) {
    float* keys = context.workspace() + keys_start;
    Pass::Keys::pack_all(p, context.pool, op.k, op.v, keys);
    context.pool.share(p.units() * unit_tasks, p.cost(), [&](int64_t index, int thread) {
      const QueryTask task = task_at(index);
      Pass(p, op, task, {p, keys, task.unit}, Scratch(context.workspace() + thread * scratch))
          .run(Prefetcher().add(p.query_rows(op.q, task_at(index + threads))));
    });
  };
}

template <class T>
Work attention(Binding& call) {
  return with_best_lane<T>(
      [&]<Lane kLane>(LaneKind<kLane>) { return bind_attention<T, kLane>(call); });
}

constexpr Kernel kKernels[] = {
    {"attention", attention<float>, attention<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> attention_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

// Attention's backward pass, which computes the weights again from the statistics.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/attention_backward.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct Gradients : operands::AttentionBackward<T> {
  Matrix<float> deltas;  ///< for each row and head, the dot product of `o` and its gradient
};

/// Gradients for one KV head of one sequence, and for the query heads that use it. Vectors run
/// along the keys, so that a block of them is transposed once for all of those queries.
template <class T>
class Backward {
 public:
  /// For gradients of this many queries at a time.
  static int64_t scratch_size(const Problem<T>& p, int64_t queries) {
    return kBlock * (7 * p.width + 2 * kBlock) + p.group * queries * p.width;
  }

  Backward(const Problem<T>& p, const Gradients<T>& g, int64_t unit, Scratch scratch)
      : p_(p),
        g_(g),
        sequence_(unit / (p.heads / p.group)),
        kv_head_(unit % (p.heads / p.group)),
        spare_k_(scratch.take(kBlock, p.width)),
        spare_q_(scratch.take(kBlock, p.width)),
        spare_dout_(scratch.take(kBlock, p.width)),
        k_columns_(scratch.take(p.width, kBlock)),
        v_columns_(scratch.take(p.width, kBlock)),
        dk_(scratch.take(kBlock, p.width)),
        dv_(scratch.take(kBlock, p.width)),
        weights_(scratch.take(kBlock, kBlock)),
        dscores_(scratch.take(kBlock, kBlock)),
        rest_(scratch) {}

  /// Writes the gradients of these blocks of queries and of keys: all of both, or none of one. Each
  /// sum runs in the same order either way, so the thread count never changes a bit.
  void run(Range query_blocks, Range key_blocks) {
    const Range queries{query_blocks.begin * kBlock,
                        std::min<int64_t>(query_blocks.end * kBlock, p_.length)};
    const Matrix<float> dq = rest_.take(p_.group * queries.size(), p_.width);
    std::fill_n(dq.data, dq.size(), 0.0F);

    const bool own_queries = query_blocks.size() > 0, own_keys = key_blocks.size() > 0;
    if (!own_keys) key_blocks = {first_key_block(query_blocks.begin), query_blocks.end};
    if (!own_queries) query_blocks = {0, p_.blocks};
    for (int64_t j = key_blocks.begin; j < key_blocks.end; ++j) {
      load_keys(p_.block(j));
      for (int64_t member = 0; member < p_.group; ++member) {
        for (int64_t i = std::max(j, query_blocks.begin); i < query_blocks.end; ++i) {
          if (first_key_block(i) > j) break;
          const int64_t row = member * queries.size() + i * kBlock - queries.begin;
          visit(kv_head_ * p_.group + member, p_.block(i), own_keys,
                own_queries ? dq[row] : nullptr);
        }
      }
      if (own_keys) {
        write(p_.slice(g_.dk, sequence_, kv_head_, keys_), dk_.data, p_.scale);
        write(p_.slice(g_.dv, sequence_, kv_head_, keys_), dv_.data, 1);
      }
    }
  }

 private:
  int64_t first_key_block(int64_t query_block) const {
    return p_.reach.first_key(sequence_, query_block * kBlock) / kBlock;
  }

  void load_keys(Range keys) {
    keys_ = keys;
    transpose(as_tile(p_.slice(p_.v, sequence_, kv_head_, keys), spare_k_.data), v_columns_);
    k_ = as_tile(p_.slice(p_.k, sequence_, kv_head_, keys), spare_k_.data);
    transpose(k_, k_columns_);
    std::fill_n(dk_.data, dk_.size(), 0.0F);
    std::fill_n(dv_.data, dv_.size(), 0.0F);
  }

  /// Adds one tile to the sums. On the diagonal, which comes last, `dq` is complete.
  void visit(int64_t head, Range queries, bool own_keys, float* dq) {
    const auto q = as_tile(p_.slice(p_.q, sequence_, head, queries), spare_q_.data);
    const auto dout = as_tile(p_.slice(g_.dout, sequence_, head, queries), spare_dout_.data);
    const bool diagonal = queries.begin == keys_.begin;

    for (int64_t strip = 0; strip < keys_.size(); strip += kStrip) {
      const int64_t first = diagonal ? strip : 0, count = queries.size() - first;
      const auto q_rows = q.block(first, 0, count, p_.width);
      const auto dout_rows = dout.block(first, 0, count, p_.width);
      const auto weights = weights_.block(first, strip, count, kStrip);
      const auto dscores = dscores_.block(first, strip, count, kStrip);
      multiply_tile<false>(as_is(q_rows), k_columns_.block(0, strip, p_.dim, kStrip), weights);
      multiply_tile<false>(as_is(dout_rows), v_columns_.block(0, strip, p_.dim, kStrip), dscores);
      differentiate(weights, dscores, head, queries.begin + first, keys_.begin + strip);
      if (own_keys) {
        const int64_t keys = std::min(kStrip, keys_.size() - strip);
        multiply_tile<true>(transposed(weights), dout_rows, dv_.block(strip, 0, keys, p_.width));
        multiply_tile<true>(transposed(dscores), q_rows, dk_.block(strip, 0, keys, p_.width));
      }
    }

    const int64_t step = diagonal ? kStrip : kBlock;
    for (int64_t first = 0; dq != nullptr && first < queries.size(); first += step) {
      const int64_t count = std::min(step, queries.size() - first);
      const int64_t seen = diagonal ? first + count : kBlock;
      multiply_tile<true>(as_is(dscores_.block(first, 0, count, seen)),
                          k_.block(0, 0, seen, p_.width),
                          {dq + first * p_.width, count, p_.width, p_.width});
    }
    if (dq != nullptr && diagonal) write(p_.slice(g_.dq, sequence_, head, queries), dq, p_.scale);
  }

  /// Turns a strip of scores into weights, and the weights' gradients into those of the scores.
  void differentiate(const Matrix<float> weights, const Matrix<float> dscores, int64_t head,
                     int64_t first_query, int64_t first_key) const {
    const Floats unit = splat(p_.scale * kLog2E);
    const auto dropout = p_.dropout;
    const int64_t first_row = sequence_ * p_.length + first_query;
    const auto statistics = g_.statistics.block(first_row, head, weights.rows, 1);
    const auto deltas = g_.deltas.block(first_row, head, weights.rows, 1);
    for (int64_t i = 0; i < weights.rows; ++i) {
      const Floats offset = splat(*statistics[i]), delta = splat(*deltas[i]);
      const random::Key key = dropout.drops() ? p_.mask_key(head, first_row + i) : 0;
      const int64_t lead = first_query + i - first_key;  // later keys are hidden
      const int64_t trail = p_.reach.first_key(sequence_, first_query + i) - first_key;
#pragma GCC unroll 2
      for (int64_t j = 0; j < kStrip; j += kLanes) {
        Floats weight = exp2_bounded(load(weights[i] + j) * unit - offset);
        if (lead < kStrip) {
          const auto hidden = hn::Iota(kFloats, 0) > splat(static_cast<float>(lead - j));
          weight = hn::IfThenZeroElse(hidden, weight);
        }
        if (trail > 0) {
          const auto hidden = hn::Iota(kFloats, 0) < splat(static_cast<float>(trail - j));
          weight = hn::IfThenZeroElse(hidden, weight);
        }
        Floats kept = weight, dweight = load(dscores[i] + j);
        if (dropout.drops()) {
          const Floats factors = drop_factors(dropout, key, first_key + j);
          kept *= factors;
          dweight *= factors;
        }
        store(weights[i] + j, kept);
        store(dscores[i] + j, weight * (dweight - delta));
      }
    }
  }

  void write(const Matrix<T> to, const float* from, float scale) const {
    for (int64_t i = 0; i < to.rows; ++i) store_scaled(to[i], from + i * p_.width, to.cols, scale);
  }

  const Problem<T>& p_;
  const Gradients<T>& g_;
  int64_t sequence_, kv_head_;
  Matrix<float> spare_k_, spare_q_, spare_dout_, k_columns_, v_columns_, dk_, dv_;
  Matrix<float> weights_, dscores_;
  Scratch rest_;
  Range keys_;
  Matrix<float> k_;
};

template <class T>
Work attention_backward(Binding& call) {
  const operands::AttentionBackward<T> op(call);
  const Problem<T> p(op);

  // A thread that takes a whole KV head needs five products for a tile. Where there are too few
  // heads for that, each block of queries and of keys is a task, and a tile costs seven.
  const int64_t units = int64_t{p.sequences} * p.heads / p.group, threads = call.team().size();
  const bool whole = 5 * round_up(units, threads) <= 7 * units;
  const int64_t scratch = Backward<T>::scratch_size(p, whole ? p.length : kBlock);
  call.reserve(scratch * threads + op.statistics.size());

  return [=](const Context& context) {
    const Matrix<float> deltas{context.workspace() + scratch * threads, op.q.rows, p.heads,
                               p.heads};
    for_rows(context.team, like(op.o), [&](int64_t row) {
      for (int64_t head = 0; head < p.heads; ++head) {
        deltas[row][head] = sum_of({head * p.dim, (head + 1) * p.dim}, [&](auto at) SENNIT_INLINE {
          return at.get(op.o[row]) * at.get(op.dout[row]);
        });
      }
    });
    const Gradients<T> gradients{op, deltas};
    const int64_t tasks = whole ? units : 2 * units * p.blocks;
    context.team.share(tasks, p.cost(), [&](int64_t task, int thread) {
      Backward<T> backward(p, gradients, task % units,
                           Scratch(context.workspace() + thread * scratch));
      const int64_t turn = task / units, rank = turn / 2;  // the longest go first
      if (whole) {
        backward.run({0, p.blocks}, {0, p.blocks});
      } else if (turn % 2 == 0) {
        backward.run({}, {rank, rank + 1});
      } else {
        backward.run({p.blocks - 1 - rank, p.blocks - rank}, {});
      }
    });
  };
}

constexpr Kernel kKernels[] = {
    {"attention_backward", attention_backward<float>, attention_backward<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> attention_backward_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

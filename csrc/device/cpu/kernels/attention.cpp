// Causal attention, a block of queries against a block of keys at a time. Scores are in units of
// log 2, and a row's statistic is their log-sum-exp.
#include <cmath>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 64;
static_assert(kBlock % kStrip == 0);

/// Deals out one thread's part of the workspace.
class Scratch {
 public:
  explicit Scratch(float* start) : next_(start) {}

  Matrix<float> take(int64_t rows, int64_t cols) {
    return {std::exchange(next_, next_ + rows * cols), rows, cols, cols};
  }

 private:
  float* next_;
};

/// What the forward and the backward pass share.
template <class T>
struct Problem {
  Problem(const Binding& call, Matrix<T> q, Matrix<T> k, Matrix<T> v, Matrix<std::int32_t> key)
      : q(q), k(k), v(v), dropout(call, key) {
    length = call.attribute("seq_len");
    dim = call.attribute("head_dim");
    call.require(length > 0 && q.rows % length == 0, "whole sequences");
    call.require(dim > 0 && q.cols % dim == 0 && k.cols % dim == 0, "whole heads");
    call.require(k.cols > 0 && q.cols % k.cols == 0, "equally many query heads for each KV head");
    sequences = q.rows / length;
    heads = q.cols / dim;
    group = q.cols / k.cols;
    blocks = ceil_div(length, kBlock);
    width = round_up(dim, kStrip);
    scale = call.attribute<float>("scale");
    first_row = call.attribute("first_row");
    first_head = call.attribute("first_head");
  }

  Range block(int64_t index) const {
    return {index * kBlock, std::min((index + 1) * kBlock, length)};
  }

  /// Some positions of one head of a sequence.
  Matrix<T> slice(const Matrix<T>& m, int64_t sequence, int64_t head, Range positions) const {
    return m.block(sequence * length + positions.begin, head * dim, positions.size(), dim);
  }

  /// Prefetches a strip of positions, as far as they exist.
  HWY_INLINE void fetch(const Matrix<T>& m, int64_t sequence, int64_t head, int64_t first) const {
    if (first < 0 || first >= length) return;
    prefetch(slice(m, sequence, head, {first, std::min(first + kStrip, length)}));
  }

  random::Key mask_key(int64_t head, int64_t row) const {
    return random::fold(random::fold(dropout.site_key(), first_head + head), first_row + row);
  }

  Matrix<T> q, k, v;
  Dropout dropout;
  int64_t length, dim, sequences, heads, group, blocks, first_row, first_head;
  int64_t width;  ///< of a head in a tile: whole strips
  float scale;
};

template <class T>
HWY_INLINE void store_scaled(T* to, const float* from, int64_t count, float scale) {
  for_vectors({0, count},
              [=](auto at) SENNIT_INLINE { at.set(to, load(from + at.first) * splat(scale)); });
}

/// One block of queries of one head. Vectors run along the queries, so that the running softmax
/// needs no sums across lanes.
template <class T>
class Forward {
 public:
  static int64_t scratch_size(const Problem<T>& p) { return kBlock * (4 * p.width + kStrip); }

  Forward(const Problem<T>& p, int64_t sequence, int64_t head, int64_t block, Scratch scratch)
      : p_(p),
        sequence_(sequence),
        head_(head),
        queries_(p.block(block)),
        spare_k_(scratch.take(kBlock, p.width)),
        spare_v_(scratch.take(kBlock, p.width)),
        q_columns_(scratch.take(p.width, kBlock)),
        outputs_(scratch.take(kBlock, p.width)),
        scores_(scratch.take(kBlock, kStrip)) {}

  void run(const Matrix<T>& o, const Matrix<float>& statistics) {
    const int64_t first_row = sequence_ * p_.length + queries_.begin;
    transpose(as_tile(p_.slice(p_.q, sequence_, head_, queries_), spare_k_.data), q_columns_);
    std::fill_n(outputs_.data, outputs_.size(), 0.0F);
    std::fill_n(peaks_, kBlock, kLowest);
    for (int64_t i = 0; p_.dropout && i < kBlock; ++i) {
      const random::Key key = p_.mask_key(head_, first_row + i);
      key_low_[i] = key;
      key_high_[i] = key >> 32;
    }

    for (int64_t block = 0; block * kBlock < queries_.end; ++block) attend(p_.block(block), o);

    const Matrix<T> result = p_.slice(o, sequence_, head_, queries_);
    for (int64_t i = 0; i < result.rows; ++i) {
      store_scaled(result[i], outputs_[i], p_.dim, 1 / sums_[i]);
      statistics[first_row + i][head_] = peaks_[i] + std::log2(sums_[i]);
    }
  }

 private:
  void attend(Range keys, const Matrix<T>& o) {
    const int64_t kv_head = head_ / p_.group;
    const auto k = as_tile(p_.slice(p_.k, sequence_, kv_head, keys), spare_k_.data);
    const auto v = as_tile(p_.slice(p_.v, sequence_, kv_head, keys), spare_v_.data);
    for (int64_t strip = 0; strip < queries_.size(); strip += kStrip) {
      const int64_t count = std::min(kStrip, queries_.size() - strip);
      const int64_t seen = std::min(keys.size(), queries_.begin + strip + count - keys.begin);
      const auto scores = scores_.block(0, 0, seen, kStrip);
      if (keys.end < queries_.end) {
        p_.fetch(p_.k, sequence_, kv_head, keys.end + strip);
        p_.fetch(p_.v, sequence_, kv_head, keys.end + strip);
      } else {
        p_.fetch(o, sequence_, head_, queries_.begin + strip);
        p_.fetch(p_.q, sequence_, head_, queries_.begin - kBlock + strip);  // the next task
      }
      multiply_tile<false>(as_is(k), q_columns_.block(0, strip, p_.dim, kStrip), scores);
      soften(scores.block(0, 0, seen, kLanes), strip, keys.begin);
      soften(scores.block(0, kLanes, seen, kLanes), strip + kLanes, keys.begin);
      multiply_tile<true>(transposed(scores), v.block(0, 0, seen, p_.width),
                          outputs_.block(strip, 0, count, p_.width));
    }
  }

  /// Turns the scores of a vector of queries into weights, relative to the highest so far.
  void soften(const Matrix<float> scores, int64_t query, int64_t first_key) {
    const Floats unit = splat(p_.scale * kLog2E), old_peak = load(peaks_ + query);
    const int64_t lead = queries_.begin + query - first_key;  // later keys are hidden from some
    Floats peak = old_peak;
    for (int64_t j = 0; j < scores.rows; ++j) {
      Floats score = load(scores[j]) * unit;
      if (j > lead) {
        const auto hidden = hn::Iota(kFloats, 0) < splat(static_cast<float>(j - lead));
        score = hn::IfThenElse(hidden, splat(-kInfinity), score);
      }
      store(scores[j], score);
      peak = hn::Max(peak, score);
    }
    Floats sum = zeros();
    for (int64_t j = 0; j < scores.rows; ++j) {
      const Floats weight = exp2_bounded(load(scores[j]) - peak);
      store(scores[j], weight);
      sum += weight;
    }
    if (const Dropout dropout = p_.dropout) {
      const Words low = hn::LoadU(kWords, key_low_ + query);
      const Words high = hn::LoadU(kWords, key_high_ + query);
      for (int64_t j = 0; j < scores.rows; ++j) {
        store(scores[j], load(scores[j]) * dropout.factors(low, high, splat_word(first_key + j)));
      }
    }

    float fades[kLanes];
    store(fades, exp2_bounded(old_peak - peak));
    store(peaks_ + query, peak);
    store(sums_ + query, hn::MulAdd(load(sums_ + query), load(fades), sum));
    for (int64_t i = 0; first_key > 0 && i < kLanes; ++i) {
      store_scaled(outputs_[query + i], outputs_[query + i], p_.width, fades[i]);
    }
  }

  const Problem<T>& p_;
  int64_t sequence_, head_;
  Range queries_;
  Matrix<float> spare_k_, spare_v_, q_columns_, outputs_, scores_;
  HWY_ALIGN float peaks_[kBlock] = {}, sums_[kBlock] = {};
  HWY_ALIGN std::uint32_t key_low_[kBlock] = {}, key_high_[kBlock] = {};
};

template <class T>
Work attention(Binding& call) {
  const auto q = call.input<T>("q");
  const auto k = call.input<T>("k", {q.rows, kAny});
  const auto v = call.input<T>("v", like(k));
  const Problem<T> p(call, q, k, v, call.optional_input<std::int32_t>("key", {1, 2}));
  const auto o = call.output<T>("o", like(q));
  const auto statistics = call.output<float>("statistics", {q.rows, p.heads});
  const int64_t scratch = Forward<T>::scratch_size(p);
  call.reserve(scratch * call.team().size());
  return [=](const Context& context) {
    // A head's blocks are neighbours, which keeps its keys in the cache. The longest go first.
    context.team.share(p.sequences * p.heads * p.blocks, [&](int64_t task, int thread) {
      const int64_t head = task / p.blocks, block = p.blocks - 1 - task % p.blocks;
      Forward<T>(p, head / p.heads, head % p.heads, block,
                 Scratch(context.workspace() + thread * scratch))
          .run(o, statistics);
    });
  };
}

template <class T>
struct Gradients {
  Matrix<T> dout, dq, dk, dv;
  Matrix<float> statistics;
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

  /// Writes the gradients of the queries and of the keys in these ranges of blocks. Each sum runs
  /// in one order whatever the ranges are, so the way that work is shared never changes a bit.
  void run(Range query_blocks, Range key_blocks) {
    const Range queries{query_blocks.begin * kBlock,
                        std::min(query_blocks.end * kBlock, p_.length)};
    const Matrix<float> dq = rest_.take(p_.group * queries.size(), p_.width);
    std::fill_n(dq.data, dq.size(), 0.0F);

    const Range visited = query_blocks.size() > 0 ? Range{0, query_blocks.end} : key_blocks;
    for (int64_t j = visited.begin; j < visited.end; ++j) {
      const bool own_keys = key_blocks.size() > 0;
      load_keys(p_.block(j));
      const int64_t end = own_keys ? p_.blocks : query_blocks.end;
      for (int64_t member = 0; member < p_.group; ++member) {
        for (int64_t i = std::max(j, query_blocks.begin); i < end; ++i) {
          float* own_dq = dq[member * queries.size() + i * kBlock - queries.begin];
          visit(kv_head_ * p_.group + member, p_.block(i), own_keys,
                query_blocks.size() > 0 ? own_dq : nullptr);
        }
      }
      if (own_keys) {
        write(p_.slice(g_.dk, sequence_, kv_head_, keys_), dk_.data, p_.scale);
        write(p_.slice(g_.dv, sequence_, kv_head_, keys_), dv_.data, 1);
      }
    }
  }

 private:
  void load_keys(Range keys) {
    keys_ = keys;
    transpose(as_tile(p_.slice(p_.v, sequence_, kv_head_, keys), spare_k_.data), v_columns_);
    k_ = as_tile(p_.slice(p_.k, sequence_, kv_head_, keys), spare_k_.data);
    transpose(k_, k_columns_);
    std::fill_n(dk_.data, dk_.size(), 0.0F);
    std::fill_n(dv_.data, dv_.size(), 0.0F);
  }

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
    const Dropout dropout = p_.dropout;
    const int64_t first_row = sequence_ * p_.length + first_query;
    const auto statistics = g_.statistics.block(first_row, head, weights.rows, 1);
    const auto deltas = g_.deltas.block(first_row, head, weights.rows, 1);
    for (int64_t i = 0; i < weights.rows; ++i) {
      const Floats offset = splat(*statistics[i]), delta = splat(*deltas[i]);
      const random::Key key = dropout ? p_.mask_key(head, first_row + i) : 0;
      const int64_t lead = first_query + i - first_key;  // later keys are hidden
#pragma GCC unroll 2
      for (int64_t j = 0; j < kStrip; j += kLanes) {
        Floats weight = exp2_bounded(load(weights[i] + j) * unit - offset);
        if (lead < kStrip) {
          const auto hidden = hn::Iota(kFloats, 0) > splat(static_cast<float>(lead - j));
          weight = hn::IfThenZeroElse(hidden, weight);
        }
        Floats kept = weight, dweight = load(dscores[i] + j);
        if (dropout) {
          const Floats factors = dropout.factors(key, first_key + j);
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
  const auto dout = call.input<T>("do");
  const auto q = call.input<T>("q", like(dout));
  const auto k = call.input<T>("k", {q.rows, kAny});
  const auto v = call.input<T>("v", like(k));
  const auto o = call.input<T>("o", like(q));
  const auto statistics = call.input<float>("statistics", {q.rows, kAny});
  const Problem<T> p(call, q, k, v, call.optional_input<std::int32_t>("key", {1, 2}));
  call.require(statistics.cols == p.heads, "a column of 'statistics' for each head");
  const auto dq = call.output<T>("dq", like(q));
  const auto dk = call.output<T>("dk", like(k));
  const auto dv = call.output<T>("dv", like(k));

  // A thread that takes a whole KV head needs five products for a tile. Where there are too few
  // heads for that, each block of queries and of keys is a task, and a tile costs seven.
  const int64_t units = p.sequences * p.heads / p.group, threads = call.team().size();
  const bool whole = 5 * round_up(units, threads) <= 7 * units;
  const int64_t scratch = Backward<T>::scratch_size(p, whole ? p.length : kBlock);
  call.reserve(scratch * threads + statistics.size());

  return [=](const Context& context) {
    const Matrix<float> deltas{context.workspace() + scratch * threads, q.rows, p.heads, p.heads};
    for_rows(context.team, like(o), [&](int64_t row) {
      for (int64_t head = 0; head < p.heads; ++head) {
        deltas[row][head] = sum_of({head * p.dim, (head + 1) * p.dim}, [&](auto at) SENNIT_INLINE {
          return at.get(o[row]) * at.get(dout[row]);
        });
      }
    });
    const Gradients<T> gradients{dout, dq, dk, dv, statistics, deltas};
    context.team.share(whole ? units : 2 * units * p.blocks, [&](int64_t task, int thread) {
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
    {"attention", attention<float>, attention<BFloat16>},
    {"attention_backward", attention_backward<float>, attention_backward<BFloat16>},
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

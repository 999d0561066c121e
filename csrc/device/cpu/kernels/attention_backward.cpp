// Attention's backward pass, which computes the weights again from the statistics.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/attention_backward.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

using Queries = QueryBlock<kBlock>;

/// The dot product of `o` and its gradient, which is the mean gradient of a row's weights.
template <class T>
HWY_INLINE float delta_of(const T* o, const T* dout, int64_t head, int64_t value_dim) {
  return sum_of({head * value_dim, (head + 1) * value_dim},
                [&](auto at) SENNIT_INLINE { return at.get(o) * at.get(dout); });
}

/// Where there are too few KV heads for the threads, the blocks of a head's queries are dealt into
/// `parts`, and so are those of its keys. In each of as many rounds, every part of the queries
/// meets another part of the keys. So no two threads add to one sum, no tile is computed twice, and
/// the order of each sum is fixed.
struct Turn {
  int64_t parts, round, part;

  bool is_first() const { return round == 0; }
  bool is_last() const { return round == parts - 1; }
  bool has_queries(int64_t member, int64_t block) const { return (member + block) % parts == part; }
  /// The first of its blocks of keys from `block` on. The others follow at steps of `parts`.
  int64_t key_block_from(int64_t block) const {
    return block + (part + round + parts - block % parts) % parts;
  }
};

/// The fewest parts that keep the threads about as busy as any number does.
int64_t choose_parts(const AttentionProblem& p, int64_t units, int64_t threads) {
  const auto time = [&](int64_t parts) {
    return static_cast<double>(ceil_div(units * parts, threads)) / static_cast<double>(parts);
  };
  const int64_t most = std::min({threads, p.key_blocks, p.group * p.query_blocks});
  int64_t best = 1;
  for (int64_t parts = 2; parts <= most; ++parts) {
    if (time(parts) < 0.9 * time(best)) best = parts;
  }
  return best;
}

/// The fp32 sums of the gradients of one KV head and its query heads.
class Sums {
 public:
  static int64_t size(const AttentionProblem& p, int64_t parts) {
    return Scratch::size(p.key_length, p.dim) + Scratch::size(p.key_length, p.value_dim) +
           Scratch::size(kept_blocks(p, parts) * p.dim, kBlock);
  }

  Sums(const AttentionProblem& p, int64_t parts, Scratch scratch)
      : dk(scratch.take(p.key_length, p.dim)),
        dv(scratch.take(p.key_length, p.value_dim)),
        dq_(scratch.take(kept_blocks(p, parts) * p.dim, kBlock)) {}

  /// For a block of queries, which are columns.
  Matrix<float> dq(int64_t block) const {
    return dq_.block(block * dk.cols % dq_.rows, 0, dk.cols, kBlock);
  }

  Matrix<float> dk, dv;

 private:
  /// In a single round, a block of queries is finished before the next begins.
  static int64_t kept_blocks(const AttentionProblem& p, int64_t parts) {
    return parts == 1 ? 1 : p.group * p.query_blocks;
  }

  Matrix<float> dq_;
};

void clear(const Matrix<float>& sums) { std::fill(sums.data, sums[sums.rows], 0.0F); }

/// Gradients for one KV head of one sequence, and for the query heads that use it.
template <class T, Lane kLane>
class BackwardPass {
 public:
  using Keys = PackedKeys<kLane, true>;

  static int64_t scratch_size(const AttentionProblem& p) {
    return Scratch::size(kBlock, p.dim) + Scratch::size(kBlock, p.value_dim) +
           Scratch::size(p.dim + p.value_dim + 2 * kBlock, kBlock) +
           2 * Scratch::size(kBlock, kBlock / 2);
  }

  BackwardPass(const AttentionProblem& p, const operands::AttentionBackward<T>& g, int64_t unit,
               const Keys& keys, const Sums& sums, Scratch scratch)
      : p_(p),
        g_(g),
        keys_(keys),
        sums_(sums),
        unit_(unit),
        q_(scratch.take(kBlock, p.dim)),
        dout_(scratch.take(kBlock, p.value_dim)),
        q_columns_(scratch.take(keys.k_across.cols, kBlock)),
        dout_columns_(scratch.take(keys.v.cols, kBlock)),
        weights_(scratch.take(kBlock, kBlock)),
        dscores_(scratch.take(kBlock, kBlock)),
        weights_across_(kLane == Lane::pair ? scratch.take(kBlock, kBlock / 2) : weights_),
        dscores_across_(kLane == Lane::pair ? scratch.take(kBlock, kBlock / 2) : dscores_) {}

  /// `next_unit` is the one that the thread will likely take next.
  void run(const Turn& turn, int64_t next_unit) {
    const auto for_keys = [&](const auto& body) {
      for (int64_t j = turn.key_block_from(0); j < p_.key_blocks; j += turn.parts) {
        body(block_of(j, p_.key_length));
      }
    };
    if (turn.is_first()) {
      for_keys([&](Range keys) {
        clear(rows_of(sums_.dk, keys));
        clear(rows_of(sums_.dv, keys));
      });
    }
    for (int64_t member = 0; member < p_.group; ++member) {
      for (int64_t block = 0; block < p_.query_blocks; ++block) {
        if (!turn.has_queries(member, block)) continue;
        const QueryTask task{unit_, member, block_of(block, p_.length)};
        run_queries(turn, task, rows_after(turn, task, next_unit));
      }
    }
    if (turn.is_last()) {
      for_keys([&](Range keys) {
        copy_tile(rows_of(sums_.dk, keys), p_.kv_rows(g_.dk, unit_, keys), p_.scale);
        copy_tile(rows_of(sums_.dv, keys), p_.kv_rows(g_.dv, unit_, keys));
      });
    }
  }

 private:
  /// Blocks are numbered through all the query heads.
  int64_t number_of(const QueryTask& task) const {
    return task.member * p_.query_blocks + task.rows.begin / kBlock;
  }

  /// The rows of the operands that are touched after this block of queries has been worked through.
  Prefetcher rows_after(const Turn& turn, const QueryTask& task, int64_t next_unit) const {
    const int64_t member = task.member, block = task.rows.begin / kBlock;
    QueryTask next{unit_, member, block_of(block + turn.parts, p_.length)};
    const bool is_last_member = member + 1 == p_.group;
    if (next.rows.empty()) {
      next = {is_last_member ? next_unit : unit_, (member + 1) % p_.group, block_of(0, p_.length)};
    }
    Prefetcher later;
    for (const auto& input : {g_.q, g_.dout, g_.o}) later.add(p_.query_rows(input, next));
    if (turn.is_last()) later.add(p_.query_rows(g_.dq, task));
    if (turn.parts == 1 && Keys::stay_cached(p_)) {
      const Range share = part_of(p_.key_length, p_.group * p_.query_blocks, number_of(task));
      later.add(p_.kv_rows(g_.k, next_unit, share)).add(p_.kv_rows(g_.v, next_unit, share));
      later.add(p_.kv_rows(g_.dk, unit_, share)).add(p_.kv_rows(g_.dv, unit_, share));
    }
    return later;
  }

  void run_queries(const Turn& turn, const QueryTask& task, Prefetcher later) {
    const Queries queries(p_, task);
    const Matrix<float> dq = sums_.dq(number_of(task));
    if (turn.is_first()) clear(dq);

    int64_t j = turn.key_block_from(queries.keys().begin / kBlock);
    if (!queries.keys_in(j).empty()) load_queries(task);
    for (; !queries.keys_in(j).empty(); j += turn.parts) {
      const Range next = queries.keys_in(j + turn.parts);
      Prefetcher next_keys;
      next_keys.add(rows_of(keys_.k_across, next)).add(rows_of(keys_.v, next));
      Prefetcher& ahead = next.empty() || Keys::stay_cached(p_) ? later : next_keys;
      add_to_queries(queries, queries.keys_in(j), dq, ahead);
      add_to_keys(queries, queries.keys_in(j), ahead);
    }

    if (turn.is_last()) {
      transpose(dq.block(0, 0, p_.dim, queries.rows.size()), q_);
      copy_tile(rows_of(q_, {0, queries.rows.size()}), p_.query_rows(g_.dq, task), p_.scale);
    }
  }

  void load_queries(const QueryTask& task) {
    const Range rows = task.rows;
    const auto load = [](const Matrix<T>& from, const Matrix<float>& down,
                         const Matrix<float>& columns) {
      transpose(pack_across<kLane>(from, down), columns);
      if (kLane == Lane::pair) pack_down<kLane>(from, down);
    };
    load(p_.query_rows(g_.q, task), q_, q_columns_);
    load(p_.query_rows(g_.dout, task), dout_, dout_columns_);
    // The last query may share its lane with one that is not there, whose weights have to be 0.
    std::fill(offsets_ + rows.size(), offsets_ + kBlock, kInfinity);
    std::fill(deltas_ + rows.size(), deltas_ + kBlock, 0.0F);
    const auto statistics = p_.query_rows(g_.statistics, task);
    const Matrix<T> o = p_.query_rows(g_.o, task), dout = p_.query_rows(g_.dout, task);
    for (int64_t i = 0; i < rows.size(); ++i) {
      offsets_[i] = *statistics[i] * kLog2E;
      deltas_[i] = delta_of(o[i], dout[i], 0, p_.value_dim);
    }
  }

  /// Computes a tile's weights and its scores' gradients, and adds what the latter give to `dq`.
  void add_to_queries(const Queries& queries, Range keys, const Matrix<float>& dq,
                      Prefetcher& ahead) {
    for (int64_t strip = 0; strip < queries.rows.size(); strip += kStrip) {
      const Range seen = intersect(keys, queries.keys_of(strip)), rows = within(keys, seen);
      if (seen.empty()) continue;
      const auto weights = strip_of(rows_of(weights_, rows), strip);
      const auto dscores = strip_of(rows_of(dscores_, rows), strip);
      score<kLane>(p_, rows_of(keys_.k_across, seen), strip_of(q_columns_, strip), weights, ahead);
      multiply_strip<Into::set, kLane>(as_is(rows_of(keys_.v, seen)),
                                       strip_of(dout_columns_, strip), dscores, ahead);
      differentiate(queries, strip, seen.begin, weights, dscores);

      // A band of keys that the strip sees in part is read whole, so its other rows need zeros.
      const Range read = intersect(keys, {seen.begin - kBand, seen.end + kBand});
      const auto finish = [&](const Matrix<float>& tile, const Matrix<float>& across) {
        const Matrix<float> own = strip_of(rows_of(tile, within(keys, read)), strip);
        queries.hide(own, strip, read.begin, 0);
        narrow_across<kLane>(own, strip_of(rows_of(across, within(keys, read)), strip / 2));
      };
      finish(weights_, weights_across_);
      finish(dscores_, dscores_across_);
      multiply_strip<Into::add, kLane>(transposed(rows_of(keys_.k_down, lanes_of<kLane>(seen))),
                                       narrow_down<kLane>(dscores, dscores), strip_of(dq, strip),
                                       ahead);
    }
  }

  /// Turns a strip of scores into weights, and the weights' gradients into the scores'.
  void differentiate(const Queries& queries, int64_t strip, int64_t first_key,
                     const Matrix<float> weights, const Matrix<float> dscores) const {
    const float *offsets = offsets_ + strip, *deltas = deltas_ + strip;
    if (p_.soft_cap == 0 && !p_.dropout.drops()) {
      for_weights(weights, offsets, [=](int64_t row, int64_t col, Floats weight) SENNIT_INLINE {
        store(weights[row] + col, weight);
        store(dscores[row] + col, weight * (load(dscores[row] + col) - load(deltas + col)));
      });
      return;
    }
    const Floats inverse_cap = splat(p_.soft_cap > 0 ? 1 / (p_.soft_cap * kLog2E) : 0);
    for_weights(weights, offsets, [&](int64_t row, int64_t col, Floats weight) SENNIT_INLINE {
      const Floats kept =
          p_.dropout.drops() ? queries.kept(strip + col, first_key + row) : splat(1);
      const Floats tangent = load(weights[row] + col) * inverse_cap;
      const Floats dweight = hn::MulSub(load(dscores[row] + col), kept, load(deltas + col));
      store(weights[row] + col, weight * kept);
      store(dscores[row] + col, weight * dweight * hn::NegMulAdd(tangent, tangent, splat(1)));
    });
  }

  /// Adds what that tile gives to `dk` and `dv`. A band of keys takes just the queries that see it.
  void add_to_keys(const Queries& queries, Range keys, Prefetcher& ahead) {
    const auto add = [&](const Matrix<float>& tile, const Matrix<float>& factor,
                         const Matrix<float>& sums) {
      for (int64_t first = keys.begin; first < keys.end; first += kBand) {
        const Range band{first, std::min(first + kBand, keys.end)},
            seeing = lanes_of<kLane>(queries.queries_of(band));
        const auto part = tile.block(first - keys.begin, seeing.begin, band.size(), seeing.size());
        for (int64_t col = 0; col < sums.cols; col += kStrip) {
          multiply_strip<Into::add, kLane>(as_is(part), strip_of(rows_of(factor, seeing), col),
                                           strip_of(rows_of(sums, band), col), ahead);
        }
      }
    };
    add(dscores_across_, q_, sums_.dk);
    add(weights_across_, dout_, sums_.dv);
  }

  static constexpr int64_t kBand = 24;
  static_assert(kBand % kStripRows == 0);

  const AttentionProblem& p_;
  const operands::AttentionBackward<T>& g_;
  Keys keys_;
  Sums sums_;
  int64_t unit_;
  Matrix<float> q_, dout_, q_columns_, dout_columns_, weights_, dscores_;
  Matrix<float> weights_across_, dscores_across_;  ///< the same tiles, unless lanes are pairs
  HWY_ALIGN float offsets_[kBlock] = {}, deltas_[kBlock] = {};
};

template <class T, Lane kLane>
Work bind_attention_backward(Binding& call) {
  using Pass = BackwardPass<T, kLane>;
  const operands::AttentionBackward<T> op(call);
  const AttentionProblem p(op.settings);
  const int64_t units = p.units(), threads = call.pool().size();
  const int64_t parts = choose_parts(p, units, call.pool().parts_for(p.cost()));

  // Keys and sums that last for several rounds belong to their KV head, and others to their thread.
  const bool by_thread = parts == 1 && units > threads;
  const int64_t scratch = Pass::scratch_size(p), sums_size = Sums::size(p, parts);
  const int64_t sums_start = scratch * threads;
  const int64_t keys_start = sums_start + sums_size * (by_thread ? threads : units);
  call.reserve(keys_start + Pass::Keys::size(p) * (by_thread ? threads : units));

  return [=](const Context& context) {
    float* workspace = context.workspace();
    if (!by_thread) Pass::Keys::pack_all(p, context.pool, op.k, op.v, workspace + keys_start);
    for (int64_t round = 0; round < parts; ++round) {
      context.pool.share(units * parts, p.cost(), [&](int64_t task, int thread) {
        const int64_t unit = task / parts, owner = by_thread ? thread : unit;
        const Sums sums(p, parts, Scratch(workspace + sums_start + owner * sums_size));
        const typename Pass::Keys keys(p, workspace + keys_start, owner);
        if (by_thread) keys.fill(p, op.k, op.v, unit, {0, p.key_length});
        Pass(p, op, unit, keys, sums, Scratch(workspace + thread * scratch))
            .run({parts, round, task % parts}, (task + threads) / parts);
      });
    }
  };
}

template <class T>
Work attention_backward(Binding& call) {
  return with_best_lane<T>(
      [&]<Lane kLane>(LaneKind<kLane>) { return bind_attention_backward<T, kLane>(call); });
}

/// A sink is a key whose value is 0, so its weight's gradient is 0, less the row's mean.
template <class T>
Work attention_sink_gradient(Binding& call) {
  const operands::AttentionSinkGradient<T> op(call);
  const int64_t heads = op.sinks.cols, value_dim = op.o.cols / heads;
  return [=](const Context& context) {
    context.pool.share(heads, op.o.size(), [&](int64_t head, int /*thread*/) {
      double sum = 0;
      for (int64_t row = 0; row < op.o.rows; ++row) {
        const float weight = std::exp(to_float(op.sinks[0][head]) - op.statistics[row][head]);
        sum += weight * delta_of(op.o[row], op.dout[row], head, value_dim);
      }
      op.dsinks[0][head] -= static_cast<float>(sum);
    });
  };
}

constexpr Kernel kKernels[] = {
    {"attention_backward", attention_backward<float>, attention_backward<BFloat16>},
    {"attention_sink_gradient", attention_sink_gradient<float>, attention_sink_gradient<BFloat16>},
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

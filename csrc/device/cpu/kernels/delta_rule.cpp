// The gated delta rule, in the terms of core/delta_rule.h. A thread takes the heads that share
// their keys through one sequence, so their states stay in its cache, and K K^T and Q K^T are made
// once.
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/delta_rule.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/tile-inl.h"
#include "device/operands/delta_rule.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChunk = kDeltaChunk;
using operands::DeltaChunk;
using Tile = Matrix<float>;
using PerToken = std::array<float, kChunk>;

/// What a matmul may skip, since all its square matrices are triangles.
enum class Triangle : std::uint8_t { none, lower_factor, upper_factor, lower_result };

/// Sets `c` to `a` times `b`, or adds that to it. Rows of `b` and `c` are padded to whole strips.
template <Into kInto>
void multiply(Scalars a, const Tile& b, const Tile& c, Triangle triangle = Triangle::none) {
  constexpr int64_t kBand = int64_t{2} * kStripRows;
  Prefetcher nothing;
  for (int64_t col = 0; col < c.cols; col += kStrip) {
    const auto multiply_part = [&](Range rows, Range depth) {
      const float* start = a.data + rows.begin * a.row_stride + depth.begin * a.col_stride;
      multiply_strip<kInto>({start, a.row_stride, a.col_stride}, strip_of(rows_of(b, depth), col),
                            strip_of(rows_of(c, rows), col), nothing);
    };
    if (triangle == Triangle::none || triangle == Triangle::lower_result) {
      multiply_part({triangle == Triangle::none ? 0 : col, c.rows}, {0, b.rows});
      continue;
    }
    for (int64_t row = 0; row < c.rows; row += kBand) {
      const Range rows{row, std::min(row + kBand, c.rows)};
      multiply_part(rows, triangle == Triangle::lower_factor ? Range{0, rows.end}
                                                             : Range{rows.begin, b.rows});
    }
  }
}

/// Calls `body(row, columns)` for each vector of a tile, whose padding may be written too.
template <class Body>
HWY_INLINE void for_tile(const Tile tile, const Body& body) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t col = 0; col < round_up(tile.cols, kStrip); col += kLanes) {
      body(row, Columns<true>{col, kLanes});
    }
  }
}

void scale_rows(const Tile from, const PerToken& scales, const Tile to) {
  for_tile(to, [&](int64_t row, auto at)
                   SENNIT_INLINE { at.set(to[row], at.get(from[row]) * splat(scales[row])); });
}

/// The dot product of one row of two matrices.
template <class T>
float dot(const Matrix<T>& a, const Tile& b, int64_t row) {
  return sum_of({0, a.cols},
                [&](auto at) SENNIT_INLINE { return at.get(a[row]) * at.get(b[row]); });
}

/// `x` in the columns of a vector that lie before `end`, and 0 in the others, whatever they held.
HWY_INLINE Floats before(int64_t end, Columns<true> at, Floats x) {
  const Floats columns = hn::Iota(kFloats, 0) + splat(static_cast<float>(at.first));
  return hn::IfThenElseZero(columns < splat(static_cast<float>(end)), x);
}

/// What both passes keep in one thread's part of the workspace.
template <class T>
class ChunkWork {
 public:
  ChunkWork(const operands::DeltaRuleInputs<T>& in, float* workspace)
      : in_(in), workspace_(workspace) {}

  int64_t size() const { return size_; }

 protected:
  Tile take(int64_t rows, int64_t cols) {
    const int64_t start = std::exchange(size_, size_ + Scratch::size(rows, cols));
    return {workspace_ == nullptr ? nullptr : workspace_ + start, rows, cols, padded(cols)};
  }

  /// The parts of a tile that a chunk fills, which are smaller for a sequence's last.
  Tile tall(const Tile& tile) const { return tile.block(0, 0, rows_, tile.cols); }
  Tile square(const Tile& tile) const { return tile.block(0, 0, rows_, rows_); }
  /// One head's state, or its gradient.
  Tile state_of(const DeltaChunk& at) const {
    return states_.block(int64_t{at.head % in_.group} * in_.dim, 0, in_.dim, in_.value_dim);
  }

  void clear_states() { std::fill_n(states_.data, states_.rows * states_.stride, 0.0F); }

  void read_keys(const DeltaChunk& at) {
    rows_ = at.rows;
    pack(in_.keys_in(in_.q, at), q_);
    transpose(pack(in_.keys_in(in_.k, at), k_), turned_);
    const Tile keys = turned_.block(0, 0, in_.dim, rows_);
    multiply<Into::set>(as_is(k_), keys, square(kk_), Triangle::lower_result);
    multiply<Into::set>(as_is(q_), keys, square(qk_), Triangle::lower_result);
  }

  void read_gates(const DeltaChunk& at) {
    const Tile log_decay = in_.gates_in(in_.log_decay, at), beta = in_.gates_in(in_.beta, at);
    for (int64_t i = 0; i < rows_; ++i) {
      const float decay = std::exp(*log_decay[i]);
      beta_[i] = *beta[i];
      up_to_[i] = i == 0 ? decay : up_to_[i - 1] * decay;
      for_vectors({0, kChunk}, [&](auto lanes) SENNIT_INLINE {
        lanes.set(between_[i], i == 0 ? zeros() : lanes.get(between_[i - 1]) * splat(decay));
      });
      between_[i][i] = 1;
    }
    std::copy_n(between_[rows_ - 1], rows_, after_.begin());
  }

  /// Sets `weights_` to D * Q K^T.
  void weigh_scores() {
    for_tile(square(weights_), [&](int64_t i, auto at) SENNIT_INLINE {
      at.set(weights_[i], before(i + 1, at, at.get(between_[i]) * at.get(qk_[i])));
    });
  }

  /// Sets a state, or its gradient, to what is left of it at the chunk's other end.
  void decay(const Tile state) const {
    const Floats share = splat(up_to_[rows_ - 1]);
    for_tile(state, [&](int64_t row, auto at)
                        SENNIT_INLINE { at.set(state[row], at.get(state[row]) * share); });
  }

  const operands::DeltaRuleInputs<T>& in_;
  float* workspace_;
  int64_t size_ = 0, rows_ = 0;
  PerToken beta_{}, up_to_{}, after_{};  // beta, c and e
  const Tile states_ = take(int64_t{in_.group} * in_.dim, in_.value_dim);
  const Tile q_ = take(kChunk, in_.dim), k_ = take(kChunk, in_.dim);
  const Tile turned_ = take(std::max(in_.dim, in_.value_dim), std::max(in_.dim, kChunk));
  const Tile kk_ = take(kChunk, kChunk), qk_ = take(kChunk, kChunk);
  const Tile between_ = take(kChunk, kChunk);  // D
  const Tile weights_ = take(kChunk, kChunk), inverse_ = take(kChunk, kChunk);
  const Tile deltas_ = take(kChunk, in_.value_dim), spare_ = take(kChunk, in_.value_dim);
};

template <class T>
class ForwardWork : public ChunkWork<T> {
 public:
  using Operands = operands::DeltaRule<T>;

  ForwardWork(const Operands& op, float* workspace) : ChunkWork<T>(op, workspace), op_(op) {}

  void run(int64_t sequence, int first_head) {
    this->clear_states();
    for (int head = first_head; op_.first_state && head < first_head + op_.group; ++head) {
      copy_tile(op_.head_in(op_.first_state, head), this->state_of(op_.chunk(0, head)));
    }
    for (int64_t i = 0; i < op_.chunks; ++i) {
      const int64_t index = sequence * op_.chunks + i;
      this->read_keys(op_.chunk(index, first_head));
      for (int head = first_head; head < first_head + op_.group; ++head) {
        this->read_gates(op_.chunk(index, head));
        invert();
        advance(op_.chunk(index, head));
      }
    }
    for (int head = first_head; op_.last_state && head < first_head + op_.group; ++head) {
      copy_tile(this->state_of(op_.chunk(0, head)), op_.head_in(op_.last_state, head));
    }
  }

 private:
  /// By forward substitution: a row of T is that of I, less L times the rows above it.
  void invert() {
    const Tile lower = this->square(this->weights_), inverse = this->inverse_;
    for_tile(lower, [&](int64_t i, auto at) SENNIT_INLINE {
      at.set(lower[i], at.get(this->between_[i]) * at.get(this->kk_[i]) * splat(-this->beta_[i]));
    });
    for (int64_t i = 0; i < lower.rows; ++i) {
      std::fill_n(inverse[i], kChunk, 0.0F);
      for (int64_t col = 0; col < i; col += kStrip) {
        multiply_rows<Into::set, Lane::single, 1>({lower[i] + col, 0, 1},
                                                  inverse.block(col, col, i - col, kStrip),
                                                  inverse.block(i, col, 1, kStrip), nullptr);
      }
      inverse[i][i] = 1;
    }
  }

  void advance(const DeltaChunk& chunk) {
    const Tile state = this->state_of(chunk);
    const Tile deltas = this->tall(this->deltas_), spare = this->tall(this->spare_);
    const PerToken &beta = this->beta_, &up_to = this->up_to_;
    copy_tile(state, op_.state_in(op_.states, chunk));
    copy_tile(this->tall(this->inverse_), op_.inverse_in(op_.inverses, chunk));

    pack(op_.values_in(op_.v, chunk), deltas);
    multiply<Into::set>(as_is(this->k_), state, spare);
    for_tile(spare, [&](int64_t i, auto at) SENNIT_INLINE {
      at.set(spare[i],
             splat(beta[i]) * hn::NegMulAdd(splat(up_to[i]), at.get(spare[i]), at.get(deltas[i])));
    });
    multiply<Into::set>(as_is(this->inverse_), spare, deltas, Triangle::lower_factor);
    copy_tile(deltas, op_.values_in(op_.deltas, chunk));

    this->weigh_scores();
    multiply<Into::set>(as_is(this->q_), state, spare);
    scale_rows(spare, up_to, spare);
    multiply<Into::add>(as_is(this->weights_), deltas, spare, Triangle::lower_factor);
    copy_tile(spare, op_.values_in(op_.o, chunk), op_.scale);

    this->decay(state);
    scale_rows(deltas, this->after_, deltas);
    multiply<Into::add>(transposed(this->k_), deltas, state);
  }

  const Operands& op_;
};

template <class T>
class BackwardWork : public ChunkWork<T> {
 public:
  using Operands = operands::DeltaRuleBackward<T>;

  BackwardWork(const Operands& op, float* workspace) : ChunkWork<T>(op, workspace), op_(op) {}

  void run(int64_t sequence, int first_head) {
    this->clear_states();
    for (int64_t i = op_.chunks; i-- > 0;) {
      const int64_t index = sequence * op_.chunks + i;
      this->read_keys(op_.chunk(index, first_head));
      for (const Tile& sum : {dq_, dk_, dqk_, dkk_})
        std::fill_n(sum.data, kChunk * sum.stride, 0.0F);
      for (int head = first_head; head < first_head + op_.group; ++head) {
        const DeltaChunk chunk = op_.chunk(index, head);
        this->read_gates(chunk);
        solve(chunk);
        through_scores();
        through_states(chunk);
        write_gates(chunk);
        retreat(chunk);
      }
      write_keys(op_.chunk(index, first_head));
    }
  }

 private:
  /// Finds dB.
  void solve(const DeltaChunk& chunk) {
    const Tile d_o = this->tall(d_o_), spare = this->tall(this->spare_);
    pack(op_.values_in(op_.d_o, chunk), d_o);
    copy_tile(d_o, d_o, op_.scale);
    pack(op_.values_in(op_.deltas, chunk), this->deltas_);
    pack(op_.inverse_in(op_.inverses, chunk), this->inverse_);
    this->weigh_scores();
    multiply<Into::set>(as_is(this->k_), this->state_of(chunk), spare);
    scale_rows(spare, this->after_, spare);
    multiply<Into::add>(transposed(this->weights_), d_o, spare, Triangle::upper_factor);
    multiply<Into::set>(transposed(this->inverse_), spare, this->tall(db_), Triangle::upper_factor);
  }

  /// Adds this head's terms to dQK and dKK, and begins the gates' gradients.
  void through_scores() {
    const Tile by_output = this->square(this->weights_), by_delta = this->square(this->inverse_);
    const Tile turned = this->turned_.block(0, 0, op_.value_dim, this->rows_);
    transpose(this->tall(this->deltas_), turned);
    multiply<Into::set>(as_is(d_o_), turned, by_output, Triangle::lower_result);
    multiply<Into::set>(as_is(db_), turned, by_delta, Triangle::lower_result);
    PerToken columns{};
    for (int64_t i = 0; i < this->rows_; ++i) {
      Floats row = zeros(), dbeta = zeros();
      for (int64_t col = 0; col <= i; col += kLanes) {
        const Columns<true> at{col, kLanes};
        const Floats decay = at.get(this->between_[i]), kk = before(i, at, at.get(this->kk_[i]));
        const Floats dqk = before(i + 1, at, decay * at.get(by_output[i]));
        const Floats dlower = before(i, at, hn::Neg(decay) * at.get(by_delta[i]));
        const Floats dkk = dlower * splat(this->beta_[i]);
        at.add(dqk_[i], dqk);
        at.add(dkk_[i], dkk);
        const Floats spanned = hn::MulAdd(dkk, kk, before(i, at, dqk * at.get(this->qk_[i])));
        at.add(columns.data(), spanned);
        row += spanned;
        dbeta = hn::MulAdd(dlower, kk, dbeta);
      }
      from_here_[i] = total(row);
      dbeta_[i] = total(dbeta);
    }
    for (int64_t i = 0; i < this->rows_; ++i) from_here_[i] -= columns[i];
  }

  /// Adds the terms of dQ and dK that come through S and dS.
  void through_states(const DeltaChunk& chunk) {
    const Tile state = pack(op_.state_in(op_.states, chunk), state_),
               dstate = this->state_of(chunk);
    const Tile turned = this->turned_.block(0, 0, op_.value_dim, op_.dim), term = this->tall(term_);
    const auto add_term = [&](const Tile& sum, int64_t i, float scale) {
      for_vectors({0, term.cols},
                  [&](auto at) SENNIT_INLINE { at.add(sum[i], splat(scale) * at.get(term[i])); });
    };
    transpose(state, turned);
    multiply<Into::set>(as_is(d_o_), turned, term);
    for (int64_t i = 0; i < term.rows; ++i) {
      add_term(dq_, i, this->up_to_[i]);
      from_here_[i] += this->up_to_[i] * dot(this->q_, term, i);
    }
    multiply<Into::set>(as_is(db_), turned, term);
    const Matrix<T> v = op_.values_in(op_.v, chunk);
    for (int64_t i = 0; i < term.rows; ++i) {
      const float recalled = this->up_to_[i] * dot(this->k_, term, i);
      add_term(dk_, i, -this->up_to_[i] * this->beta_[i]);
      from_here_[i] -= this->beta_[i] * recalled;
      dbeta_[i] += dot(v, db_, i) - recalled;
    }
    transpose(dstate, turned);
    multiply<Into::set>(as_is(this->deltas_), turned, term);
    float spans = 0;
    for (int64_t row = 0; row < state.rows; ++row) spans += dot(state, dstate, row);
    spans *= this->up_to_[term.rows - 1];
    for (int64_t i = 0; i < term.rows; ++i) {
      add_term(dk_, i, this->after_[i]);
      from_before_[i] = spans;
      spans += this->after_[i] * dot(this->k_, term, i);
    }
  }

  void write_gates(const DeltaChunk& chunk) {
    const Tile dlog_decay = op_.gates_in(op_.dlog_decay, chunk),
               dbeta = op_.gates_in(op_.dbeta, chunk);
    float later = 0;
    for (int64_t i = this->rows_; i-- > 0;) {
      later += from_here_[i];
      *dlog_decay[i] = later + from_before_[i];
      *dbeta[i] = dbeta_[i];
    }
  }

  /// Writes dV, and takes dS to the chunk's start.
  void retreat(const DeltaChunk& chunk) {
    const Tile dstate = this->state_of(chunk), d_o = this->tall(d_o_), dv = this->tall(db_);
    scale_rows(dv, this->beta_, dv);
    copy_tile(dv, op_.values_in(op_.dv, chunk));
    this->decay(dstate);
    for_tile(dv, [&](int64_t i, auto at) SENNIT_INLINE {
      at.set(dv[i], at.get(dv[i]) * splat(-this->up_to_[i]));
      at.set(d_o[i], at.get(d_o[i]) * splat(this->up_to_[i]));
    });
    multiply<Into::add>(transposed(this->q_), d_o, dstate);
    multiply<Into::add>(transposed(this->k_), dv, dstate);
  }

  void write_keys(const DeltaChunk& chunk) {
    const Tile q = this->tall(this->q_), k = this->tall(this->k_);
    const Tile dq = this->tall(dq_), dk = this->tall(dk_);
    multiply<Into::add>(as_is(dqk_), k, dq, Triangle::lower_factor);
    multiply<Into::add>(transposed(dqk_), q, dk, Triangle::upper_factor);
    multiply<Into::add>(as_is(dkk_), k, dk, Triangle::lower_factor);
    multiply<Into::add>(transposed(dkk_), k, dk, Triangle::upper_factor);
    copy_tile(dq, op_.keys_in(op_.dq, chunk));
    copy_tile(dk, op_.keys_in(op_.dk, chunk));
  }

  const Operands& op_;
  /// A log-decay's gradient is the sum of `from_here_` from its token on, and its `from_before_`.
  PerToken from_here_{}, from_before_{}, dbeta_{};
  const Tile state_ = this->take(op_.dim, op_.value_dim);
  const Tile d_o_ = this->take(kChunk, op_.value_dim), db_ = this->take(kChunk, op_.value_dim);
  const Tile dq_ = this->take(kChunk, op_.dim), dk_ = this->take(kChunk, op_.dim);
  const Tile term_ = this->take(kChunk, op_.dim);
  const Tile dqk_ = this->take(kChunk, kChunk), dkk_ = this->take(kChunk, kChunk);
};

template <class Pass>
Work for_key_heads(Binding& call) {
  const typename Pass::Operands op(call);
  const int64_t size = Pass(op, nullptr).size(), key_heads = op.heads / op.group;
  call.reserve(size * call.pool().size());
  return [=](const Context& context) {
    context.pool.share(op.sequences * key_heads, op.v.size() * op.dim,
                       [&](int64_t task, int thread) {
                         Pass(op, context.workspace() + thread * size)
                             .run(task / key_heads, static_cast<int>(task % key_heads) * op.group);
                       });
  };
}

constexpr Kernel kKernels[] = {
    {"delta_rule", for_key_heads<ForwardWork<float>>, for_key_heads<ForwardWork<BFloat16>>},
    {"delta_rule_backward", for_key_heads<BackwardWork<float>>,
     for_key_heads<BackwardWork<BFloat16>>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> delta_rule_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

// Causal attention, a block of queries against a block of keys at a time. Scores are kept times
// log2(e), so that their exponentials have base 2. A tile of them has a row for each key, so
// vectors run along the queries, and a softmax needs no sums across lanes.
#if defined(SENNIT_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SENNIT_ATTENTION_INL_H
#undef SENNIT_ATTENTION_INL_H
#else
#define SENNIT_ATTENTION_INL_H
#endif

#include "device/cpu/kernels/lanes-inl.h"
#include "device/operands/attention.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {

constexpr int64_t kBlock = 96;
static_assert(kBlock % kStrip == 0 && kBlock % kStripRows == 0);

inline Range block_of(int64_t index, int64_t length, int64_t size = kBlock) {
  return {index * size, std::min((index + 1) * size, length)};
}

/// One head, numbered through all the sequences: a row for each position.
template <class T>
Matrix<T> head_of(const Matrix<T>& all, int64_t sequences, int64_t heads, int64_t head) {
  const int64_t length = all.rows / sequences, dim = all.cols / heads;
  return all.block(head / heads * length, head % heads * dim, length, dim);
}

/// A block of the queries of one head. A *unit* is one KV head of one sequence, and its *members*
/// are the query heads that use it.
struct QueryTask {
  int64_t unit, member;
  Range rows;
};

/// What the forward and the backward pass share.
struct AttentionProblem : operands::AttentionSettings {
  explicit AttentionProblem(const AttentionSettings& settings) : AttentionSettings(settings) {}

  /// In elements of streaming work.
  int64_t cost() const { return int64_t{sequences} * length * heads * dim * key_length / 16; }

  int64_t units() const { return int64_t{sequences} * heads / group; }
  /// Within its sequence.
  int64_t head_number(const QueryTask& task) const {
    return (task.unit * group + task.member) % heads;
  }

  /// Some rows of a unit's KV head, and those of a task. Past the last unit there are none.
  template <class T>
  Matrix<T> kv_rows(const Matrix<T>& all, int64_t unit, Range rows) const {
    if (unit >= units()) return {};
    return rows_of(head_of(all, sequences, heads / group, unit), rows);
  }
  template <class T>
  Matrix<T> query_rows(const Matrix<T>& all, const QueryTask& task) const {
    if (task.unit >= units()) return {};
    return rows_of(head_of(all, sequences, heads, task.unit * group + task.member), task.rows);
  }

  int64_t query_blocks = ceil_div(length, kBlock), key_blocks = ceil_div(key_length, kBlock);
  /// A dot product times this is a score, or what a soft cap's tanh takes.
  float dot_scale = soft_cap > 0 ? scale / soft_cap : scale* kLog2E;
};

/// A unit's keys and values, packed once for all of its queries. Their own rows lie too far apart
/// to be read again by each block.
template <Lane kLane, bool kBackward>
struct PackedKeys {
  static int64_t size(const AttentionProblem& p) {
    const auto across = [&](int64_t dim) { return Scratch::size(p.key_length, in_lanes(dim)); };
    const auto down = [&](int64_t dim) { return Scratch::size(in_lanes(p.key_length), dim); };
    return across(p.dim) + (kBackward ? across(p.value_dim) : down(p.value_dim)) +
           (kKeysTwice ? down(p.dim) : 0);
  }

  /// Whether the second-level cache keeps them from one block of queries to the next.
  static bool stay_cached(const AttentionProblem& p) { return size(p) <= kCachedFloats; }

  /// Fills `all`, which has space for every unit.
  template <class T>
  static void pack_all(const AttentionProblem& p, const ThreadPool& pool, const Matrix<T>& k,
                       const Matrix<T>& v, float* all) {
    pool.share(p.units() * p.key_blocks, k.size() + v.size(), [&](int64_t task, int /*thread*/) {
      const int64_t unit = task / p.key_blocks;
      PackedKeys(p, all, unit).fill(p, k, v, unit, block_of(task % p.key_blocks, p.key_length));
    });
  }

  template <class T>
  void fill(const AttentionProblem& p, const Matrix<T>& all_k, const Matrix<T>& all_v, int64_t unit,
            Range keys) const {
    const auto own = [&](const Matrix<T>& x) { return p.kv_rows(x, unit, keys); };
    const Range lanes = lanes_of<kLane>(keys);
    pack_across<kLane>(own(all_k), rows_of(k_across, keys));
    if (kKeysTwice) pack_down<kLane>(own(all_k), rows_of(k_down, lanes));
    kBackward ? pack_across<kLane>(own(all_v), rows_of(v, keys))
              : pack_down<kLane>(own(all_v), rows_of(v, lanes));
  }

  PackedKeys(const AttentionProblem& p, float* all, int64_t place) {
    Scratch scratch(all + place * size(p));
    k_across = scratch.take(p.key_length, in_lanes(p.dim));
    k_down = kKeysTwice ? scratch.take(in_lanes(p.key_length), p.dim) : k_across;
    v = kBackward ? scratch.take(p.key_length, in_lanes(p.value_dim))
                  : scratch.take(in_lanes(p.key_length), p.value_dim);
  }

  /// Scores sum across the keys' features, and the queries' gradients down the keys.
  Matrix<float> k_across, k_down;
  /// The forward pass sums down the values, and the backward pass across them.
  Matrix<float> v;

 private:
  static constexpr int64_t kCachedFloats = 64 * 1024;
  static constexpr bool kKeysTwice = kBackward && kLane == Lane::pair;
  static int64_t in_lanes(int64_t numbers) { return ceil_div(numbers, kPerLane<kLane>); }
};

/// What the masks make of a block of queries. A `strip` is a number within the block, and a
/// `Matrix` is a strip of a tile, whose first row belongs to `first_key`.
template <int64_t kSize>
class QueryBlock {
 public:
  QueryBlock(const AttentionProblem& p, const QueryTask& task)
      : rows(task.rows), dropout_(p.dropout) {
    const int64_t sequence = task.unit * p.group / p.heads, head = p.head_number(task);
    for (int64_t i = 0; i < kSize; ++i) {
      first_keys_[i] = p.mask.first_key(sequence, rows.begin + i);
      last_keys_[i] = p.mask.last_key(rows.begin + i);
    }
    for (int64_t i = 0; dropout_.drops() && i < kSize; ++i) {
      const random::Key key = p.dropout_key(sequence, head, rows.begin + i);
      key_low_[i] = key;
      key_high_[i] = key >> 32;
    }
  }

  /// The keys that some query sees. They begin at an even one, since a lane may hold a pair.
  Range keys() const { return {first_keys_[0] & ~1, last_keys_[kSize - 1] + 1}; }
  Range keys_of(int64_t strip) const {
    return {first_keys_[strip] & ~1, last_keys_[strip + kStrip - 1] + 1};
  }
  /// Those of them in a block of keys.
  Range keys_in(int64_t block) const {
    return intersect(keys(), {block * kBlock, (block + 1) * kBlock});
  }

  /// The queries, numbered within the block, that see some of these keys.
  Range queries_of(Range keys) const {
    const auto below = [&](const std::int32_t* bounds, int64_t key) {
      return std::lower_bound(bounds, bounds + rows.size(), key) - bounds;
    };
    return {below(last_keys_, keys.begin), below(first_keys_, keys.end)};
  }

  /// Puts `filler` wherever a query does not see a key.
  void hide(const Matrix<float> scores, int64_t strip, int64_t first_key, float filler) const {
    const hn::RebindToSigned<decltype(kWords)> ints;
    const int64_t end = first_key + scores.rows;
    for (int64_t lane = 0; lane < kStrip; lane += kLanes) {
      const std::int32_t *firsts = first_keys_ + strip + lane, *lasts = last_keys_ + strip + lane;
      const auto fill = [&](int64_t key, auto hidden) SENNIT_INLINE {
        float* at = scores[key - first_key] + lane;
        store(at, hn::IfThenElse(hn::RebindMask(kFloats, hidden), splat(filler), load(at)));
      };
      for (int64_t key = first_key; key < std::min<int64_t>(firsts[kLanes - 1], end); ++key) {
        fill(key, hn::Set(ints, key) < hn::LoadU(ints, firsts));
      }
      for (int64_t key = std::max<int64_t>(lasts[0] + 1, first_key); key < end; ++key) {
        fill(key, hn::Set(ints, key) > hn::LoadU(ints, lasts));
      }
    }
  }

  /// Dropout's factors for one key and the vector of queries from `query` on.
  HWY_INLINE Floats kept(int64_t query, int64_t key) const {
    return drop_factors(dropout_, hn::LoadU(kWords, key_low_ + query),
                        hn::LoadU(kWords, key_high_ + query), splat_word(key));
  }

  const Range rows;

 private:
  operands::DropoutSite dropout_;
  HWY_ALIGN std::int32_t first_keys_[kSize] = {}, last_keys_[kSize] = {};
  HWY_ALIGN std::uint32_t key_low_[kSize] = {}, key_high_[kSize] = {};
};

/// Calls `use(row, col, 2^(score - offset))` for each vector of a strip. `offsets` has one for each
/// query.
template <class Use>
HWY_INLINE void for_weights(const Matrix<float> scores, const float* offsets, const Use& use) {
  const auto exponent = [&](int64_t row, int64_t col)
                            SENNIT_INLINE { return load(scores[row] + col) - load(offsets + col); };
  int64_t row = 0;
  for (; row + 1 < scores.rows; row += 2) {
    Floats x[] = {exponent(row, 0), exponent(row, kLanes), exponent(row + 1, 0),
                  exponent(row + 1, kLanes)};
    exp2_each(x);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(row + i / 2, i % 2 * kLanes, x[i]);
  }
  if (row < scores.rows) {
    use(row, 0, exp2_bounded(exponent(row, 0)));
    use(row, kLanes, exp2_bounded(exponent(row, kLanes)));
  }
}

/// Sets each vector of a strip to `change(row, col, vector)`.
template <class Change>
HWY_INLINE void update_strip(const Matrix<float> strip, const Change& change) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    store(strip[row], change(row, 0, load(strip[row])));
    store(strip[row] + kLanes, change(row, kLanes, load(strip[row] + kLanes)));
  }
}

/// The scores of the keys `k` and a strip of queries, which are columns.
template <Lane kLane>
void score(const AttentionProblem& p, const Matrix<float>& k, const Matrix<float>& q,
           const Matrix<float>& scores, Prefetcher& ahead) {
  multiply_strip<Into::set_scaled, kLane>(as_is(k), q, scores, ahead, &p.dot_scale);
  if (p.soft_cap == 0) return;
  const Floats cap = splat(p.soft_cap * kLog2E);
  update_strip(scores, [&](int64_t, int64_t, Floats x) SENNIT_INLINE { return cap * tanh(x); });
}

/// A range, numbered from the start of one that holds it.
inline Range within(Range outer, Range inner) {
  return {inner.begin - outer.begin, inner.end - outer.begin};
}

}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

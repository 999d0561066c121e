// Attention's forward pass, with a running softmax.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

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
    for (int64_t i = 0; p_.dropout.drops() && i < kBlock; ++i) {
      const random::Key key = p_.mask_key(head_, first_row + i);
      key_low_[i] = key;
      key_high_[i] = key >> 32;
    }
    for (int64_t i = 0; i < kBlock; ++i) {
      first_keys_[i] = p_.reach.first_key(sequence_, queries_.begin + i);
    }

    for (int64_t block = first_keys_[0] / kBlock; block * kBlock < queries_.end; ++block) {
      attend(p_.block(block), o);
    }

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
    for (int64_t strip = 0; strip < queries_.size() && first_keys_[strip] < keys.end;
         strip += kStrip) {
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
    const int64_t trail = first_keys_[query + kLanes - 1] - first_key;  // and so are earlier ones
    Floats peak = old_peak;
    for (int64_t j = 0; j < scores.rows; ++j) {
      Floats score = load(scores[j]) * unit;
      if (j > lead) {
        const auto hidden = hn::Iota(kFloats, 0) < splat(static_cast<float>(j - lead));
        score = hn::IfThenElse(hidden, splat(-kInfinity), score);
      }
      if (j < trail) {
        const hn::RebindToSigned<decltype(kWords)> ints;
        const auto hidden = hn::Set(ints, first_key + j) < hn::LoadU(ints, first_keys_ + query);
        score = hn::IfThenElse(hn::RebindMask(kFloats, hidden), splat(-kInfinity), score);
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
    if (const auto dropout = p_.dropout; dropout.drops()) {
      const Words low = hn::LoadU(kWords, key_low_ + query);
      const Words high = hn::LoadU(kWords, key_high_ + query);
      for (int64_t j = 0; j < scores.rows; ++j) {
        store(scores[j],
              load(scores[j]) * drop_factors(dropout, low, high, splat_word(first_key + j)));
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
  HWY_ALIGN std::int32_t first_keys_[kBlock] = {};
};

template <class T>
Work attention(Binding& call) {
  const operands::Attention<T> op(call);
  const Problem<T> p(op);
  const int64_t scratch = Forward<T>::scratch_size(p);
  call.reserve(scratch * call.team().size());
  return [=](const Context& context) {
    // A head's blocks are neighbours, which keeps its keys in the cache. The longest go first.
    context.team.share(p.blocks * p.sequences * p.heads, p.cost(), [&](int64_t task, int thread) {
      const int64_t head = task / p.blocks, block = p.blocks - 1 - task % p.blocks;
      Forward<T>(p, head / p.heads, head % p.heads, block,
                 Scratch(context.workspace() + thread * scratch))
          .run(op.o, op.statistics);
    });
  };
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

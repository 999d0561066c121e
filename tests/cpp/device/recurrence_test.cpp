// The short convolution and the gated delta rule, against their token-by-token definitions.
#include <cmath>
#include <utility>

#include "catch.h"
#include "core/arithmetic.h"
#include "core/delta_rule.h"
#include "sweeps.h"

namespace sennit::test {
namespace {

void check_convolution(DType dtype, int length, int history, int features, int taps,
                       bool restarts) {
  INFO(name_of(dtype) << " " << length << " " << history << " " << features << " " << taps);
  constexpr int64_t kSequences = 2;
  const Values x = noise({dtype, kSequences * (history + length), features});
  const Values w = noise({dtype, features, taps}), before = noise({f32, features, taps});
  const Values dy = noise({dtype, kSequences * length, features});
  const Values positions = tabulate({i32, dy.rows, 1}, [](auto r, auto) { return (r + 2) % 5; });
  Values y = constant(dy, 0), dx = constant(x, 0), dw = before;
  for (int64_t r = 0; r < y.rows; ++r) {
    const int64_t start = r / length * (history + length), own = start + history + r % length;
    for (int back = 0; back < taps && own - back >= start; ++back) {
      if (restarts && back > positions(r, 0)) break;
      for (int64_t c = 0; c < features; ++c) {
        y(r, c) += x(own - back, c) * w(c, taps - 1 - back);
        dx(own - back, c) += dy(r, c) * w(c, taps - 1 - back);
        dw(c, taps - 1 - back) += dy(r, c) * x(own - back, c);
      }
    }
  }
  Trial t;
  const Operand in = t.input(x), in_w = t.input(w), in_dy = t.input(dy);
  const Operand places = restarts ? t.input(positions) : Operand{};
  const Attributes rows{{"seq_len", length}, {"history", history}};
  t.call("causal_conv", {in, in_w, places}, {t.output(y)}, rows)
      .call("causal_conv_input_gradient", {in_dy, in_w, places}, {t.output(dx)}, rows)
      .call("causal_conv_weight_gradient", {in_dy, in, places}, {t.updated(before, dw)}, rows)
      .check();
}

TEST_CASE("a causal convolution stops at sequences and documents") {
  for (const DType dtype : {f32, bf16}) {
    for (const bool restarts : {false, true}) {
      check_convolution(dtype, 1, 0, 1, 1, restarts);
      check_convolution(dtype, 7, 0, 37, 4, restarts);
      check_convolution(dtype, 2, 4, 16, 4, restarts);
      check_convolution(dtype, 3, 0, 5, 6, restarts);
    }
    check_convolution(dtype, 97, 3, 173, 4, true);
  }
}

struct DeltaCase {
  DType dtype;
  int sequences, length, key_heads, heads, dim, value_dim;
  double decay = 0.05;  ///< the mean of minus its logarithm
};

/// The recurrence of core/delta_rule.h, and its gradients by the chain rule, a token at a time.
class Recurrence {
 public:
  static constexpr double kScale = 0.7;

  explicit Recurrence(const DeltaCase& c) : c_(c) {
    for (int64_t i = 0; i < log_decay.size(); ++i) {
      const bool restarts = i / c.heads % 53 == 40;
      log_decay.data[i] = restarts ? -1e4 : rounded(f32, -c.decay * std::abs(log_decay.data[i]));
      beta.data[i] = rounded(f32, 1 / (1 + std::exp(-beta.data[i])));
    }
    for (int sequence = 0; sequence < c.sequences; ++sequence) {
      for (int head = 0; head < c.heads; ++head) run(sequence * c.length, head);
    }
  }

 private:
  const DeltaCase c_;
  const int64_t rows_ = int64_t{c_.sequences} * c_.length;

 public:
  Values q = noise({c_.dtype, rows_, int64_t{c_.key_heads} * c_.dim});
  Values k =
      noise(q, 0.7 / std::sqrt(c_.dim), 0.3 / std::sqrt(c_.dim));  // alike, so T is far from I
  Values v = noise({c_.dtype, rows_, int64_t{c_.heads} * c_.value_dim}), d_o = noise(v);
  Values log_decay = noise({f32, rows_, c_.heads}), beta = noise(log_decay);
  Values o = constant(v, 0), dq = constant(q, 0), dk = dq, dv = o;
  Values dlog_decay = constant(beta, 0), dbeta = dlog_decay;

 private:
  template <class Body>
  void each(const Body& body) const {
    for (int i = 0; i < c_.dim; ++i) {
      for (int j = 0; j < c_.value_dim; ++j) body(i, j);
    }
  }

  void run(int first, int head) {
    const int key = head / (c_.heads / c_.key_heads) * c_.dim, value = head * c_.value_dim;
    Values state = constant({f32, c_.dim, c_.value_dim}, 0), dstate = state;
    Values errors = constant({f32, c_.length, c_.value_dim}, 0);
    std::vector<Values> decayed;
    for (int t = 0, r = first; t < c_.length; ++t, ++r) {
      for (double& x : state.data) x *= std::exp(log_decay(r, head));
      decayed.push_back(state);
      for (int j = 0; j < c_.value_dim; ++j) errors(t, j) = v(r, value + j);
      each([&](int i, int j) { errors(t, j) -= k(r, key + i) * state(i, j); });
      each([&](int i, int j) {
        state(i, j) += k(r, key + i) * beta(r, head) * errors(t, j);
        o(r, value + j) += kScale * q(r, key + i) * state(i, j);
      });
    }
    for (int t = c_.length - 1, r = first + t; t >= 0; --t, --r) {
      const double b = beta(r, head);
      each([&](int i, int j) {
        const double after = decayed[t](i, j) + k(r, key + i) * b * errors(t, j);
        dq(r, key + i) += kScale * d_o(r, value + j) * after;
        dstate(i, j) += kScale * q(r, key + i) * d_o(r, value + j);
        dk(r, key + i) += dstate(i, j) * b * errors(t, j);
        dbeta(r, head) += dstate(i, j) * k(r, key + i) * errors(t, j);
        dv(r, value + j) += dstate(i, j) * k(r, key + i) * b;
      });
      each([&](int i, int j) {
        dk(r, key + i) -= dv(r, value + j) * decayed[t](i, j);
        dstate(i, j) -= k(r, key + i) * dv(r, value + j);
        dlog_decay(r, head) += dstate(i, j) * decayed[t](i, j);
        dstate(i, j) *= std::exp(log_decay(r, head));
      });
    }
  }
};

void check_delta_rule(const DeltaCase& c) {
  INFO(name_of(c.dtype) << " " << c.length << " tokens, heads of " << c.dim << " by "
                        << c.value_dim);
  const Recurrence r(c);
  // In bf16, a result has passed through some five factors that were each rounded to 8 bits.
  const double tolerance = c.dtype == f32 ? 1e-5 : 5 * 0x1p-8;
  const Shape states{c.dtype, c.sequences * ceil_div(c.length, kDeltaChunk) * c.dim, r.v.cols};
  Trial t;
  std::vector<Operand> in{t.input(r.q), t.input(r.k), t.input(r.v), t.input(r.log_decay),
                          t.input(r.beta)};
  const std::vector<Operand> saved{t.opaque(states), t.opaque(r.v),
                                   t.opaque({c.dtype, r.v.rows, int64_t{c.heads} * kDeltaChunk})};
  const Attributes a{{"seq_len", c.length}, {"head_dim", c.dim}, {"scale", Recurrence::kScale}};
  t.call("delta_rule", in, {t.output(r.o, tolerance), saved[0], saved[1], saved[2]}, a);
  in.push_back(t.input(r.d_o));
  in.insert(in.end(), saved.begin(), saved.end());
  std::vector<Operand> out;
  for (const Values* each : {&r.dq, &r.dk, &r.dv, &r.dlog_decay, &r.dbeta}) {
    out.push_back(t.output(*each, tolerance));
  }
  out.push_back(t.opaque(states));
  t.call("delta_rule_backward", in, out, a).check();
}

void check_delta_rule_in_two_parts(const DeltaCase& c, int cut) {
  INFO(name_of(c.dtype) << " cut at " << cut);
  const Recurrence r(c);
  const double tolerance = c.dtype == f32 ? 1e-5 : 5 * 0x1p-8;
  Trial t;
  Operand state = t.input(constant({c.dtype, c.dim, r.v.cols}, 0));
  for (const auto& [first, length] : {std::pair(0, cut), {cut, c.length - cut}}) {
    const auto part = [first = first, length = length](const Values& all) {
      return tabulate({all.dtype, length, all.cols},
                      [&](auto i, auto j) { return all(first + i, j); });
    };
    const Operand last = t.opaque({c.dtype, c.dim, r.v.cols});
    t.call("delta_rule",
           {t.input(part(r.q)), t.input(part(r.k)), t.input(part(r.v)), t.input(part(r.log_decay)),
            t.input(part(r.beta)), std::exchange(state, last)},
           {t.output(part(r.o), tolerance),
            t.opaque({c.dtype, ceil_div(length, kDeltaChunk) * c.dim, r.v.cols}),
            t.opaque(part(r.v)), t.opaque({c.dtype, length, int64_t{c.heads} * kDeltaChunk}), last},
           {{"seq_len", length}, {"head_dim", c.dim}, {"scale", Recurrence::kScale}});
  }
  t.check();
}

TEST_CASE("the delta rule goes on from the state in which it stopped") {
  for (const DType dtype : {f32, bf16}) {
    check_delta_rule_in_two_parts({dtype, 1, 11, 1, 2, 13, 9}, 8);
    check_delta_rule_in_two_parts({dtype, 1, 80, 1, 1, 72, 80}, 70);
  }
}

TEST_CASE("each token gets the sum over its document, or its sequence") {
  constexpr int kLength = 150, kDocument = 41;
  const Values x = noise({f32, int64_t{2} * kLength, 1});
  const Values positions = tabulate(x, [](auto r, auto) { return (r % kLength + 3) % kDocument; });
  const auto sums_by = [&](auto document) {
    return tabulate(x, [&](int64_t row, auto) {
      double sum = 0;
      for (int64_t r = 0; r < x.rows; ++r) sum += document(r) == document(row) ? x(r, 0) : 0;
      return sum;
    });
  };
  const auto sequence = [](int64_t r) { return r / kLength; };
  const auto document = [](int64_t r) {
    return std::pair(r / kLength, (r % kLength + 3) / kDocument);
  };
  Trial t;
  const Operand in = t.input(x);
  t.call("document_sum", {in, t.input(positions)}, {t.output(sums_by(document))},
         {{"seq_len", kLength}})
      .call("document_sum", {in, {}}, {t.output(sums_by(sequence))}, {{"seq_len", kLength}})
      .check();
}

TEST_CASE("the chunked delta rule is the recurrence") {
  for (const DType dtype : {f32, bf16}) {
    check_delta_rule({dtype, 2, 3, 1, 1, 1, 1});
    check_delta_rule({dtype, 1, 133, 1, 2, 13, 9, 0.01});
    check_delta_rule({dtype, 1, 65, 1, 1, 72, 80});
  }
  check_delta_rule({f32, 2, 20, 2, 2, 8, 4, 30});
  check_delta_rule({bf16, 1, 9, 1, 1, kMostDeltaHeadDim, 8});
}

}  // namespace
}  // namespace sennit::test

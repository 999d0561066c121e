// Linear layers and attention, on any back end.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "catch.h"
#include "core/random.h"
#include "trial.h"

namespace sennit::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLongSum = 1e-5;

double dot(const double* a, int64_t a_step, const double* b, int64_t b_step, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i * a_step] * b[i * b_step];
  return sum;
}

void check_linear(DType dtype, int64_t n, int64_t in, int64_t out, bool poison = false) {
  INFO(n << " rows, " << in << " to " << out << " features");
  Values x = noise({dtype, n, in}), dy = noise({dtype, n, out});
  const Values w = noise({dtype, out, in}), bias = noise({dtype, 1, out});
  const Values before = noise({DType::f32, out, in});
  if (poison) {
    x(1, 2) = kNan;
    dy(2, 1) = kInfinity;
  }
  const double *xs = x.data.data(), *dys = dy.data.data(), *ws = w.data.data();
  const Values y =
      tabulate(dy, [&](auto r, auto c) { return dot(xs + r * in, 1, ws + c * in, 1, in); });
  const Values biased = tabulate(y, [&](auto r, auto c) { return y(r, c) + bias(0, c); });
  const Values dx =
      tabulate(x, [&](auto r, auto c) { return dot(dys + r * out, 1, ws + c, in, out); });
  const Values dw = tabulate(
      before, [&](auto r, auto c) { return before(r, c) + dot(dys + r, out, xs + c, in, n); });
  Trial t;
  const Operand in_x = t.input(x), in_w = t.input(w), in_dy = t.input(dy);
  t.call("linear", {in_x, in_w, {}}, {t.output(y, kLongSum)})
      .call("linear", {in_x, in_w, t.input(bias)}, {t.output(biased, kLongSum)})
      .call("linear_input_gradient", {in_dy, in_w}, {t.output(dx, kLongSum)})
      .call("linear_weight_gradient", {in_dy, in_x}, {t.updated(before, dw, kLongSum)})
      .check();
}

TEST_CASE("a linear layer's three products", "[products]") {
  // A size of 1 is a special case in libraries, and a long one spans several panels.
  constexpr std::array<int64_t, 3> kSizes[] = {
      {1, 1, 1},      {1, 19, 33},   {19, 1, 33},   {19, 33, 1},   {7, 5, 3},    {64, 64, 64},
      {131, 67, 101}, {2053, 5, 11}, {5, 2053, 11}, {11, 5, 2053}, {257, 21, 70}};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [n, in, out] : kSizes) check_linear(dtype, n, in, out);
    check_linear(dtype, 9, 21, 35, true);
  }
  // Many rows by a weight of several panels, or of a power-of-two width, may go by way of a copy.
  check_linear(DType::f32, 257, 790, 5);
  check_linear(DType::f32, 256, 3, 790);
  check_linear(DType::f32, 257, 512, 7);
  check_linear(DType::f32, 3074, 5, 19);
}

TEST_CASE("a linear layer may have no outputs, as an empty slice of a vocabulary does",
          "[products]") {
  check_linear(DType::f32, 4, 5, 0);
  check_linear(DType::bf16, 4, 5, 0);
}

struct Attention {
  int64_t sequences, length, heads, kv_heads, dim;
  double rate = 0, deviation = 1;
  int64_t window = 0;
  std::vector<int64_t> documents = {};  ///< their lengths, over and over, through all sequences

  int64_t position(int64_t row) const {
    if (documents.empty()) return row % length;
    for (std::size_t i = 0;; row -= documents[i++ % documents.size()]) {
      if (row < documents[i % documents.size()]) return row;
    }
  }
  /// The keys that a row sees, its own included.
  int64_t seen(int64_t row) const {
    return std::min({row % length + 1, position(row) + 1, window == 0 ? length : window});
  }
};

constexpr int64_t kSite = 3, kFirstRow = 640, kFirstHead = 2;

/// `o` is rounded for the backward pass, as the kernel gets it.
struct AttentionReference {
  AttentionReference(const Attention& a, Values& q, Values& k, Values& v, Values& dout,
                     double scale)
      : o(constant(q, 0)), dq(o), dk(constant(k, 0)), dv(dk) {
    const auto add = [&](double* to, double weight, const double* from) {
      for (int64_t d = 0; d < a.dim; ++d) to[d] += weight * from[d];
    };
    for (int64_t r = 0; r < q.rows; ++r) {
      for (int64_t h = 0; h < a.heads; ++h) {
        const int64_t seen = a.seen(r), start = r + 1 - seen;
        const int64_t col = h * a.dim, kv_col = h / (a.heads / a.kv_heads) * a.dim;
        const auto key =
            random::fold(random::fold(random::fold(kKey, kSite), kFirstHead + h), kFirstRow + r);
        const auto mask = [&](int64_t j) {
          const auto bits = random::mask_bits(key, start % a.length + j);
          return bits < random::drop_threshold(a.rate) ? 0 : 1 / (1 - a.rate);
        };
        std::vector<double> p(seen);
        for (int64_t j = 0; j < seen; ++j) {
          p[j] = scale * dot(&q(r, col), 1, &k(start + j, kv_col), 1, a.dim);
        }
        const double peak = *std::max_element(p.begin(), p.end());
        double sum = 0, delta = 0;
        for (double& score : p) sum += score = std::exp(score - peak);
        for (int64_t j = 0; j < seen; ++j) {
          p[j] /= sum;
          add(&o(r, col), p[j] * mask(j), &v(start + j, kv_col));
        }
        for (int64_t d = col; d < col + a.dim; ++d) delta += rounded(o.dtype, o(r, d)) * dout(r, d);
        for (int64_t j = 0; j < seen; ++j) {
          const double dp = mask(j) * dot(&dout(r, col), 1, &v(start + j, kv_col), 1, a.dim);
          add(&dq(r, col), scale * p[j] * (dp - delta), &k(start + j, kv_col));
          add(&dk(start + j, kv_col), scale * p[j] * (dp - delta), &q(r, col));
          add(&dv(start + j, kv_col), p[j] * mask(j), &dout(r, col));
        }
      }
    }
  }

  Values o, dq, dk, dv;
};

using Poison = std::function<void(Values& q, Values& k, Values& v, Values& dout)>;

void check_attention(const Attention& a, const Poison& poison = {}) {
  INFO(a.sequences << " x " << a.length << ", " << a.heads << "/" << a.kv_heads << " heads of "
                   << a.dim << ", rate " << a.rate << ", window " << a.window);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const int64_t rows = a.sequences * a.length;
    Values q = noise({dtype, rows, a.heads * a.dim}, a.deviation), dout = noise(q);
    Values k = noise({dtype, rows, a.kv_heads * a.dim}), v = noise(k);
    if (poison) poison(q, k, v, dout);
    const double scale = 1 / std::sqrt(a.dim);
    const AttentionReference want(a, q, k, v, dout, scale);
    const Attributes attributes{
        {"seq_len", a.length},      {"head_dim", a.dim}, {"scale", scale},
        {"rate", a.rate},           {"site", kSite},     {"first_row", kFirstRow},
        {"first_head", kFirstHead}, {"window", a.window}};
    // A score's rounding error grows with its size, and a weight's relative error is just that.
    const double tolerance = Trial::kClose * a.deviation;
    Trial t;
    const Operand in_q = t.input(q), in_k = t.input(k), in_v = t.input(v);
    const Operand key = a.rate > 0 ? t.input(key_words()) : Operand{};
    const auto position = [&](auto r, auto) { return a.position(r); };
    const Operand positions =
        a.documents.empty() ? Operand{} : t.input(tabulate({DType::i32, rows, 1}, position));
    const Operand statistics = t.opaque({DType::f32, rows, a.heads});
    t.call("attention", {in_q, in_k, in_v, key, positions},
           {t.output(want.o, tolerance), statistics}, attributes)
        .call("attention_backward",
              {t.input(dout), in_q, in_k, in_v, t.input(want.o), statistics, key, positions},
              {t.output(want.dq, tolerance), t.output(want.dk, tolerance),
               t.output(want.dv, tolerance)},
              attributes)
        .check();
  }
}

TEST_CASE("attention at any length, head size and grouping") {
  check_attention({3, 2, 2, 2, 1});
  check_attention({2, 17, 4, 2, 8});
  check_attention({3, 64, 2, 1, 32});
  check_attention({2, 65, 3, 3, 5});
  check_attention({1, 163, 3, 1, 24});
  check_attention({1, 130, 1, 1, 64});
  check_attention({3, 131, 2, 1, 4});
  check_attention({1, 35, 2, 2, 81});
}

TEST_CASE("attention drops by the logical position") {
  check_attention({3, 19, 4, 2, 8, 0.3});
  check_attention({1, 141, 2, 1, 16, 0.6});
}

TEST_CASE("attention sees no further back than its window") {
  check_attention({2, 17, 4, 2, 8, 0, 1, 2});
  check_attention({2, 17, 1, 1, 8, 0, 1, 40});
  check_attention({1, 200, 1, 1, 8, 0, 1, 65});
  check_attention({3, 131, 2, 1, 4, 0.3, 1, 21});
}

TEST_CASE("attention stops where a document begins") {
  check_attention({3, 19, 4, 2, 8, 0, 1, 0, {5, 1, 1, 9}});
  check_attention({1, 200, 1, 1, 8, 0, 60, 0, {64, 63, 2, 71}});
  check_attention({3, 131, 2, 1, 4, 0.3, 1, 50, {150, 7, 33}});
}

TEST_CASE("attention never reads the tiles that its mask hides") {
  const auto poison = [](Values&, Values&, Values& v, Values& dout) {
    v(0, 0) = kNan;
    dout(127, 1) = kNan;
  };
  check_attention({1, 128, 1, 1, 2, 0, 1, 0, {64}}, poison);
}

TEST_CASE("attention takes scores whose exponentials overflow") {
  check_attention({1, 150, 2, 1, 8, 0, 60});
}

TEST_CASE("attention passes on a NaN, to its own head and sequence alone") {
  const Attention a{2, 70, 2, 2, 6};
  check_attention(a, [](Values& q, Values&, Values&, Values&) { q(69, 1) = kNan; });
  check_attention(a, [](Values&, Values& k, Values&, Values&) { k(70, 7) = kNan; });
  check_attention(a, [](Values&, Values&, Values& v, Values&) { v(0, 7) = kInfinity; });
  check_attention(a, [](Values&, Values&, Values&, Values& dout) { dout(139, 0) = kNan; });
}

}  // namespace
}  // namespace sennit::test

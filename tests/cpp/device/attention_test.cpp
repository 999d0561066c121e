// Attention's whole contract against float64, on any back end.
#include <limits>

#include "attention_case.h"
#include "catch.h"

namespace sennit::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Poison = std::function<void(AttentionInputs&)>;

/// Tensor cores and bf16 instructions take their factors in bf16, so each weight of a sum (a
/// probability, or a score's gradient) is rounded by up to 2^-8 of itself. The sum then errs by at
/// most 2^-8 of the sum of its terms' sizes, which is a bound for each element and has no margin in
/// it.
constexpr double kWeightRounding = 0x1p-8;
/// Beside them, tanh is a quotient of exponentials. It errs by four of fp32's steps at 1, and a
/// score by the cap times that.
constexpr double kTanhError = 0x1p-21;

void check_attention(const AttentionCase& a, const Poison& poison = {}) {
  INFO(a.description());
  for (const DType dtype : {DType::f32, DType::bf16}) {
    AttentionInputs in(a, dtype);
    if (poison) poison(in);
    const AttentionReference want(a, in);
    // A score's rounding error grows with its size, and a weight's relative error is just that.
    const double tolerance = Trial::kClose * a.deviation;
    Trial t;
    const Operand q = t.input(in.q), k = t.input(in.k), v = t.input(in.v);
    const Operand dout = t.input(in.dout), o = t.input(want.o);
    const Operand sinks = a.has_sinks ? t.input(in.sinks) : Operand{};
    const Operand key = a.rate > 0 ? t.input(key_words()) : Operand{};
    const Operand positions = a.documents.empty() ? Operand{} : t.input(in.positions);
    const Operand statistics = t.output(want.statistics, tolerance);
    const bool on_tensor_cores = kHasTensorCores && dtype == DType::bf16;
    if (on_tensor_cores) t.allow(statistics, constant(want.statistics, a.soft_cap * kTanhError));
    const auto output = [&](const WeightedSums& sums) {
      const Operand operand = t.output(sums, tolerance);
      const auto error = [&](auto r, auto c) { return kWeightRounding * sums.sizes(r, c); };
      if (dtype == DType::bf16 && multiplies_in_bf16()) t.allow(operand, tabulate(sums, error));
      return operand;
    };
    t.call("attention", {q, k, v, sinks, key, positions}, {output(want.o), statistics},
           a.attributes());
    t.call("attention_backward", {dout, q, k, v, o, statistics, key, positions},
           {output(want.dq), output(want.dk), output(want.dv)}, a.attributes());
    if (a.has_sinks) {
      const Values before = noise(want.dsinks);
      const auto sum = [&](auto r, auto c) { return before(r, c) + want.dsinks(r, c); };
      t.call("attention_sink_gradient", {dout, o, statistics, sinks},
             {t.updated(before, tabulate(before, sum), tolerance)});
    }
    t.check();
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

TEST_CASE("attention takes wide heads, over several tiles") {
  check_attention(AttentionCase{1, 134, 2, 1, 128}.in_window(100).capped(5));
  check_attention(AttentionCase{1, 131, 1, 1, 192}.with_values(128).packed({90, 41}));
  check_attention(AttentionCase{1, 70, 1, 1, 256}.at(13).with_sinks().dropping(0.2));
}

TEST_CASE("attention takes heads just wider than a tiling") {
  check_attention({1, 5, 1, 1, 72});
  check_attention(AttentionCase{1, 5, 1, 1, 136}.with_values(8));
  check_attention(AttentionCase{1, 5, 1, 1, 8}.with_values(136));
  check_attention({1, 5, 1, 1, 264});
}

TEST_CASE("attention drops by the logical position") {
  check_attention(AttentionCase{3, 19, 4, 2, 8}.dropping(0.3));
  check_attention(AttentionCase{1, 141, 2, 1, 16}.dropping(0.6));
}

TEST_CASE("attention sees no further back than its window") {
  check_attention(AttentionCase{2, 17, 4, 2, 8}.in_window(2));
  check_attention(AttentionCase{2, 17, 1, 1, 8}.in_window(40));
  check_attention(AttentionCase{1, 200, 1, 1, 8}.in_window(65));
  check_attention(AttentionCase{3, 131, 2, 1, 4}.in_window(21).dropping(0.3));
}

TEST_CASE("attention stops where a document begins") {
  check_attention(AttentionCase{3, 19, 4, 2, 8}.packed({5, 1, 1, 9}));
  check_attention(AttentionCase{1, 200, 1, 1, 8}.packed({64, 63, 2, 71}).sharp(60));
  check_attention(AttentionCase{3, 131, 2, 1, 4}.packed({150, 7, 33}).in_window(50).dropping(0.3));
}

TEST_CASE("values have a width of their own") {
  check_attention(AttentionCase{2, 70, 4, 2, 24}.with_values(16));
  check_attention(AttentionCase{1, 67, 2, 1, 5}.with_values(37));
  check_attention(AttentionCase{1, 20, 1, 1, 192}.with_values(128));
}

TEST_CASE("queries stand at an offset in longer keys") {
  check_attention(AttentionCase{2, 64, 2, 1, 8}.at(64));
  check_attention(AttentionCase{2, 70, 2, 2, 8}.at(3));
  check_attention(AttentionCase{1, 1, 2, 1, 8}.at(130));
  check_attention(AttentionCase{1, 90, 2, 1, 8}.at(107).in_window(40).dropping(0.2));
  check_attention(AttentionCase{2, 50, 2, 1, 8}.at(81).packed({100, 20, 5}));
}

TEST_CASE("keys that follow the last query get no gradient") {
  check_attention(AttentionCase{2, 30, 2, 1, 8}.at(0, 5));
  check_attention(AttentionCase{2, 40, 2, 1, 8}.at(50, 110));
}

TEST_CASE("a soft cap bounds the scores") {
  check_attention(AttentionCase{2, 70, 2, 1, 8}.capped(1.5));
  check_attention(AttentionCase{1, 70, 2, 1, 8}.capped(50));
  check_attention(AttentionCase{1, 70, 2, 1, 8}.capped(30).sharp(20));
}

TEST_CASE("a sink takes its share of the softmax") {
  check_attention(AttentionCase{2, 70, 4, 2, 8}.with_sinks());
  check_attention(AttentionCase{1, 130, 2, 1, 8}.with_sinks().in_window(3));
  check_attention(AttentionCase{1, 9, 3, 1, 8}.with_sinks(), [](AttentionInputs& in) {
    in.sinks(0, 0) = -kInfinity;
    in.sinks(0, 1) = kNan;
  });
}

TEST_CASE("every part of the contract combines with every other") {
  check_attention(AttentionCase{2, 83, 4, 2, 16}
                      .with_values(24)
                      .at(59, 7)
                      .packed({90, 11, 40})
                      .in_window(45)
                      .capped(2)
                      .with_sinks()
                      .dropping(0.1));
}

TEST_CASE("threads share a KV head, whatever its mask hides") {
  check_attention(AttentionCase{1, 300, 2, 1, 8}.at(110, 100));
  check_attention(AttentionCase{2, 290, 1, 1, 8}.in_window(30).dropping(0.1));
  check_attention(AttentionCase{1, 200, 3, 1, 8}.at(301).packed({250, 97, 3}).capped(4));
}

TEST_CASE("where KV heads are many, each thread takes whole ones") {
  check_attention(AttentionCase{4, 101, 6, 3, 8}.with_values(4).at(6, 3).packed({70, 31}));
}

TEST_CASE("attention rescales its sums when later keys score higher") {
  check_attention(AttentionCase{1, 300, 1, 1, 8}.sharp(20), [](AttentionInputs& in) {
    for (int64_t row = 0; row < 150; ++row) in.k(row, 0) = in.k(row, 1) = in.k(row, 2) = 0;
  });
}

TEST_CASE("attention never reads the tiles that its mask hides") {
  check_attention(AttentionCase{1, 128, 1, 1, 2}.packed({64}), [](AttentionInputs& in) {
    in.v(0, 0) = kNan;
    in.dout(127, 1) = kNan;
  });
}

TEST_CASE("attention takes scores whose exponentials overflow") {
  check_attention(AttentionCase{1, 150, 2, 1, 8}.sharp(60));
  check_attention(AttentionCase{1, 270, 1, 1, 8}.sharp(4));
}

TEST_CASE("attention passes on a NaN, to its own head and sequence alone") {
  const AttentionCase a{2, 70, 2, 2, 6};
  check_attention(a, [](AttentionInputs& in) { in.q(69, 1) = kNan; });
  check_attention(a, [](AttentionInputs& in) { in.k(70, 7) = kNan; });
  check_attention(a, [](AttentionInputs& in) { in.v(0, 7) = kInfinity; });
  check_attention(a, [](AttentionInputs& in) { in.dout(139, 0) = kNan; });
}

}  // namespace
}  // namespace sennit::test

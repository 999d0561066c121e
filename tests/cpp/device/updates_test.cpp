// The kernels of Muon, of state in bf16, of the average, and of QK-clip.
#include <cmath>

#include "catch.h"
#include "core/box.h"
#include "core/newton_schulz.h"
#include "core/random.h"
#include "sweeps.h"

namespace sennit::test {
namespace {

constexpr double kUpdate = 7, kSite = 12345, kFirstRow = 3, kFirstColumn = 5;

Values sum_of_squares(double value) { return constant({DType::f64, 1, 1}, value); }

Values as(DType dtype, Values values) {
  values.dtype = dtype;
  return values;
}

Attributes located(const Attributes& attributes) {
  return attributes.with("site", kSite)
      .with("first_row", kFirstRow)
      .with("first_column", kFirstColumn);
}

/// `slot` chooses the half of each element's random bits.
Values rounded_at_random(const Values& exact, int slot) {
  return tabulate({bf16, exact.rows, exact.cols}, [&](auto r, auto c) {
    const random::Key key = random::fold(random::fold(kSite, kUpdate), kFirstRow + r);
    const std::uint32_t bits = random::mask_bits(key, kFirstColumn + c);
    return round_at_random(static_cast<float>(exact(r, c)), bits >> 16 * slot & 0xffffU);
  });
}

/// Sixteenths, so that the sums of a few are exact in fp32 and their rounding is known.
Values coarse(Shape shape, double mean = 0) {
  Values values = noise(shape, 1, mean);
  for (double& value : values.data) value = std::round(value * 16) / 16;
  return values;
}

TEST_CASE("stochastic rounding goes up as often as a number is on the way there") {
  int ups = 0;
  for (std::uint32_t draw = 0; draw < 65536; ++draw) {
    const float value = round_at_random(1.001953125F, draw);
    REQUIRE((value == 1 || value == 1.0078125F));
    ups += value > 1 ? 1 : 0;
  }
  CHECK(ups == 16384);
  CHECK(round_at_random(-INFINITY, 0xffff) == -INFINITY);
  CHECK(std::isnan(round_at_random(NAN, 0xffff)));
}

TEST_CASE("adamw rounds moments in bf16 by position, after it has used them") {
  for_shapes(
      [](Shape shape) {
        const Values g = coarse(shape), master = noise(shape);
        const Values mean = coarse({bf16, shape.rows, shape.cols}), variance = coarse(mean, 8);
        const auto each = [&](const auto& value) { return tabulate(shape, value); };
        const Values m = each([&](auto r, auto c) { return (63 * mean(r, c) + g(r, c)) / 64; });
        const Values v =
            each([&](auto r, auto c) { return (31 * variance(r, c) + g(r, c) * g(r, c)) / 32; });
        const Values w = each(
            [&](auto r, auto c) { return master(r, c) - m(r, c) / (std::sqrt(v(r, c)) + 0.5); });
        Trial t;
        t.call("adamw", {t.input(g), t.input({{f32, 1, 4}, {1, 1, 1, kUpdate}}), {}},
               {t.updated(master, w),
                t.updated(mean, rounded_at_random(m, 0), Trial::kExact),
                t.updated(variance, rounded_at_random(v, 1), Trial::kExact),
                {}},
               located({{"beta1", 63.0 / 64},
                        {"beta2", 31.0 / 32},
                        {"eps", 0.5},
                        {"weight_decay", 0},
                        {"lr_scale", 1},
                        {"clip", 1e-9}}))
            .check();
      },
      {f32});
}

void check_direction(Shape shape, DType state, double squares) {
  const Shape wide{f32, shape.rows, shape.cols};
  const Values gradient = coarse(wide), before = coarse({state, shape.rows, shape.cols});
  // The clip is so large beside the 1e-6 in its formula that it halves the gradients exactly.
  const bool skipped = !std::isfinite(squares);
  const Values m = tabulate(wide, [&](auto r, auto c) {
    return skipped ? before(r, c) : (31 * before(r, c) + gradient(r, c) / 2) / 32;
  });
  const Values u = tabulate(shape, [&](auto r, auto c) {
    return skipped ? 0 : (31 * m(r, c) + gradient(r, c) / 2) / 32;
  });
  Trial t;
  t.call(
       "muon_direction",
       {t.input(gradient), t.input({{f32, 1, 2}, {0.5, kUpdate}}),
        t.input(sum_of_squares(squares))},
       {t.updated(before, state == f32 ? m : rounded_at_random(m, 0), Trial::kExact), t.output(u)},
       located({{"momentum", 31.0 / 32}, {"clip", 512}}))
      .check();
}

TEST_CASE("muon_direction clips, and takes Nesterov's step") {
  for (const DType state : {f32, bf16}) {
    for_shapes([&](Shape shape) { check_direction(shape, state, 1024 * 1024); });
    check_direction({bf16, 2, 37}, state, kNan);
  }
}

TEST_CASE("muon decays the weights and steps, unless the step is skipped") {
  for_shapes([](Shape shape) {
    for (const double squares : {4.0, kInfinity}) {
      const Values direction = noise(shape), master = noise({f32, shape.rows, shape.cols});
      const Values w = tabulate(master, [&](auto r, auto c) {
        return squares == 4 ? master(r, c) * (1 - 0.125 * 0.1) - 0.125 * direction(r, c)
                            : master(r, c);
      });
      Trial t;
      t.call("muon",
             {t.input(direction), t.input({{f32, 1, 1}, {0.25}}), t.input(sum_of_squares(squares))},
             {t.updated(master, w), shape.dtype == bf16 ? t.output(as(bf16, w)) : Operand{}},
             {{"weight_decay", 0.1}, {"lr_scale", 0.5}})
          .check();
    }
  });
}

Values product(const Values& a, const Values& b, bool transposes_b) {
  return tabulate({f32, a.rows, transposes_b ? b.rows : b.cols}, [&](auto r, auto c) {
    // Tests are not optimised, and a call for each term would be most of this suite's time.
    const double *left = &a.data[r * a.cols], *right = &b.data[transposes_b ? c * b.cols : c];
    const int64_t step = transposes_b ? 1 : b.cols;
    double sum = 0;
    for (int64_t k = 0; k < a.cols; ++k) sum += left[k] * right[k * step];
    return sum;
  });
}

Values orthogonalized(Values x) {
  const double norm = std::sqrt(sum_over(x.size(), [&](auto i) { return x.data[i] * x.data[i]; }));
  for (double& value : x.data) value /= std::max(norm, 1e-7);
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Values gram = product(x, x, true), once = product(gram, x, false),
                 twice = product(gram, once, false);
    for (int64_t i = 0; i < x.size(); ++i)
      x.data[i] = 3.4445 * x.data[i] - 4.7750 * once.data[i] + 2.0315 * twice.data[i];
  }
  for (double& value : x.data) value *= 0.2 * std::sqrt(std::max(x.rows, x.cols));
  return x;
}

/// The parts of tensor ranks, end to end.
Values joined(const Values& matrix, int parts) {
  Values row{{matrix.dtype, 1, matrix.size()}};
  for (int part = 0; part < parts; ++part) {
    const Range columns = part_of(matrix.cols, parts, part);
    for (int64_t r = 0; r < matrix.rows; ++r) {
      for (int64_t c = columns.begin; c < columns.end; ++c) row.data.push_back(matrix(r, c));
    }
  }
  return row;
}

void check_orthogonalize(const Values& x, const Values& expected, int parts) {
  INFO(name_of(x.dtype) << " " << x.rows << " by " << x.cols << " in " << parts);
  // The iteration's slope is up to 10 at the singular values here, and it rounds fifteen times.
  const double tolerance = x.dtype == f32 ? 2e-5 : kHasTensorCores ? 0.1 : 2e-5;
  const int64_t scratch = newton_schulz::ScratchSizes{x.rows, x.cols}.bytes(f32) / size_of(f32);
  Trial t;
  t.align(8);
  t.call("orthogonalize", {},
         {t.updated(joined(x, parts), joined(expected, parts), tolerance),
          t.opaque({f32, 1, scratch})},
         {{"rows", x.rows}, {"columns", x.cols}, {"column_parts", parts}})
      .check();
}

TEST_CASE("orthogonalize is Newton-Schulz's iteration on the whole matrix") {
  const double scale = 0.2 * std::sqrt(3);
  check_orthogonalize({{f32, 3, 2}, {3, 0, 0, 4, 0, 0}},
                      {{f32, 3, 2}, {0.722876 * scale, 0, 0, 1.119204 * scale, 0, 0}}, 1);
  for (const DType dtype : {f32, bf16}) {
    for (const auto& [rows, cols, parts] : {std::tuple{1, 9, 1}, {13, 50, 3}, {70, 16, 2}}) {
      const Values x = noise({dtype, rows, cols}, 1e-3);
      check_orthogonalize(x, orthogonalized(x), parts);
    }
    check_orthogonalize(constant({dtype, 4, 6}, 0), constant({dtype, 4, 6}, 0), 1);
  }
  if (kHasTensorCores) return;
  // Their symmetric products have several bands, and several strips.
  for (const Values& large : {noise({f32, 263, 400}), noise({f32, 150, 75})})
    check_orthogonalize(large, orthogonalized(large), 4);
}

TEST_CASE("average moves towards the weights, copies them at first, and skips a bad step") {
  for_shapes(
      [](Shape shape) {
        for (const auto& [share, squares] : {std::pair{0.25, 1.0}, {1.0, 1.0}, {0.25, kNan}}) {
          const Values master = noise(shape), before = noise(shape);
          const double taken = std::isnan(squares) ? 0 : share;
          const Values after = tabulate(shape, [&](auto r, auto c) {
            return taken * master(r, c) + (1 - taken) * before(r, c);
          });
          Trial t;
          t.call(
               "average",
               {t.input(master), t.input({{f32, 1, 1}, {share}}), t.input(sum_of_squares(squares))},
               {t.updated(before, after, taken == 0.25 ? Trial::kClose : Trial::kExact)})
              .check();
        }
      },
      {f32});
}

TEST_CASE("attention_peaks adds a term for each row, and stays finite") {
  for (const double mean : {95.0, 1e4}) {
    const Values statistics = noise({f32, 300, 3}, 4, mean),
                 before = constant({DType::f64, 1, 3}, 2);
    const Values after = tabulate(before, [&](auto, auto head) {
      return 2 + sum_over(300, [&](auto r) {
               return std::exp(std::min(2 * (statistics(r, head) - 100), 680.0));
             });
    });
    Trial t;
    t.call("attention_peaks", {t.input(statistics)}, {t.updated(before, after)}, {{"limit", 100}})
        .check();
  }
}

}  // namespace
}  // namespace sennit::test

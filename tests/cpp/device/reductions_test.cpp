// Sums over rows, norms and the loss, on any back end.
#include <cmath>
#include <numbers>

#include "sweeps.h"

namespace sennit::test {
namespace {

/// `before`, plus the sum of each column of `term`.
Values plus_column_sums(const Values& before, int64_t rows,
                        const std::function<double(int64_t, int64_t)>& term) {
  return tabulate(before, [&](auto, auto c) {
    return before(0, c) + sum_over(rows, [&](auto r) { return term(r, c); });
  });
}

TEST_CASE("column_sum adds to its output") {
  for_shapes([](Shape shape) {
    const Values x = poisoned(noise(shape)), before = noise({f32, 1, shape.cols});
    Trial t;
    const Values y = plus_column_sums(before, x.rows, x);
    t.call("column_sum", {t.input(x)}, {t.updated(before, y)}).check();
  });
}

constexpr double kEps = 1e-3;

Values norm_statistics(const Values& x, bool centered) {
  const auto width = static_cast<double>(x.cols);
  return tabulate({f32, x.rows, 2}, [&](auto r, auto which) {
    const double mean = centered ? sum_over(x.cols, [&](auto c) { return x(r, c); }) / width : 0;
    const double squares = sum_over(x.cols, [&](auto c) { return std::pow(x(r, c) - mean, 2); });
    return which == 0 ? mean : 1 / std::sqrt(squares / width + kEps);
  });
}

/// The same elements, with each `heads` rows side by side in one.
Values folded(Values values, int64_t heads) {
  values.rows /= heads;
  values.cols *= heads;
  return values;
}

/// Four rows make two of two heads each, and the others stay whole.
int64_t heads_for(const Shape& shape) { return shape.rows == 4 ? 2 : 1; }

TEST_CASE("norm is layer or RMS norm, of each head of the rounded sum") {
  for_shapes([](Shape shape) {
    for_options(shape, 4, [&](auto option) {
      const bool centered = option(0), biased = option(1), joined = option(2);
      const Shape row{shape.dtype, 1, shape.cols};
      const Values x = poisoned(noise(shape, 1, 3)), gain = noise(row);
      const Values bias = biased ? noise(row) : constant(row, 0);
      const Values residual = joined ? noise(shape) : constant(shape, 0);
      const Values sum = tabulate(
          shape, [&](auto r, auto c) { return rounded(shape.dtype, x(r, c) + residual(r, c)); });
      const Values statistics = norm_statistics(sum, centered);
      const Values y = tabulate(shape, [&](auto r, auto c) {
        return (sum(r, c) - statistics(r, 0)) * statistics(r, 1) * gain(0, c) + bias(0, c);
      });
      Trial t;
      const Attributes attributes{{"eps", kEps}, {"centered", centered}};
      const auto fold = [&](const Values& values) { return folded(values, heads_for(shape)); };
      const Operand in_gain = t.input(gain), in_bias = biased ? t.input(bias) : Operand{};
      const Operand fused = t.output(fold(y));
      t.call("norm",
             {t.input(fold(x)), in_gain, in_bias, joined ? t.input(fold(residual)) : Operand{}},
             {fused, t.output(fold(statistics)),
              joined && option(3) ? t.output(fold(sum), Trial::kExact) : Operand{}},
             attributes);
      if (joined && shape.rows != 5) {  // a NaN equals nothing
        const Operand apart = t.output(fold(y));
        t.call("norm", {t.input(fold(sum)), in_gain, in_bias, {}},
               {apart, t.output(fold(statistics)), {}}, attributes);
        t.same_bits(fused, apart);
      }
      t.check();
    });
  });
}

void check_norm_backward(Shape shape) {
  for_options(shape, 4, [&](auto option) {
    const bool centered = option(0), added = option(1);
    const Values x = noise(shape, 1, 1), dy = poisoned(noise(shape));
    const Values gain = noise({shape.dtype, 1, shape.cols}), before = noise({f32, 1, shape.cols});
    const Values addend = added ? noise(shape) : constant(shape, 0);
    const Values statistics = norm_statistics(x, centered);
    const auto unit = [&](auto r, auto c) {
      return (x(r, c) - statistics(r, 0)) * statistics(r, 1);
    };
    const Values means = tabulate({f32, shape.rows, 2}, [&](auto r, auto which) {
      const auto term = [&](auto c) { return dy(r, c) * gain(0, c) * (which ? unit(r, c) : 1); };
      return which || centered ? sum_over(shape.cols, term) / static_cast<double>(shape.cols) : 0;
    });
    const Values dx = tabulate(shape, [&](auto r, auto c) {
      return (dy(r, c) * gain(0, c) - means(r, 0) - unit(r, c) * means(r, 1)) * statistics(r, 1) +
             addend(r, c);
    });
    const Values dgain =
        plus_column_sums(before, x.rows, [&](auto r, auto c) { return dy(r, c) * unit(r, c); });
    Trial t;
    const auto fold = [&](const Values& values) { return folded(values, heads_for(shape)); };
    const Operand in = t.input(fold(dy));
    t.call("norm_backward",
           {in, t.input(fold(x)), t.input(gain), t.input(fold(statistics)),
            added ? t.input(fold(addend)) : Operand{}},
           {t.output_over(in, fold(dx), 1e-5), option(2) ? t.updated(before, dgain) : Operand{},
            option(3) ? t.updated(before, plus_column_sums(before, x.rows, dy)) : Operand{}},
           {{"centered", centered}})
        .check();
  });
}

TEST_CASE("norm_backward gives the gradients of input, gain and bias") {
  for_shapes([](Shape shape) {
    if (shape.cols == 1) shape.cols = 7;  // the gradient of very few features is cancellation
    check_norm_backward(shape);
  });
  // On a GPU, these rows take part of a warp, two warps, and a block, for several turns each.
  check_norm_backward({bf16, 150, 128});
  check_norm_backward({bf16, 37, 768});
  check_norm_backward({f32, 9, 4099});
}

TEST_CASE("the loss joins slices of the vocabulary") {
  for_shapes([](Shape shape) {
    for_options(shape, 1, [&](auto option) {
      const int64_t rows = shape.rows, slices = option(0) ? 3 : 1, first_id = option(0) ? 50 : 0;
      const Shape column{f32, rows, 1};
      Values logits = poisoned(noise(shape, 3));
      if (rows == 5) logits(3, 1) = -kInfinity;
      // Some targets lie in the slices on either side.
      const Values targets = tabulate({i32, rows, 1}, [&](auto r, auto) {
        return first_id + (shape.cols + r * 2) % (shape.cols + 2) - 1;
      });
      const Values own = tabulate(column, [&](auto r, auto) {
        return std::log(sum_over(shape.cols, [&](auto c) { return std::exp(logits(r, c)); }));
      });
      Values parts = noise({f32, slices * rows, 1}, 2, 5);
      for (int64_t r = 0; r < rows; ++r) parts(slices / 2 * rows + r, 0) = own(r, 0);
      const Values lse = tabulate(column, [&](auto r, auto) {
        return std::log(sum_over(slices, [&](auto k) { return std::exp(parts(k * rows + r, 0)); }));
      });
      const auto target = [&](auto r) { return static_cast<int64_t>(targets(r, 0)) - first_id; };
      const Values loss = tabulate(column, [&](auto r, auto) {
        if (target(r) < 0 || target(r) >= shape.cols) return 0.0;
        const bool is_sure = slices * shape.cols == 1 && std::isfinite(lse(r, 0));
        return is_sure ? 0 : lse(r, 0) - logits(r, target(r));  // that is 0, without rounding
      });
      const Values dloss = noise(column);
      Values given = lse;  // as fp32, with the NaN that an infinite logit may have left in it
      for (double& value : given.data) value = std::isfinite(value) ? rounded(f32, value) : kNan;
      const Values dlogits = tabulate(shape, [&](auto r, auto c) {
        const double weight = targets(r, 0) < 0 ? 0 : dloss(r, 0);
        return weight * (std::exp(logits(r, c) - given(r, 0)) - (c == target(r) ? 1 : 0));
      });
      const Values dlse = tabulate(shape, [&](auto r, auto c) {
        return dloss(r, 0) * std::exp(logits(r, c) - given(r, 0));
      });
      Trial t;
      const Operand in = t.input(logits), in_targets = t.input(targets);
      t.call("logsumexp", {in}, {t.output(own)})
          .call("cross_entropy", {in, in_targets, t.input(parts)}, {t.output(loss), t.output(lse)},
                {{"first_id", first_id}})
          .call("cross_entropy_backward", {t.input(dloss), in, {}, t.input(given)},
                {t.output(dlse)}, {{"first_id", first_id}})
          .call("cross_entropy_backward", {t.input(dloss), in, in_targets, t.input(given)},
                {t.output_over(in, dlogits)}, {{"first_id", first_id}})
          .check();
    });
  });
}

TEST_CASE("one kernel gives the loss and its gradient, over a whole vocabulary") {
  for_shapes([](Shape shape) {
    const Shape column{f32, shape.rows, 1};
    const Values logits = poisoned(noise(shape, 3)), dloss = noise(column);
    // The targets include the last column, and -1 for a token that does not count.
    const Values targets = tabulate({i32, shape.rows, 1}, [&](auto r, auto) {
      return (shape.cols + r) % (shape.cols + 1) - 1;
    });
    const Values lse = tabulate(column, [&](auto r, auto) {
      const double sum = sum_over(shape.cols, [&](auto c) { return std::exp(logits(r, c)); });
      if (!std::isfinite(sum)) return kNan;
      return shape.cols == 1 ? logits(r, 0) : std::log(sum);  // a sure loss is 0, without rounding
    });
    const auto target = [&](auto r) { return static_cast<int64_t>(targets(r, 0)); };
    const Values loss = tabulate(
        column, [&](auto r, auto) { return target(r) < 0 ? 0 : lse(r, 0) - logits(r, target(r)); });
    const Values dlogits = tabulate(shape, [&](auto r, auto c) {
      const double weight = target(r) < 0 ? 0 : dloss(r, 0);
      return weight * (std::exp(logits(r, c) - lse(r, 0)) - (c == target(r) ? 1 : 0));
    });
    Trial t;
    const Operand in = t.input(logits);
    t.call("cross_entropy_backward", {t.input(dloss), in, t.input(targets), {}},
           {t.output_over(in, dlogits), t.output(loss)}, {{"first_id", 0}})
        .check();
  });
}

TEST_CASE("logsumexp takes logits whose exponentials overflow or vanish") {
  const Values logits{{f32, 3, 2}, {1000, 1000, -1000, -1000, -kInfinity, -kInfinity}};
  const Values y{{f32, 3, 1}, {1000 + std::numbers::ln2, -1000 + std::numbers::ln2, -kInfinity}};
  Trial t;
  t.call("logsumexp", {t.input(logits)}, {t.output(y)}).check();
}

}  // namespace
}  // namespace sennit::test

// The kernels that do part of a collective's work, on any back end.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "catch.h"
#include "core/int8.h"
#include "sweeps.h"

namespace sennit::test {
namespace {

constexpr int64_t kBlock = Int8Block::kElements, kWords = Int8Block::kWords;

/// The words of each row's blocks. The rows' values become those that the codes stand for.
Values encode(Values& x) {
  Values words = constant({i32, x.rows, x.cols / kBlock * kWords}, 0);
  for (int64_t index = 0; index < x.size() / kBlock; ++index) {
    const std::span values = std::span(x.data).subspan(index * kBlock, kBlock);
    const auto magnitude = [](double value) { return std::fabs(value); };
    const auto largest = static_cast<float>(magnitude(std::ranges::max(values, {}, magnitude)));
    Int8Block block{.scale = largest > 0 ? largest / 127 : 1};
    for (int64_t i = 0; i < kBlock; ++i) {
      const float code = std::rint(static_cast<float>(values[i]) * (1 / block.scale));
      block.codes[i] = static_cast<std::int8_t>(code);
      values[i] = code * block.scale;
    }
    std::ranges::copy(std::bit_cast<std::array<std::int32_t, kWords>>(block),
                      words.data.begin() + index * kWords);
  }
  return words;
}

TEST_CASE("sum_segments adds in fp32, and rounds once") {
  for_shapes([](Shape shape) {
    const int64_t segments = shape.size() < 1000 ? 7 : 1;
    const Values first = poisoned(noise(shape));
    const Values others = noise({shape.dtype, segments * shape.rows, shape.cols});
    const Values sum = tabulate(shape, [&](auto r, auto c) {
      return first(r, c) +
             sum_over(segments, [&](auto i) { return others(i * shape.rows + r, c); });
    });
    Trial t;
    t.call("sum_segments", {t.input(first), t.input(others)}, {t.output(sum)}).check();
  });
}

TEST_CASE("a block of int8 has the scale of its largest magnitude") {
  for (const DType dtype : {f32, bf16}) {
    const Values scattered = noise({dtype, 1, GENERATE(3, 300) * kBlock});
    const Values x = tabulate(scattered, [&](auto, auto c) {
      return c / kBlock == 1 ? 0
                             : std::ldexp(scattered(0, c), static_cast<int>(c / kBlock % 40) - 20);
    });
    Values decoded = x;
    const Values words = encode(decoded);
    Trial t;
    const Operand codes = t.output(words, Trial::kExact);
    t.call("encode_int8", {t.input(x)}, {codes})
        .call("decode_int8", {codes}, {t.output(decoded, Trial::kExact)})
        .check();
  }
}

TEST_CASE("decode_int8 sums the rows of its codes") {
  Values terms = noise({f32, 3, 5 * kBlock});
  const Values words = encode(terms);
  const Values sum = tabulate({f32, 1, terms.cols}, [&](auto, auto c) {
    return sum_over(terms.rows, [&](auto r) { return terms(r, c); });
  });
  Trial t;
  t.call("decode_int8", {t.input(words)}, {t.output(sum)}).check();
}

TEST_CASE("a block of int8 that is not finite stays so, and spoils no other") {
  Values x = constant({f32, 1, 3 * kBlock}, 127);
  x(0, 5) = kNan;
  x(0, 2 * kBlock + 100) = -kInfinity;
  const Values decoded = tabulate(x, [](auto, auto c) { return c / kBlock == 1 ? 127 : kNan; });
  Trial t;
  const Operand codes = t.opaque({i32, 1, 3 * kWords});
  t.call("encode_int8", {t.input(x)}, {codes})
      .call("decode_int8", {codes}, {t.output(decoded, Trial::kExact)})
      .check();
}

}  // namespace
}  // namespace sennit::test

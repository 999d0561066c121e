#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "core/box.h"
#include "core/error.h"

// Boxes of tensors that are stored in row-major order.
namespace sennit {

/// All of a tensor of one or two dimensions.
inline Box whole_box(std::span<const std::int64_t> shape) {
  expect(shape.size() == 1 || shape.size() == 2, "a tensor has one or two dimensions");
  return {{0, shape.size() == 2 ? shape.front() : 1}, {0, shape.back()}};
}

/// Whether `inner` is a box, perhaps an empty one, within `outer`.
constexpr bool lies_within(const Box& inner, const Box& outer) {
  const auto within = [](Range a, Range b) {
    return b.begin <= a.begin && a.begin <= a.end && a.end <= b.end;
  };
  return within(inner.rows, outer.rows) && within(inner.cols, outer.cols);
}

/// Such as "[0:4, 8:16]".
inline std::string format_box(const Box& box) {
  return fmt::format("[{}:{}, {}:{}]", box.rows.begin, box.rows.end, box.cols.begin, box.cols.end);
}

/// Calls `copy(from, to, count)`, in ascending order, for each longest run of the elements that
/// `source` and `target` share. `from` and `to` are row-major positions within the two.
template <class Copy>
void for_each_run(const Box& source, const Box& target, const Copy& copy) {
  const Box shared = intersect(source, target);
  if (shared.empty()) return;
  const std::int64_t rows_per_run = source.cols == target.cols ? shared.rows.size() : 1;
  for (std::int64_t row = shared.rows.begin; row < shared.rows.end; row += rows_per_run) {
    const auto position = [&](const Box& box) {
      return (row - box.rows.begin) * box.cols.size() + (shared.cols.begin - box.cols.begin);
    };
    copy(position(source), position(target), rows_per_run * shared.cols.size());
  }
}

}  // namespace sennit

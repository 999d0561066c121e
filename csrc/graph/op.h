#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

namespace sennit {

class Backward;
class Sharder;

/// An optional operand that is left out has the empty shape.
using Shapes = std::vector<Shape>;
constexpr bool present(const Shape& shape) { return shape.cols != 0; }

constexpr double footprint(const Shape& shape) {
  return static_cast<double>(shape.size() * size_of(shape.dtype));
}

/// Everything that the compiler knows of an op. Its kernel is the back end's row of the same name.
struct Op {
  enum class Kind : std::uint8_t {
    kernel,
    transfer,  ///< a collective over the tensor axis
    layout,    ///< only says where values lie, and seldom costs anything
  };

  std::string_view name;
  Kind kind = Kind::kernel;

  /// The outputs' shapes. Refuses inputs that do not fit.
  Shapes (*shape)(const Shapes& in, const Attributes&) = nullptr;
  /// Emits one tensor rank's part. Ops that only the compiler makes have no such rule.
  void (*shard)(Sharder&) = nullptr;
  /// Emits the inputs' gradients. Without a rule, no gradient passes.
  void (*gradient)(Backward&) = nullptr;
  /// Without a rule, the op costs the bytes that it moves, and is cheap to recompute.
  double (*flops)(const Shapes& in, const Attributes&) = nullptr;
  /// Without a rule, it moves each of its operands once.
  double (*bytes)(const Shapes& in, const Shapes& out) = nullptr;

  /// The input whose memory the first output may take.
  int overwrites = -1;
  /// The kernel adds to the outputs from this one on, instead of setting them.
  int adds_from = std::numeric_limits<int>::max();
  /// Each row of an output comes from the same row of the inputs, wherever that row lies.
  bool row_wise = false;
  /// If any input is fp32, as a loss is, the op runs in fp32 and not in the run's precision.
  bool widens = false;
};

/// "[tokens, 512]", for messages.
std::string to_string(const Shape& shape);

}  // namespace sennit

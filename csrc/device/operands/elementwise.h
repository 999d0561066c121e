#pragma once

#include "device/operands/dropout_site.h"

namespace sennit::operands {

/// How many of a call's rows are wanted. The count lies on the device, so it is for run time.
class LiveRows {
 public:
  /// Takes the call's next input, which is `live_rows`.
  explicit LiveRows(CallReader& call)
      : count_(call.optional_input<std::int32_t>("live_rows", {1, 1}).data) {}

  bool is_counted() const { return count_ != nullptr; }

  template <class T>
  SENNIT_PORTABLE Extent of(const Matrix<T>& matrix) const {
    return {count_ != nullptr ? *count_ : matrix.rows, matrix.cols};
  }

 private:
  const std::int32_t* count_;
};

template <class T, class To = T>
struct Unary {
  explicit Unary(CallReader& call)
      : x(call.input<T>("x")), live(call), y(call.output<To>("y", like(x))) {}

  Matrix<T> x;
  LiveRows live;
  Matrix<To> y;
};

/// A `b` of one row stands for as many as `a` has.
template <class T>
struct Binary {
  explicit Binary(CallReader& call)
      : a(call.input<T>("a")),
        b(call.input<T>("b", {kAny, a.cols})),
        live(call),
        y(call.output<T>("y", like(a))) {
    call.require(b.rows == a.rows || b.rows == 1, "'b' to have one row, or as many as 'a'");
    if (b.rows == 1) b.stride = 0;
  }

  Matrix<T> a, b;
  LiveRows live;
  Matrix<T> y;
};

/// Without a `b`, each element is compared with `value`.
template <class T>
struct Compare {
  explicit Compare(CallReader& call)
      : a(call.input<T>("a")),
        b(call.optional_input<T>("b", {kAny, a.cols})),
        live(call),
        y(call.output<T>("y", like(a))),
        value(call.attribute<float>("value")) {
    call.require(!b || b.rows == a.rows || b.rows == 1, "'b' to have one row, or as many as 'a'");
    if (b.rows == 1) b.stride = 0;
    using enum Relation;
    const auto relation = call.attribute<Relation>("relation");
    if_less = relation == less || relation == less_equal || relation == not_equal ? 1 : 0;
    if_equal = relation == less_equal || relation == greater_equal || relation == equal ? 1 : 0;
    if_greater = relation == greater || relation == greater_equal || relation == not_equal ? 1 : 0;
    if_unordered = relation == not_equal ? 1 : 0;
  }

  Matrix<T> a, b;
  LiveRows live;
  Matrix<T> y;
  float value, if_less, if_equal, if_greater, if_unordered;
};

template <class T>
struct Dropout {
  explicit Dropout(CallReader& call)
      : x(call.input<T>("x")),
        y(call.output<T>("y", like(x))),
        site(call, call.input<std::int32_t>("key", {1, 2})),
        first_row(call.attribute("first_row")),
        first_column(call.attribute("first_column")) {}

  SENNIT_PORTABLE random::Key row_key(std::int64_t row) const {
    return random::fold(site.key(), first_row + row);
  }

  Matrix<T> x, y;
  DropoutSite site;
  std::int64_t first_row, first_column;
};

/// Returns what `bind` does, with the call's `function` as its template argument.
template <class Bind>
auto with_function(const CallReader& call, const Bind& bind) {
  switch (call.attribute<Activation>("function")) {
    case Activation::gelu: return bind.template operator()<Activation::gelu>();
    case Activation::silu: return bind.template operator()<Activation::silu>();
    case Activation::relu: return bind.template operator()<Activation::relu>();
    case Activation::tanh: return bind.template operator()<Activation::tanh>();
    case Activation::sigmoid: return bind.template operator()<Activation::sigmoid>();
    case Activation::softplus: return bind.template operator()<Activation::softplus>();
  }
  fail("internal error: there is no activation function {}", call.attribute("function"));
}

template <class T>
struct Activate {
  explicit Activate(CallReader& call)
      : x(call.input<T>("x")),
        gate(call.optional_input<T>("gate", like(x))),
        live(call),
        y(call.output<T>("y", like(x))) {}

  Matrix<T> x, gate;
  LiveRows live;
  Matrix<T> y;
};

template <class T>
struct ActivateBackward {
  explicit ActivateBackward(CallReader& call)
      : dy(call.input<T>("dy")),
        x(call.input<T>("x", like(dy))),
        gate(call.optional_input<T>("gate", like(dy))),
        live(call),
        dx(call.output<T>("dx", like(dy))),
        dgate(call.optional_output<T>("dgate", like(dy))) {}

  Matrix<T> dy, x, gate;
  LiveRows live;
  Matrix<T> dx, dgate;
};

}  // namespace sennit::operands

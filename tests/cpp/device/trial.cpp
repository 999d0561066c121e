#include "trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "catch.h"
#include "core/fp8.h"
#include "core/random.h"

namespace sennit::test {
namespace {

using Bytes = std::vector<unsigned char>;

/// Repeated, it is a NaN in every type, so that a kernel is caught reading a guard, too.
constexpr unsigned char kGuard = 0xff;

/// Calls `use` with a value of the type that `dtype` names.
template <class Use>
void with_type(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::f32: return use(float{});
    case DType::bf16: return use(BFloat16{});
    case DType::f64: return use(double{});
    case DType::i32: return use(std::int32_t{});
    case DType::e4m3: return use(E4M3{});
    case DType::e5m2: return use(E5M2{});
    case DType::e8m0: return use(E8M0{});
  }
}

template <class T>
T encode(double value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return narrow(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, E8M0>) {
    return E8M0::of(static_cast<float>(value));
  } else if constexpr (std::is_class_v<T>) {
    return T::nearest(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

double decode(double value) { return value; }
double decode(BFloat16 value) { return widen(value); }
double decode(E4M3 code) { return code.value(); }
double decode(E5M2 code) { return code.value(); }
double decode(E8M0 code) { return code.value(); }

/// An operand on a device, with guards before, after and perhaps between its rows.
class Buffer {
 public:
  Buffer(Device& device, const Values& values, const Shape& shape, int64_t margin)
      : first_(margin > 0 ? margin : 64), tensor_{shape, shape.cols + margin} {
    before_.assign((first_ + shape.rows * tensor_.stride + 64) * size_of(shape.dtype), kGuard);
    with_type(shape.dtype, [&]<class T>(T) {
      const double* from = values.data.data();
      for (int64_t row = 0; row < values.rows; ++row) {
        T* to = reinterpret_cast<T*>(before_.data() + offset(row));
        for (int64_t col = 0; col < values.cols; ++col) to[col] = encode<T>(*from++);
      }
    });
    after = before_;
    memory_ = device.allocate(Tier::device, std::ssize(before_));
    tensor_.data = memory_.get() + offset(0);
  }

  const Tensor& tensor() const { return tensor_; }
  void upload(Stream& stream) { stream.copy(memory_.get(), before_.data(), std::ssize(before_)); }
  void download(Stream& stream) { stream.copy(after.data(), memory_.get(), std::ssize(after)); }

  bool unchanged() const { return after == before_; }

  bool guards_hold() const {
    Bytes restored = after;
    for (int64_t row = 0; row < tensor_.rows; ++row) {
      std::memcpy(&restored[offset(row)], &before_[offset(row)],
                  tensor_.cols * size_of(tensor_.dtype));
    }
    return restored == before_;
  }

  std::vector<double> values() const {
    std::vector<double> values(tensor_.size());
    with_type(tensor_.dtype, [&]<class T>(T) {
      double* to = values.data();
      for (int64_t row = 0; row < tensor_.rows; ++row) {
        const T* from = reinterpret_cast<const T*>(after.data() + offset(row));
        for (int64_t col = 0; col < tensor_.cols; ++col) *to++ = decode(from[col]);
      }
    });
    return values;
  }

  Bytes after;

 private:
  int64_t offset(int64_t row) const {
    return (first_ + row * tensor_.stride) * size_of(tensor_.dtype);
  }

  int64_t first_;
  Tensor tensor_;
  Bytes before_;
  Memory memory_;
};

/// Empty if the values agree, and otherwise the first that does not.
std::string mismatch(const std::vector<double>& actual, const Values& expected, double tolerance,
                     const Values& allowed) {
  const double *gots = actual.data(), *wants = expected.data.data();
  const int64_t count = expected.size();
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::fabs(wants[i]) > largest && std::isfinite(wants[i])) largest = std::fabs(wants[i]);
  }
  const double rounding = expected.dtype == DType::bf16 ? 0x1p-8 : 0;
  for (int64_t i = 0; i < count; ++i) {
    const double got = gots[i], want = wants[i];
    bool agrees = got == want;
    if (!agrees && tolerance == Trial::kExact) {
      agrees = std::isnan(want) ? std::isnan(got) : got == rounded(expected.dtype, want);
    } else if (!agrees) {
      const double bound = rounding * std::fabs(want) + tolerance * largest +
                           (allowed.data.empty() ? 0 : allowed.data[i]);
      agrees = std::isfinite(want) ? std::fabs(got - want) <= bound : !std::isfinite(got);
    }
    if (!agrees) {
      return fmt::format("({}, {}) of {} [{}, {}] is {}, not {}; the largest is {}",
                         i / expected.cols, i % expected.cols, name_of(expected.dtype),
                         expected.rows, expected.cols, got, want, largest);
    }
  }
  return "";
}

}  // namespace

Values tabulate(Shape shape, const std::function<double(int64_t, int64_t)>& element) {
  Values values = constant(shape, 0);
  double* to = values.data.data();
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t col = 0; col < shape.cols; ++col) *to++ = element(row, col);
  }
  return values;
}

Values constant(Shape shape, double value) {
  return {shape, std::vector<double>(shape.size(), value)};
}

Values noise(Shape shape, double deviation, double mean) {
  // Each test has a stream of its own, so that a new test changes no other's numbers.
  static std::map<random::Key, std::uint64_t> draws;
  const random::Key key = random::fold(0, Catch::getResultCapture().getCurrentTestName());
  std::uint64_t& drawn = draws[key];
  return tabulate(shape, [&](int64_t, int64_t) {
    return rounded(shape.dtype, mean + deviation * random::normal(key, drawn++));
  });
}

double rounded(DType dtype, double value) {
  with_type(dtype, [&]<class T>(T) { value = decode(encode<T>(value)); });
  return value;
}

Values key_words() {
  return tabulate({DType::i32, 1, 2}, [](int64_t, int64_t word) {
    return static_cast<std::int32_t>(kKey >> 32 * word);
  });
}

Operand Trial::add(Slot slot) {
  slots_.push_back(std::move(slot));
  return {static_cast<int>(slots_.size()) - 1};
}

Operand Trial::input(Values values) { return add({.before = std::move(values)}); }

Operand Trial::output(Values expected, double tolerance) {
  return updated({}, std::move(expected), tolerance);
}

Operand Trial::updated(Values before, Values expected, double tolerance) {
  return add({std::move(before), std::move(expected), tolerance});
}

Operand Trial::output_over(Operand input, Values expected, double tolerance) {
  return add({{}, std::move(expected), tolerance, input.index});
}

Operand Trial::opaque(Shape shape) { return add({.expected = {shape}}); }

Trial& Trial::call(std::string_view name, std::vector<Operand> inputs, std::vector<Operand> outputs,
                   Attributes attributes) {
  calls_.push_back({name, std::move(inputs), std::move(outputs), std::move(attributes)});
  return *this;
}

void Trial::check() const {
  const bool aliases =
      std::any_of(slots_.begin(), slots_.end(), [](const Slot& slot) { return slot.over >= 0; });
  for (const auto& device : devices()) {
    check(*device, false, aliases);
    check(*device, true, false);
  }
}

void Trial::check(Device& device, bool sliced, bool aliased) const {
  INFO(calls_.back().name << (sliced ? ", sliced" : ", dense") << (aliased ? ", aliased" : "")
                          << ", on " << device.description());
  const auto is_output = [](const Slot& slot) {
    return slot.expected.rows + slot.expected.cols > 0;
  };
  std::vector<std::shared_ptr<Buffer>> buffers;
  for (const Slot& slot : slots_) {
    // No two strides are alike.
    const int64_t margin = sliced ? alignment_ * (3 + 2 * std::ssize(buffers)) : 0;
    const Shape& shape = is_output(slot) ? slot.expected : slot.before;
    buffers.push_back(aliased && slot.over >= 0
                          ? buffers[slot.over]
                          : std::make_shared<Buffer>(device, slot.before, shape, margin));
  }
  const auto tensors = [&](const std::vector<Operand>& operands) {
    std::vector<Tensor> list;
    list.reserve(operands.size());
    for (const auto [index] : operands)
      list.push_back(index < 0 ? Tensor{} : buffers[index]->tensor());
    return list;
  };
  std::vector<std::unique_ptr<Operation>> operations;
  operations.reserve(calls_.size());
  for (const Call& call : calls_) {
    operations.push_back(
        device.bind({call.name, tensors(call.inputs), tensors(call.outputs), call.attributes}));
  }

  const auto stream = device.make_stream();
  const auto run = [&] {
    for (const auto& buffer : buffers) buffer->upload(*stream);
    for (const auto& operation : operations) operation->enqueue(*stream);
    for (const auto& buffer : buffers) buffer->download(*stream);
    stream->synchronize();
    std::vector<Bytes> results;
    results.reserve(buffers.size());
    for (const auto& buffer : buffers) results.push_back(buffer->after);
    return results;
  };
  const bool repeats = run() == run();
  REQUIRE(repeats);

  for (std::size_t i = 0; i < slots_.size(); ++i) {
    INFO("operand " << i);
    const Slot& slot = slots_[i];
    REQUIRE(buffers[i]->guards_hold());
    if (!slot.expected.data.empty()) {
      REQUIRE(mismatch(buffers[i]->values(), slot.expected, slot.tolerance, slot.allowed) ==
              std::string());
    } else if (!is_output(slot) && buffers[i].use_count() == 1) {
      REQUIRE(buffers[i]->unchanged());
    }
  }
  for (const auto& [a, b] : twins_) {
    const bool same = buffers[a]->values() == buffers[b]->values();
    REQUIRE(same);
  }
}

}  // namespace sennit::test

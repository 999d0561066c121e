// The three matmuls of a linear layer and its bias, for each of several experts on its own rows.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels/grouped_linear.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/kernels/packed_matmul-inl.h"
#include "device/operands/grouped_linear.h"

HWY_BEFORE_NAMESPACE();
namespace sennit::cpu::HWY_NAMESPACE {
namespace {

/// Moving an expert's matrix through the cache takes about as long as multiplying this many rows.
constexpr int64_t kMatrixCost = 16;

/// The piece of a matmul that stands for `part` of its `cost`. It is cut across its longer side, so
/// that the factor that every piece packs is the smaller one.
template <class T, class C>
Matmul<T, C> piece_of(const Matmul<T, C>& whole, Range part, int64_t cost) {
  const auto cut = [&](int64_t size) {
    const auto at = [&](int64_t spent) {
      return std::min(round_up(size * spent / cost, kStrip), size);
    };
    return Range{at(part.begin), at(part.end)};
  };
  const int64_t rows = whole.c.rows, cols = whole.c.cols;
  return rows >= cols ? whole.block(cut(rows), {0, cols}) : whole.block({0, rows}, cut(cols));
}

/// The library can read fp32 factors where they lie, so packing them does not always pay.
template <class T, class C>
void multiply(const Matmul<T, C>& matmul, const Matmul<T, C>& next, Scratch scratch) {
  if constexpr (std::is_same_v<T, float>) {
    const bool is_empty = matmul.c.size() == 0 || matmul.a.cols() == 0;
    if (!is_empty && !blas::prefers_packing(matmul.a, matmul.b, matmul.add)) {
      return blas::multiply(matmul.a, matmul.b, matmul.c, matmul.add);
    }
  }
  multiply_packed(matmul, next, scratch);
}

/// Lays the experts end to end by their cost, and gives each thread an equal stretch. So skew
/// leaves no thread idle, few matrices pass through two caches, and a thread knows what to
/// prefetch.
template <class T, class C, class MatmulOf>
Work bind_groups(Binding& call, const operands::RowGroups& groups, MatmulOf matmul_of) {
  const int threads = call.pool().size();
  const int64_t space = packed_scratch_size<C>();
  call.reserve(space * threads);
  return [=](const Context& context) {
    const auto cost_of = [&](int group) -> int64_t {
      const Matmul<T, C> matmul = matmul_of(group);
      const bool is_idle = matmul.c.size() == 0 || (matmul.add && matmul.a.cols() == 0);
      return is_idle ? 0 : groups.offsets[group + 1] - groups.offsets[group] + kMatrixCost;
    };
    int64_t all = 0;
    for (int group = 0; group < groups.count; ++group) all += cost_of(group);
    if (all == 0) return;
    context.pool.split(all, threads, [&](Range own, int part) {
      const Scratch scratch(context.workspace() + part * space);
      Matmul<T, C> waiting;
      int64_t start = 0;
      for (int group = 0; group < groups.count && start < own.end; ++group) {
        const int64_t cost = cost_of(group);
        const Range share = intersect(Range{own.begin - start, own.end - start}, {0, cost});
        start += cost;
        if (share.empty()) continue;
        const Matmul<T, C> next = piece_of<T, C>(matmul_of(group), share, cost);
        multiply(std::exchange(waiting, next), next, scratch);
      }
      multiply(waiting, {}, scratch);
    });
  };
}

template <class T>
Work grouped_linear(Binding& call) {
  const operands::GroupedLinear<T> op(call);
  return bind_groups<T, T>(call, op.groups, [=](int group) {
    return Matmul<T, T>{{op.groups.rows_of(op.x, group)},
                        {op.groups.matrix_of(op.w, group), true},
                        op.groups.rows_of(op.y, group)};
  });
}

template <class T>
Work grouped_linear_input_gradient(Binding& call) {
  const operands::GroupedLinearInputGradient<T> op(call);
  return bind_groups<T, T>(call, op.groups, [=](int group) {
    return Matmul<T, T>{{op.groups.rows_of(op.dy, group)},
                        {op.groups.matrix_of(op.w, group)},
                        op.groups.rows_of(op.dx, group)};
  });
}

template <class T>
Work grouped_linear_weight_gradient(Binding& call) {
  const operands::GroupedLinearWeightGradient<T> op(call);
  return bind_groups<T, float>(call, op.groups, [=](int group) {
    return Matmul<T, float>{{op.groups.rows_of(op.dy, group), true},
                            {op.groups.rows_of(op.x, group)},
                            op.groups.matrix_of(op.dw, group),
                            op.accumulate};
  });
}

template <class T>
Work grouped_bias(Binding& call) {
  const operands::GroupedBias<T> op(call);
  return [=](const Context& context) {
    context.pool.share(op.groups.count, op.y.size(), [&](int64_t group, int /*thread*/) {
      for (int64_t row = op.groups.offsets[group]; row < op.groups.offsets[group + 1]; ++row) {
        for_vectors({0, op.y.cols}, [&](auto at) SENNIT_INLINE {
          at.set(op.y[row], at.get(op.x[row]) + at.get(op.bias[group]));
        });
      }
    });
  };
}

template <class T>
Work grouped_column_sum(Binding& call) {
  const operands::GroupedColumnSum<T> op(call);
  return [=](const Context& context) {
    context.pool.share(op.groups.count, op.x.size(), [&](int64_t group, int /*thread*/) {
      for (int64_t row = op.groups.offsets[group]; row < op.groups.offsets[group + 1]; ++row) {
        for_vectors({0, op.x.cols},
                    [&](auto at) SENNIT_INLINE { at.add(op.y[group], at.get(op.x[row])); });
      }
    });
  };
}

constexpr Kernel kKernels[] = {
    {"grouped_linear", grouped_linear<float>, grouped_linear<BFloat16>},
    {"grouped_linear_input_gradient", grouped_linear_input_gradient<float>,
     grouped_linear_input_gradient<BFloat16>},
    {"grouped_linear_weight_gradient", grouped_linear_weight_gradient<float>,
     grouped_linear_weight_gradient<BFloat16>},
    {"grouped_bias", grouped_bias<float>, grouped_bias<BFloat16>},
    {"grouped_column_sum", grouped_column_sum<float>, grouped_column_sum<BFloat16>},
};

std::span<const Kernel> table() { return kKernels; }

}  // namespace
}  // namespace sennit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sennit::cpu {
HWY_EXPORT(table);
std::span<const Kernel> grouped_linear_kernels() { return HWY_DYNAMIC_DISPATCH(table)(); }
}  // namespace sennit::cpu
#endif

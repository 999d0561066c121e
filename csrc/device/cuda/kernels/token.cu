// Kernels that look up a table by each token's id or position.
#include "device/cuda/kernels/common.cuh"

namespace sennit::cuda {
namespace {

template <class T>
Work embedding(Binding& call) {
  const auto ids = call.input<std::int32_t>("ids", {kAny, 1});
  const auto table = call.input<T>("table");
  const auto y = call.output<T>("y", {ids.rows, table.cols});
  const int64_t first_id = call.attribute("first_id");
  return for_packs(Packs<kPack<T>>(y), [=] __device__(Pack<kPack<T>> at) {
    const int64_t entry = *ids[at.row] - first_id;
    at.set(y, entry >= 0 && entry < table.rows ? at.get(table[entry]) : Floats<kPack<T>>{});
  });
}

/// Each row has a warp for each of `strips` runs of columns. An id's first row adds up all of that
/// id's rows, in their order, and the others stand down.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_embedding_rows(Matrix<T> dy, Matrix<std::int32_t> ids, Matrix<float> dtable,
                       int64_t first_id, int64_t strips) {
  constexpr int N = kPack<T>;
  const int64_t row = warp_index() / strips;
  if (row >= dy.rows) return;
  const std::int32_t id = *ids[row];
  if (id < first_id || id - first_id >= dtable.rows) return;
  const int64_t col = (warp_index() % strips * kWarp + lane_index()) * N;
  const Pack<N> at = pack_at<N>(id - first_id, col, dy.cols);
  Floats<N> sums{};
  for (int64_t first = 0; first < dy.rows; first += kWarp) {
    const int64_t mine = first + lane_index();
    unsigned matches = __ballot_sync(kAllLanes, mine < dy.rows && *ids[mine] == id);
    for (; matches != 0; matches &= matches - 1) {
      const int64_t match = first + __ffs(matches) - 1;
      if (match < row) return;
      const Floats<N> terms = at.get(dy[match]);
      sums = at.map([&](int i) { return sums[i] + terms[i]; });
    }
  }
  const Floats<N> before = at.get(dtable);
  at.set(dtable, at.map([&](int i) { return before[i] + sums[i]; }));
}

template <class T>
Work embedding_gradient(Binding& call) {
  const auto dy = call.input<T>("dy");
  const auto ids = call.input<std::int32_t>("ids", {dy.rows, 1});
  const auto dtable = call.output<float>("dtable", {kAny, dy.cols});
  const int64_t first_id = call.attribute("first_id");
  const int64_t strips = ceil_div(dy.cols, kWarp * kPack<T>);
  return [=](const Queue& queue) {
    launch(queue, ceil_div(dy.rows * strips, kWarps), add_embedding_rows<T>, dy, ids, dtable,
           first_id, strips);
  };
}

template <class T>
Work rotary(Binding& call) {
  const auto x = call.input<T>("x");
  const auto positions = call.input<std::int32_t>("positions", {x.rows, 1});
  const auto table = call.input<float>("table");
  const auto y = call.output<T>("y", like(x));
  call.require(table.cols > 0 && table.cols % 2 == 0 && x.cols % table.cols == 0,
               "whole heads of an even size");
  const float direction = call.attribute<bool>("inverse") ? -1 : 1;
  const int64_t heads = x.cols / table.cols, half = table.cols / 2;
  const Packs<kPack<T>> half_heads(Extent{x.rows * heads, half});
  return for_packs(half_heads, [=] __device__(Pack<kPack<T>> at) {
    const int64_t row = at.row / heads, col = at.row % heads * table.cols;
    const int64_t position = *positions[row];
    // A kernel cannot throw, so a position outside the table gives NaN.
    const bool known = position >= 0 && position < table.rows;
    const float* angles = table[known ? position : 0];
    const float sign = known ? direction : NAN;
    const auto cosines = at.get(angles), sines = at.get(angles + half);
    const auto a = at.get(x[row] + col), b = at.get(x[row] + col + half);
    at.set(y[row] + col, at.map([&](int i) { return a[i] * cosines[i] - b[i] * sines[i] * sign; }));
    at.set(y[row] + col + half,
           at.map([&](int i) { return b[i] * cosines[i] + a[i] * sines[i] * sign; }));
  });
}

constexpr Kernel kKernels[] = {
    {"embedding", embedding<float>, embedding<BFloat16>},
    {"embedding_gradient", embedding_gradient<float>, embedding_gradient<BFloat16>},
    {"rotary", rotary<float>, rotary<BFloat16>},
};

}  // namespace

std::span<const Kernel> token_kernels() { return kKernels; }

}  // namespace sennit::cuda

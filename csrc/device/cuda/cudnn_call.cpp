#include "device/cuda/cudnn_call.h"

#include <algorithm>
#include <utility>

#include "device/cuda/cudnn_entries.h"

namespace sennit::cuda {
namespace {

/// Before this version, an entry without tokens can give NaN.
constexpr int kFirstWithEmptyEntries = 92500;

/// Deals out the start of the workspace.
class Staging {
 public:
  explicit Staging(std::byte* start) : next_(start) {}

  template <class T>
  T* take(std::int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next_, next_ + round_up(count * sizeof(T), 256)));
  }
  const std::byte* end() const { return next_; }

 private:
  std::byte* next_;
};

}  // namespace

CudnnCall::CudnnCall(const operands::Attention<BFloat16>& op, const GpuTraits& gpu)
    : CudnnCall(op.settings, shape_of(op), gpu, {op.q, op.k, op.v, op.o}, op.statistics) {
  sinks_ = op.sinks;
}

CudnnCall::CudnnCall(const operands::AttentionBackward<BFloat16>& op, const GpuTraits& gpu)
    : CudnnCall(op.settings, shape_of(op), gpu,
                {op.q, op.k, op.v, op.o, {}, op.dout, op.dq, op.dk, op.dv}, op.statistics) {}

CudnnCall::CudnnCall(const operands::AttentionSettings& settings, const AttentionShape& shape,
                     const GpuTraits& gpu, const Matrices& matrices, Matrix<float> statistics)
    : settings_(settings),
      batch_(shape, gpu),
      allows_empty_entries_(gpu.cudnn_version >= kFirstWithEmptyEntries),
      matrices_(matrices),
      statistics_(statistics),
      problem_{.is_backward = shape.is_backward,
               .deterministic = shape.is_backward && gpu.deterministic,
               .is_packed = shape.has_documents,
               .has_ragged_statistics = batch_.has_ragged_statistics,
               .has_sinks = shape.has_sinks,
               .entries = batch_.entries,
               .queries = shape.length,
               .keys = shape.seen_keys(),
               .query_rows = shape.rows(),
               .key_rows = shape.key_rows(),
               .heads = shape.heads,
               .kv_heads = shape.kv_heads,
               .dim = shape.dim,
               .value_dim = shape.value_dim,
               .window = settings.mask.window,
               .scale = settings.scale,
               .soft_cap = settings.soft_cap} {
  std::ranges::transform(matrices, problem_.strides.begin(), &Matrix<BFloat16>::stride);
  problem_.strides[kStatistics] = shape.heads;
}

bool CudnnCall::is_aligned() const {
  return std::ranges::all_of(matrices_, [](const Matrix<BFloat16>& matrix) {
    const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
    return address % 16 == 0 && matrix.stride * sizeof(BFloat16) % 16 == 0;
  });
}

void CudnnCall::run(const Queue& queue, const CudnnGraph& graph, const RemainingWork& rest) const {
  const CudnnProblem& p = problem_;
  Staging staging(queue.workspace);
  const Queue library{queue.stream, queue.workspace + batch_.staging_bytes};
  CudnnOperands operands;

  // cuDNN does not write the rows of keys that are in no entry.
  if (p.is_backward && p.key_rows > p.query_rows) {
    for (const CudnnMatrix gradient : {kDk, kDv}) fill(matrices_[gradient], 0)(queue);
  }
  std::ranges::transform(matrices_, operands.matrices.begin(), &Matrix<BFloat16>::data);

  if (sinks_) {
    operands.sinks = staging.take<float>(p.heads);
    convert(sinks_, Matrix<float>{operands.sinks, 1, p.heads, p.heads})(queue);
  }

  CudnnEntries entries{.count = static_cast<int>(p.entries)};
  if (p.is_packed) {
    entries.first_rows = staging.take<std::int32_t>(p.entries + 1);
    entries.query_lengths = operands.query_lengths = staging.take<std::int32_t>(p.entries);
    entries.key_lengths = operands.key_lengths = staging.take<std::int32_t>(p.entries);
    entries.done = staging.take<RowsDone>(1);
    for (int matrix = 0; matrix < kCudnnMatrices; ++matrix) {
      if (matrix == kStatistics ? !p.has_ragged_statistics : !matrices_[matrix]) continue;
      operands.offsets[matrix] = staging.take<std::int64_t>(p.entries + 1);
      entries.offsets[matrix] = {operands.offsets[matrix], p.strides[matrix], has_key_rows(matrix)};
    }
    list_documents(queue, settings_, entries, allows_empty_entries_);
  }

  const std::int64_t rows = p.has_ragged_statistics ? p.query_rows : p.entries * p.queries;
  const Matrix<float> staged{staging.take<float>(rows * p.heads), rows, p.heads, p.heads};
  operands.matrices[kStatistics] = staged.data;
  expect(staging.end() <= library.workspace, "what is staged for cuDNN fits its share");

  if (p.is_backward) spread_statistics(queue, statistics_, entries, p.queries, staged.data);
  if (const std::string error = graph.execute(queue.stream, operands, library.workspace);
      !error.empty()) {
    fail("cuDNN could not queue attention: {}", error);
  }
  if (!p.is_backward) {
    p.has_ragged_statistics
        ? convert(staged, statistics_)(queue)
        : collect_statistics(queue, statistics_, entries, p.queries, staged.data);
  }
  if (p.is_packed) rest(library, entries.done);
}

}  // namespace sennit::cuda

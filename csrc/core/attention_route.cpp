#include "core/attention_route.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace sennit {
namespace {

constexpr std::int64_t kFloat = size_of(DType::f32), kBf16 = size_of(DType::bf16);
/// cuDNN works in tiles of this many positions, so it has no edge on shorter documents.
constexpr std::int64_t kCudnnTile = 128;

bool is_hopper(const GpuTraits& gpu) { return gpu.architecture / 10 == 9; }
bool is_blackwell(const GpuTraits& gpu) { return gpu.architecture / 10 == 10; }
/// The others, the desktop Blackwells among them, run the kernels that were written for Ampere.
bool has_own_kernels(const GpuTraits& gpu) { return is_hopper(gpu) || is_blackwell(gpu); }

/// What the backward pass keeps: the sums of dq, each query head's own dk and dv, and to be
/// deterministic before Blackwell the gradients of all scores.
std::int64_t backward_bytes(const AttentionShape& s, const GpuTraits& gpu) {
  const std::int64_t length = round_up(s.length, kCudnnTile);
  const std::int64_t keys = round_up(s.seen_keys(), kCudnnTile);
  const std::int64_t rows = s.sequences * length, key_rows = s.sequences * keys;
  const std::int64_t dim = round_up(s.dim, 32), value_dim = round_up(s.value_dim, 32);

  std::int64_t bytes = rows * s.heads * kFloat;
  if (gpu.deterministic && !is_blackwell(gpu)) {
    bytes += checked_multiply(s.sequences * s.heads * kBf16, length * keys);
  } else {
    const int copies = has_own_kernels(gpu) ? 1 : 2;
    bytes += copies * rows * s.heads * dim * kFloat;
  }
  if (s.heads != s.kv_heads) bytes += key_rows * s.heads * (dim + value_dim) * kBf16;
  return bytes;
}

std::string_view objection_to_backward(const AttentionShape& s, const GpuTraits& gpu) {
  // On an H100 with cuDNN 9.14, the gradient of q was wrong. docs/cuda.md has what is known.
  if (s.has_documents) return "cuDNN's backward pass for documents has given wrong gradients";
  const bool is_mla = s.dim == 192 && s.value_dim == 128 && gpu.cudnn_version >= 91100;
  if (std::max(s.dim, s.value_dim) > 128 && !is_hopper(gpu) && !(is_blackwell(gpu) && is_mla)) {
    return "cuDNN has no backward pass for such wide heads on this GPU";
  }
  if (s.has_soft_cap && !has_own_kernels(gpu)) {
    return "cuDNN has no backward pass for a soft cap on this GPU";
  }
  if (gpu.deterministic && is_blackwell(gpu) && gpu.cudnn_version < 91800) {
    return "run.deterministic needs cuDNN 9.18 on this GPU";
  }
  // That kernel may give the keys beyond the last a score of 0 where a modifier does the masking.
  if (s.has_soft_cap && is_hopper(gpu) && s.seen_keys() % kCudnnTile == 64) {
    return "cuDNN can give NaN for a soft cap at an odd multiple of 64 keys";
  }
  // It may take what grows with the tokens, and a little of what grows faster.
  const std::int64_t linear = 4 * kFloat * s.key_rows() * s.heads * std::max(s.dim, s.value_dim);
  if (CudnnBatch(s, gpu).library_bytes > linear + kGiB) {
    return "cuDNN would need too large a workspace to be deterministic";
  }
  return {};
}

std::string_view objection_to(const AttentionShape& s, const GpuTraits& gpu) {
  if (s.drops) return "cuDNN's dropout depends on the layout";
  if (s.dim % 8 != 0 || s.value_dim % 8 != 0) return "cuDNN needs heads of a multiple of 8";
  if (s.length == 1) return "cuDNN needs more than one token";
  if (s.has_sinks && gpu.cudnn_version < 91301) return "sinks need cuDNN 9.13.1";
  if (s.has_documents && !has_own_kernels(gpu) && gpu.cudnn_version < 91801) {
    return "documents need cuDNN 9.18.1 on this GPU";
  }
  return s.is_backward ? objection_to_backward(s, gpu) : "";
}

}  // namespace

CudnnBatch::CudnnBatch(const AttentionShape& s, const GpuTraits& gpu)
    // A sequence may end in padding, which is one more document.
    : entries(s.sequences * (s.has_documents ? ceil_div(s.length, kCudnnTile) + 1 : 1)),
      has_ragged_statistics(s.has_documents && has_own_kernels(gpu)) {
  // Each side keeps a few numbers for an entry, and aligns its buffers.
  const std::int64_t small_change = entries * 2 * kKiB + s.heads * kFloat + 64 * kKiB;
  const std::int64_t statistics = has_ragged_statistics ? s.rows() : entries * s.length;
  staging_bytes = round_up(small_change + statistics * s.heads * kFloat, kKiB);
  library_bytes = small_change + (s.is_backward ? backward_bytes(s, gpu) : 0);
}

AttentionRoute route_attention(const AttentionShape& shape, const GpuTraits& gpu) {
  const std::int64_t own_bytes = shape.is_backward ? shape.rows() * shape.heads * kFloat : 0;
  if (shape.dtype != DType::bf16) return {AttentionKernel::fp32, "the run is in fp32", own_bytes};
  if (std::max(shape.dim, shape.value_dim) > kWidestTensorCoreHead) {
    return {AttentionKernel::fp32, "heads are wider than 256", own_bytes};
  }
  if (const std::string_view objection = objection_to(shape, gpu); !objection.empty()) {
    return {AttentionKernel::tensor_core, objection, own_bytes};
  }
  const CudnnBatch batch(shape, gpu);
  return {AttentionKernel::cudnn, {}, batch.staging_bytes + batch.library_bytes};
}

std::string describe(const AttentionRoute& route) {
  if (route.kernel == AttentionKernel::cudnn) return "attention by cuDNN";
  const std::string kernel = route.kernel == AttentionKernel::fp32 ? "fp32" : "tensor-core";
  return "attention by Sennit's " + kernel + " kernel (" + std::string(route.reason) + ")";
}

}  // namespace sennit

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/dtype.h"

// Which kernel takes a call of attention on a GPU, and how much memory that needs. The planner and
// the CUDA back end both ask here, and a test holds the answers to those of the real cuDNN.
namespace sennit {

inline constexpr int kWidestTensorCoreHead = 256;

/// cuDNN's versions are written as 91002 for 9.10.2.
inline constexpr int kOldestCudnn = 91002, kPlannedCudnn = 91900;
/// Of a GPU that a cluster file says no more about.
inline constexpr int kPlannedArchitecture = 90;

/// What decides the route, besides the call.
struct GpuTraits {
  int architecture = kPlannedArchitecture;
  bool deterministic = false;
  int cudnn_version = kPlannedCudnn;
};

/// One pass of attention on one rank. docs/kernels.md has the contract.
struct AttentionShape {
  DType dtype = DType::bf16;
  std::int64_t sequences = 0, length = 0, key_length = 0, query_offset = 0;
  std::int64_t heads = 0, kv_heads = 0, dim = 0, value_dim = 0;
  bool has_documents = false, has_soft_cap = false, has_sinks = false, drops = false;
  bool is_backward = false;

  std::int64_t rows() const { return sequences * length; }
  std::int64_t key_rows() const { return sequences * key_length; }
  /// Of a sequence: the keys up to the last query's.
  std::int64_t seen_keys() const { return query_offset + length; }

  friend bool operator==(const AttentionShape&, const AttentionShape&) = default;
};

enum class AttentionKernel : std::uint8_t { cudnn, tensor_core, fp32 };

struct AttentionRoute {
  AttentionKernel kernel = AttentionKernel::cudnn;
  std::string_view reason;  ///< why the kernel before it in the list does not take the call
  std::int64_t workspace_bytes = 0;
};

AttentionRoute route_attention(const AttentionShape& shape, const GpuTraits& gpu);

/// The kernel and the reason, as a run's summary and a plan give them.
std::string describe(const AttentionRoute& route);

/// How a call is put to cuDNN, whose batch is a list of entries: sequences, or in the forward pass
/// perhaps documents.
struct CudnnBatch {
  CudnnBatch(const AttentionShape& shape, const GpuTraits& gpu);

  std::int64_t entries;
  /// Whether the statistics have a row for each token, or else `length` rows for each entry.
  bool has_ragged_statistics;
  /// Bounds on what we keep in the workspace for cuDNN, and on what it asks for itself.
  std::int64_t staging_bytes, library_bytes;
};

}  // namespace sennit

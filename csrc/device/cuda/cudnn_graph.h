#pragma once

#include <cudnn.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

// cuDNN's frontend takes a minute to compile, so it stays behind this header, which includes
// nothing of ours.
namespace sennit::cuda {

/// The tensors that have a row for each query or key. The forward pass has the first five.
enum CudnnMatrix : std::uint8_t { kQ, kK, kV, kO, kStatistics, kDo, kDq, kDk, kDv, kCudnnMatrices };

constexpr bool has_key_rows(int matrix) {
  return matrix == kK || matrix == kV || matrix == kDk || matrix == kDv;
}

/// One pass of causal attention in bf16, in which the last query stands at the last key.
struct CudnnProblem {
  bool is_backward = false, deterministic = false;
  /// A packed entry is a document, whose lengths and first rows are read on the device. Only the
  /// forward pass has such entries.
  bool is_packed = false;
  /// Otherwise they are dense, by entry, head and position.
  bool has_ragged_statistics = false;
  bool has_sinks = false;
  std::int64_t entries = 0, queries = 0, keys = 0;  ///< the last two are the most in an entry
  std::int64_t query_rows = 0, key_rows = 0;        ///< of the whole matrices
  std::int64_t heads = 0, kv_heads = 0, dim = 0, value_dim = 0;
  std::int64_t window = 0;
  float scale = 0, soft_cap = 0;
  std::array<std::int64_t, kCudnnMatrices> strides{};  ///< between rows

  friend auto operator<=>(const CudnnProblem&, const CudnnProblem&) = default;
};

/// Device memory. What the problem does not have is null.
struct CudnnOperands {
  std::array<void*, kCudnnMatrices> matrices{};
  float* sinks = nullptr;
  std::int32_t *query_lengths = nullptr, *key_lengths = nullptr;
  /// The element at which each entry starts, and then that at which the last one ends.
  std::array<std::int64_t*, kCudnnMatrices> offsets{};
};

/// The GPU to plan for: the handle's, or without a handle the one that the JSON describes.
struct CudnnTarget {
  cudnnHandle_t handle = nullptr;
  int architecture = 0;
  std::string properties;
};

/// Each method returns what went wrong, or nothing.
class CudnnGraph {
 public:
  CudnnGraph(CudnnTarget target, const CudnnProblem& problem);
  ~CudnnGraph();

  /// Quick. An answer here means that cuDNN does not take such a problem on such a GPU.
  std::string find_engine();
  /// Takes seconds. An answer here means that cuDNN is not installed as it should be.
  std::string compile();
  /// Once it is compiled.
  std::int64_t workspace_bytes() const;

  std::string execute(cudaStream_t stream, const CudnnOperands& operands, void* workspace) const;

 private:
  struct Frontend;

  CudnnTarget target_;
  std::unique_ptr<Frontend> frontend_;
};

}  // namespace sennit::cuda

#pragma once

#include <array>

#include "core/attention_route.h"
#include "device/cuda/attention_kernels.h"
#include "device/cuda/cudnn_graph.h"

namespace sennit::cuda {

/// A pass of attention as cuDNN takes it, and the small kernels that stand on either side of it.
class CudnnCall {
 public:
  CudnnCall(const operands::Attention<BFloat16>& op, const GpuTraits& gpu);
  CudnnCall(const operands::AttentionBackward<BFloat16>& op, const GpuTraits& gpu);

  const CudnnProblem& problem() const { return problem_; }
  const CudnnBatch& batch() const { return batch_; }
  /// cuDNN needs each row to start at a multiple of 16 bytes.
  bool is_aligned() const;

  /// `rest` computes the documents that the graph has no entries for.
  void run(const Queue& queue, const CudnnGraph& graph, const RemainingWork& rest) const;

 private:
  using Matrices = std::array<Matrix<BFloat16>, kCudnnMatrices>;

  CudnnCall(const operands::AttentionSettings& settings, const AttentionShape& shape,
            const GpuTraits& gpu, const Matrices& matrices, Matrix<float> statistics);

  operands::AttentionSettings settings_;
  CudnnBatch batch_;
  bool allows_empty_entries_;
  Matrices matrices_;  // without the statistics
  Matrix<float> statistics_;
  Matrix<BFloat16> sinks_;
  CudnnProblem problem_;
};

template <class T>
AttentionShape shape_of(const operands::AttentionSettings& settings) {
  return {.dtype = kTypeOf<T>,
          .sequences = settings.sequences,
          .length = settings.length,
          .key_length = settings.key_length,
          .query_offset = settings.mask.query_offset,
          .heads = settings.heads,
          .kv_heads = settings.heads / settings.group,
          .dim = settings.dim,
          .value_dim = settings.value_dim,
          .has_documents = static_cast<bool>(settings.mask.positions),
          .has_soft_cap = settings.soft_cap > 0,
          .drops = settings.dropout.drops()};
}

template <class T>
AttentionShape shape_of(const operands::Attention<T>& op) {
  AttentionShape shape = shape_of<T>(op.settings);
  shape.has_sinks = static_cast<bool>(op.sinks);
  return shape;
}

template <class T>
AttentionShape shape_of(const operands::AttentionBackward<T>& op) {
  AttentionShape shape = shape_of<T>(op.settings);
  shape.is_backward = true;
  return shape;
}

}  // namespace sennit::cuda

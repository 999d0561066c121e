#pragma once

#include "program/layout.h"

// What each back end asks of the compiler, for those who plan for it as for those who open it.
namespace sennit {

inline Target cpu_target(const RunConfig& run) {
  const bool is_narrow = run.precision == Precision::bf16 || run.precision == Precision::fp8;
  return {.dtype = is_narrow ? DType::bf16 : DType::f32,
          .row_padding = 64,
          .micro_batch_tokens = 2048,
          .is_host = true};
}

/// Each micro-batch, and each chunk of the loss, reads and writes its weights' fp32 gradients, so
/// both are tall. A matmul's tiles have 128 rows. Another micro-batch rounds differently, so
/// free memory does not choose that of a deterministic run.
inline Target cuda_target(const RunConfig& run, int architecture = kPlannedArchitecture,
                          int cudnn_version = kPlannedCudnn) {
  return {.dtype = run.precision == Precision::fp32 ? DType::f32 : DType::bf16,
          .micro_batch_tokens = 8192,
          .most_micro_batch_tokens = run.deterministic ? 0 : 32768,
          .loss_rows = 8192,
          .loss_row_multiple = 128,
          .least_piece_rows = 1024,
          .uses_nccl = true,
          .gpu = GpuTraits{architecture, run.deterministic, cudnn_version}};
}

}  // namespace sennit

#include "program/gpu_workspace.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace sennit {
namespace {

/// cuBLASLt's own with the padded blocks of a matmul, which is more than our kernels' partial sums.
constexpr std::int64_t kLeastWorkspace = 96 * kMiB;
/// An allowance for the code that cuBLASLt and cuDNN load at first use, which neither reports.
constexpr std::int64_t kLibraryCode = 384 * kMiB;

}  // namespace

std::optional<AttentionShape> attention_shape(const RoutineStep& step) {
  if (step.op->attention == nullptr) return std::nullopt;
  Shapes in;
  for (const Reference& input : step.inputs) in.push_back(input.view.shape);
  return step.op->attention(in, step.attributes);
}

std::int64_t gpu_workspace_bytes(const Routine& routine, const GpuTraits& gpu) {
  std::int64_t workspace = kLeastWorkspace;
  for (const RoutineStep& step : routine.steps) {
    if (const std::optional<AttentionShape> shape = attention_shape(step)) {
      workspace = std::max(workspace, route_attention(*shape, gpu).workspace_bytes);
    }
  }
  return workspace + kLibraryCode;
}

}  // namespace sennit

#include "device/cuda/fused_attention.h"

namespace sennit::cuda {
namespace {

bool is_aligned(const FusedAttention::Call& call) {
  std::uintptr_t bits = 0;
  for (const void* matrix : call.matrices) bits |= reinterpret_cast<std::uintptr_t>(matrix);
  for (const std::int64_t stride : call.shape.strides) bits |= stride * sizeof(BFloat16);
  return bits % 16 == 0;
}

}  // namespace

/// What cuDNN cannot do, what our graphs do not ask of it, and what it would take but get wrong.
std::string FusedAttention::objection_to(const Call& call) const {
  if (call.dtype != DType::bf16) return "cuDNN has none in fp32";
  if (call.drops) return "cuDNN's dropout depends on the layout";
  if (call.has_documents) return "documents are masked";
  if (call.has_window) return "the window slides";
  if (deterministic_) return "run.deterministic is set";
  if (call.shape.dim % 8 != 0) return "cuDNN needs a head size that is a multiple of 8";
  if (call.shape.length == 1) return "cuDNN needs more than one token";
  if (architecture_ == 90 && call.shape.length % 128 == 64) {
    return "on sm_90 cuDNN can give NaN where data.seq_len is an odd multiple of 64";
  }
  return is_aligned(call) ? "" : "cuDNN needs rows that are aligned to 16 bytes";
}

const CudnnGraph& FusedAttention::graph_for(const AttentionShape& shape) {
  if (!handle_) {
    cudnnHandle_t handle = nullptr;
    if (const cudnnStatus_t status = cudnnCreate(&handle)) {
      fail("cuDNN could not start: {}; check that all of its libraries are installed",
           cudnnGetErrorString(status));
    }
    handle_.reset(handle);
  }
  return graphs_.try_emplace(shape, handle_.get(), architecture_, shape).first->second;
}

Work FusedAttention::bind(Binding& binding, const Call& call) {
  std::string objection = objection_to(call);
  const CudnnGraph* graph = objection.empty() ? &graph_for(call.shape) : nullptr;
  if (graph != nullptr && !graph->objection().empty()) {
    objection = "cuDNN refuses: " + graph->objection().substr(0, graph->objection().find('\n'));
  }
  if (!objection.empty()) {
    choices_.insert(fmt::format("attention by Sennit's slower kernel ({})", objection));
    return {};
  }
  const std::size_t version = cudnnGetVersion();
  choices_.insert(fmt::format("attention by cuDNN {}.{}", version / 10000, version / 100 % 100));
  // The rows of `statistics` may be padded, so cuDNN's lie at the start of the workspace.
  const std::int64_t offset = round_up(call.statistics.size() * size_of(DType::f32), 256);
  binding.reserve(offset + graph->workspace_bytes());
  return [=](const Queue& queue) {
    const Matrix<float> dense{reinterpret_cast<float*>(queue.workspace), call.statistics.rows,
                              call.statistics.cols, call.statistics.cols};
    if (call.shape.is_backward()) convert(call.statistics, dense)(queue);
    const std::string error =
        graph->execute(queue.stream, call.matrices, dense.data, queue.workspace + offset);
    if (!error.empty()) fail("cuDNN could not queue attention: {}", error);
    if (!call.shape.is_backward()) convert(dense, call.statistics)(queue);
  };
}

}  // namespace sennit::cuda

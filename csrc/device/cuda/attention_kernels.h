#pragma once

#include "device/cuda/kernel.h"
#include "device/operands/attention.h"

// Our own attention. Each kernel takes the whole contract at any alignment, and is deterministic.
// A backward pass reserves a float for each row and head, and a forward pass nothing.
namespace sennit::cuda {

/// How many of the first rows of q already have their outputs.
struct RowsDone {
  std::int64_t queries;
};

/// Skips the tiles that `done`, which is in device memory or null, says are done.
using RemainingWork = std::function<void(const Queue&, const RowsDone* done)>;

/// On tensor cores, for heads of up to `kWidestTensorCoreHead` features.
RemainingWork tensor_core_attention(Binding& call, const operands::Attention<BFloat16>& op);
RemainingWork tensor_core_attention(Binding& call, const operands::AttentionBackward<BFloat16>& op);

/// In fp32 arithmetic, for heads of any width.
template <class T>
Work fp32_attention(Binding& call, const operands::Attention<T>& op);
template <class T>
Work fp32_attention(Binding& call, const operands::AttentionBackward<T>& op);

template <class T>
Work attention_sink_gradient(Binding& call);

}  // namespace sennit::cuda

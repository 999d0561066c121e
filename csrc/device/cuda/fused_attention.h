#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "device/cuda/cudnn_graph.h"
#include "device/cuda/kernel.h"

namespace sennit::cuda {

/// Decides which attention calls cuDNN takes, and keeps their graphs, which are slow to build.
/// Our own kernel keeps its statistics as cuDNN does, so either pass may run on either.
class FusedAttention {
 public:
  struct Call {
    AttentionShape shape;
    DType dtype = DType::f32;
    bool drops = false, has_documents = false, has_window = false;
    std::vector<void*> matrices;  ///< in the order of the shape's strides
    Matrix<float> statistics;
  };

  FusedAttention(int architecture, bool deterministic)
      : architecture_(architecture), deterministic_(deterministic) {}

  /// Empty if the call is left to our own kernel.
  Work bind(Binding& binding, const Call& call);

  /// What has been chosen so far, and why.
  const std::set<std::string>& choices() const { return choices_; }

 private:
  std::string objection_to(const Call& call) const;
  const CudnnGraph& graph_for(const AttentionShape& shape);

  int architecture_;
  bool deterministic_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;  ///< made when first needed
  std::map<AttentionShape, CudnnGraph> graphs_;
  std::set<std::string> choices_;
};

}  // namespace sennit::cuda

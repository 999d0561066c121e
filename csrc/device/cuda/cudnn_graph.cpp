#include "device/cuda/cudnn_graph.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

namespace sennit::cuda {
namespace {

namespace fe = cudnn_frontend;
namespace modifiers = fe::graph::attn::score_modifiers;
using fe::graph::Graph;
using fe::graph::Tensor_attributes;
using GraphTensor = std::shared_ptr<Tensor_attributes>;

/// A matrix's id is `kFirstMatrix` plus its index, and that of its offsets likewise.
enum Id : std::uint8_t {
  kSinks = 1,
  kQueryLengths,
  kKeyLengths,
  kFirstMatrix,
  kFirstOffsets = kFirstMatrix + static_cast<int>(kCudnnMatrices),
};

class Builder {
 public:
  Builder(Graph& graph, const CudnnProblem& problem) : graph_(graph), p_(problem) {
    if (!p_.is_packed) return;
    query_lengths_ = vector(kQueryLengths, p_.entries, fe::DataType_t::INT32);
    key_lengths_ = vector(kKeyLengths, p_.entries, fe::DataType_t::INT32);
  }

  void add_forward() {
    auto attributes = masked<fe::graph::SDPA_attributes>(std::make_shared<modifiers::Softcap>());
    attributes.set_generate_stats(true);
    if (p_.has_sinks) {
      attributes.set_sink_token(graph_.tensor(Tensor_attributes()
                                                  .set_uid(kSinks)
                                                  .set_data_type(fe::DataType_t::FLOAT)
                                                  .set_dim({1, p_.heads, 1, 1})
                                                  .set_stride({p_.heads, 1, 1, 1})));
    }
    const auto [o, statistics] = graph_.sdpa(input(kQ), input(kK), input(kV), attributes);
    describe(*o, kO).set_output(true);
    describe(*statistics, kStatistics).set_output(true);
  }

  /// It needs no sinks, as the statistics have them.
  void add_backward() {
    const auto cap = std::make_shared<modifiers::Softcap>();
    auto attributes = masked<fe::graph::SDPA_backward_attributes>(cap);
    attributes.set_deterministic_algorithm(p_.deterministic);
    if (p_.soft_cap > 0) {
      attributes.set_score_mod_bprop(
          [cap, bound = p_.soft_cap](std::shared_ptr<Graph> graph, GraphTensor dscores) {
            return cap->backward(graph, dscores, std::make_shared<Tensor_attributes>(bound));
          });
    }
    const auto [dq, dk, dv] = graph_.sdpa_backward(input(kQ), input(kK), input(kV), input(kO),
                                                   input(kDo), input(kStatistics), attributes);
    describe(*dq, kDq).set_output(true);
    describe(*dk, kDk).set_output(true);
    describe(*dv, kDv).set_output(true);
  }

 private:
  /// The scale, the soft cap and the mask, which are the same in both passes.
  template <class Attributes>
  Attributes masked(const std::shared_ptr<modifiers::Softcap>& cap) const {
    // Without an offset the two are the same, and every engine takes the first.
    const auto diagonal = p_.queries == p_.keys ? fe::DiagonalAlignment_t::TOP_LEFT
                                                : fe::DiagonalAlignment_t::BOTTOM_RIGHT;
    Attributes attributes;
    attributes.set_attn_scale(p_.scale);
    if (p_.is_packed) attributes.set_seq_len_q(query_lengths_).set_seq_len_kv(key_lengths_);
    if (p_.soft_cap == 0) {
      attributes.set_padding_mask(p_.is_packed).set_diagonal_alignment(diagonal);
      attributes.set_diagonal_band_right_bound(0);
      if (p_.window > 0) attributes.set_diagonal_band_left_bound(p_.window);
      return attributes;
    }
    // A soft cap is a score modifier, which excludes the built-in masks, so it applies them itself.
    attributes.set_score_mod([cap, diagonal, p = p_, queries = query_lengths_, keys = key_lengths_](
                                 std::shared_ptr<Graph> graph, GraphTensor scores) {
      scores = cap->forward(graph, scores, std::make_shared<Tensor_attributes>(p.soft_cap));
      if (p.is_packed) scores = modifiers::padding_mask(graph, scores, keys, queries);
      const auto window = p.window > 0 ? std::optional(p.window) : std::nullopt;
      return modifiers::sliding_window_mask(graph, scores, diagonal, window, 0, p.queries, p.keys,
                                            queries, keys);
    });
    return attributes;
  }

  GraphTensor vector(int id, std::int64_t size, fe::DataType_t type) const {
    return graph_.tensor(Tensor_attributes()
                             .set_uid(id)
                             .set_data_type(type)
                             .set_dim({size, 1, 1, 1})
                             .set_stride({1, 1, 1, 1}));
  }

  GraphTensor input(CudnnMatrix matrix) const {
    Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, matrix));
  }

  Tensor_attributes& describe(Tensor_attributes& tensor, CudnnMatrix matrix) const {
    tensor.set_uid(kFirstMatrix + static_cast<int>(matrix));
    const bool of_keys = has_key_rows(matrix);
    const std::int64_t heads = of_keys ? p_.kv_heads : p_.heads;
    const std::int64_t length = of_keys ? p_.keys : p_.queries, stride = p_.strides[matrix];
    std::int64_t width = p_.value_dim;
    if (matrix == kQ || matrix == kK || matrix == kDq || matrix == kDk) width = p_.dim;
    if (matrix == kStatistics) {
      width = 1;
      tensor.set_data_type(fe::DataType_t::FLOAT);
    }
    tensor.set_dim({p_.entries, heads, length, width});

    // Some of cuDNN's kernels assume these strides of dense statistics, whatever they are told.
    if (matrix == kStatistics && !p_.has_ragged_statistics) {
      return tensor.set_stride({heads * length, length, 1, 1});
    }
    if (!p_.is_packed) {
      const std::int64_t rows = (of_keys ? p_.key_rows : p_.query_rows) / p_.entries;
      return tensor.set_stride({rows * stride, width, stride, 1});
    }
    const int id = kFirstOffsets + static_cast<int>(matrix);
    return tensor.set_stride({length * stride, width, stride, 1})
        .set_ragged_offset(vector(id, p_.entries + 1, fe::DataType_t::INT64));
  }

  Graph& graph_;
  const CudnnProblem& p_;
  GraphTensor query_lengths_, key_lengths_;
};

std::string message_of(fe::error_t status) {
  if (status.is_good()) return {};
  return status.get_message().empty() ? "it gives no reason" : status.get_message();
}

/// NVRTC opens its builtins by name alone, which the loader cannot find in a wheel. They lie beside
/// it. Returns why they could not be loaded, or nothing.
std::string load_nvrtc_builtins() {
  int major = 0, minor = 0;
  Dl_info nvrtc{};
  nvrtcVersion(&major, &minor);
  // The string lies in the library, where the address of a function may be that of our own stub.
  if (dladdr(nvrtcGetErrorString(NVRTC_SUCCESS), &nvrtc) == 0) return "NVRTC has no file";
  const auto file = std::filesystem::path(nvrtc.dli_fname)
                        .replace_filename("libnvrtc-builtins.so." + std::to_string(major) + "." +
                                          std::to_string(minor));
  return dlopen(file.c_str(), RTLD_LAZY) == nullptr ? dlerror() : "";
}

}  // namespace

struct CudnnGraph::Frontend {
  Graph graph;
};

CudnnGraph::CudnnGraph(CudnnTarget target, const CudnnProblem& problem)
    : target_(std::move(target)), frontend_(std::make_unique<Frontend>()) {
  frontend_->graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT)
      .set_sm_version(target_.architecture);
  Builder builder(frontend_->graph, problem);
  problem.is_backward ? builder.add_backward() : builder.add_forward();
}

CudnnGraph::~CudnnGraph() = default;

std::string CudnnGraph::find_engine() {
  Graph& graph = frontend_->graph;
  fe::error_t status;
  if (target_.handle == nullptr) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    status = properties->deserialize({target_.properties.begin(), target_.properties.end()});
    graph.set_device_properties(properties);
  }
  if (status.is_good()) status = graph.validate();
  if (status.is_good()) status = graph.build_operation_graph(target_.handle);
  if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
  if (status.is_good()) status = graph.check_support();
  return message_of(status);
}

std::string CudnnGraph::compile() {
  static const std::string builtins = load_nvrtc_builtins();
  std::string problem = message_of(frontend_->graph.build_plans());
  if (problem.empty()) return {};
  std::array<char, 1024> cause{};
  cudnnGetLastErrorString(cause.data(), cause.size());
  for (const std::string& more : {std::string(cause.data()), builtins}) {
    if (!more.empty()) problem += "; " + more;
  }
  return problem;
}

std::int64_t CudnnGraph::workspace_bytes() const { return frontend_->graph.get_workspace_size(); }

std::string CudnnGraph::execute(cudaStream_t stream, const CudnnOperands& operands,
                                void* workspace) const {
  if (const cudnnStatus_t status = cudnnSetStream(target_.handle, stream)) {
    return cudnnGetErrorString(status);
  }
  std::unordered_map<std::int64_t, void*> addresses{{kSinks, operands.sinks},
                                                    {kQueryLengths, operands.query_lengths},
                                                    {kKeyLengths, operands.key_lengths}};
  for (int matrix = 0; matrix < kCudnnMatrices; ++matrix) {
    addresses[kFirstMatrix + matrix] = operands.matrices[matrix];
    addresses[kFirstOffsets + matrix] = operands.offsets[matrix];
  }
  std::erase_if(addresses, [](const auto& entry) { return entry.second == nullptr; });
  return message_of(frontend_->graph.execute(target_.handle, addresses, workspace));
}

}  // namespace sennit::cuda

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <map>

#include "bindings/bindings.h"
#include "graph/sharding.h"

namespace py = pybind11;

namespace sennit::bindings {
namespace {

/// Returns the outputs that are for authors.
std::vector<ValueId> apply(Graph& graph, std::string_view name, const std::vector<ValueId>& inputs,
                           const std::map<std::string, double>& numbers, const std::string& line) {
  Attributes attributes;
  for (const auto& [key, value] : numbers) attributes = attributes.with(intern(key), value);
  graph.provenance = {line};
  const Op& op = find_op(name);
  std::vector<ValueId> outputs = graph.add(op, inputs, attributes);
  outputs.resize(op.results);
  return outputs;
}

/// `parameters` are those of the graph's weight slots. Any number of tokens gives the same answer.
std::string placement_of(const Graph& graph, const Model& model, const std::vector<int>& parameters,
                         int tensor, bool sequence, ValueId value) {
  const ShardingOptions options{.place = on_tensor_axis({tensor, 0, sequence && tensor > 1}),
                                .seq_len = tensor,
                                .tokens = tensor};
  std::vector<Placements> weights;
  weights.reserve(parameters.size());
  for (const int id : parameters) weights.push_back(options.place.place(model.parameters[id]));
  return describe_placement(graph, weights, options, value);
}

}  // namespace

void bind_graph(py::module_& module) {
  module.attr("TOKENS") = kTokens;
  module.attr("NONE") = kNone;
  py::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::gelu)
      .value("silu", Activation::silu)
      .value("relu", Activation::relu)
      .value("tanh", Activation::tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("softplus", Activation::softplus);
  py::enum_<Relation>(module, "Relation")
      .value("less", Relation::less)
      .value("less_equal", Relation::less_equal)
      .value("greater", Relation::greater)
      .value("greater_equal", Relation::greater_equal)
      .value("equal", Relation::equal)
      .value("not_equal", Relation::not_equal);
  py::enum_<Distribution>(module, "Distribution")
      .value("normal", Distribution::normal)
      .value("uniform", Distribution::uniform)
      .value("truncated_normal", Distribution::truncated_normal);
  py::enum_<Saved>(module, "Saved")
      .value("whole", Saved::whole)
      .value("by_name", Saved::by_name)
      .value("never", Saved::never);

  const auto reader = [](Slot::Kind kind) {
    return [kind](Graph& graph, int index, std::int64_t rows, std::int64_t cols) {
      return graph.read({kind, index}, {DType::f32, rows, cols});
    };
  };
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def("input", reader(Slot::Kind::input))
      .def("weight", reader(Slot::Kind::weight))
      .def("constant", reader(Slot::Kind::constant))
      .def("router_shares", reader(Slot::Kind::router_shares))
      .def("router_bias", reader(Slot::Kind::router_bias))
      .def("tokens", [](Graph& graph) { return graph.read(columns::tokens); })
      .def("positions", [](Graph& graph) { return graph.read(columns::positions); })
      .def("targets", [](Graph& graph) { return graph.read(columns::targets); })
      .def("ahead",
           [](Graph& graph, Model& model, bool of_targets, int distance) {
             using enum DerivedColumn::Kind;
             return graph.read(
                 model.derive_column(of_targets ? targets_ahead : tokens_ahead, distance));
           })
      .def("column", [](Graph& graph, Model& model,
                        const std::string& name) { return graph.read(model.name_column(name)); })
      .def("placement", &placement_of)
      .def("holds_ids",
           [](const Graph& graph, ValueId value) { return !is_float(graph.shape(value).dtype); })
      .def("apply", &apply)
      .def("shape",
           [](const Graph& graph, ValueId value) {
             return std::pair(graph.shape(value).rows, graph.shape(value).cols);
           })
      .def_readwrite("outputs", &Graph::outputs);

  py::class_<Model>(module, "Model")
      .def(py::init<>())
      .def("add_parameter",
           [](Model& model, const std::string& name, const std::vector<std::int64_t>& dims,
              std::optional<int> dim, int heads, float mean, float deviation, bool frozen,
              bool is_adapter, int experts, int distribution, bool is_stacked_bias, double lr_scale,
              Saved saved) {
             const auto split =
                 dim ? std::optional(Split{static_cast<Dim>(*dim), heads}) : std::nullopt;
             model.parameters.push_back({name, dims, split, mean, deviation, frozen, is_adapter,
                                         experts, static_cast<Distribution>(distribution),
                                         is_stacked_bias, lr_scale, saved});
           })
      .def("add_constant",
           [](Model& model,
              const py::array_t<float, py::array::c_style | py::array::forcecast>& values) {
             model.constants.push_back({{DType::f32, values.shape(0), values.shape(1)},
                                        {values.data(), values.data() + values.size()}});
           })
      .def("add_blank_constant",
           [](Model& model, std::int64_t rows, std::int64_t cols) {
             model.constants.push_back({{DType::f32, rows, cols}, {}});
           })
      .def("add_metric",
           [](Model& model, const std::string& name, bool is_loss, bool is_validated) {
             model.metrics.push_back({name, is_loss, is_validated});
           })
      .def("add_router",
           [](Model& model, const std::string& name, int experts, bool has_bias, float bias_rate) {
             model.add_router({name, experts, has_bias, bias_rate});
           })
      .def("add_block",
           [](Model& model, const std::string& name, const Graph& graph,
              const std::vector<int>& parameters, const std::vector<std::pair<ValueId, int>>& terms,
              const std::vector<int>& routers) {
             model.blocks.push_back({name, graph, parameters, {}, routers});
             for (const auto& [value, metric] : terms)
               model.blocks.back().terms.push_back({value, metric});
           })
      .def_readwrite("teacher_blocks", &Model::teacher_blocks)
      .def_readwrite("cached_tokens", &Model::cached_tokens)
      .def_readwrite("has_own_loss", &Model::has_own_loss);
}

}  // namespace sennit::bindings

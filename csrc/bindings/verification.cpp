#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "comm/exchange.h"
#include "graph/ops.h"
#include "program/fp8_recipes.h"
#include "runtime/backend/backend.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace sennit::bindings {
namespace {

/// The layout that this job would take, with this rank's process groups. Called by every rank.
py::dict job_layout(const Config& config, const Model& model, const std::string& table) {
  World& world = job_world();
  const Target target = open_backend(config, world).target;
  const Layout layout = resolve_layout(model, config, world.size(), target, table);
  const Mesh& mesh = layout.mesh;
  return py::dict(
      "on_gpu"_a = !target.is_host, "precision"_a = layout.precision(),
      "fp8_scaling"_a = layout.fp8 ? std::optional(name_of(*layout.fp8)) : std::nullopt,
      "grain"_a = layout.fp8 ? layout.fp8->grain : 1, "stages"_a = layout.schedule.stages(),
      "micro_batch"_a = layout.micro_batch, "micro_batches"_a = layout.schedule.micro_batches,
      "overlaps"_a = !layout.overlapped.empty(),
      "groups"_a = py::dict("tensor"_a = mesh.group(world.rank(), MeshAxis::tensor),
                            "context"_a = mesh.group(world.rank(), MeshAxis::context),
                            "expert"_a = mesh.group(world.rank(), MeshAxis::expert),
                            "data"_a = mesh.group(world.rank(), kDataAxes),
                            "pipeline"_a = mesh.group(world.rank(), MeshAxis::pipeline)));
}

std::vector<std::string> trained_parameters(const Config& config, Model model) {
  freeze(model, config.model.freeze);
  std::vector<std::string> names;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.frozen) names.push_back(parameter.name);
  }
  return names;
}

/// Whether the smallest change of a value can change a gradient by a whole term.
bool has_gradient_jumps(const Model& model) {
  const auto has_jump = [](const Node& node) {
    if (node.op == &ops::clamp || node.op == &ops::compare) return true;
    return node.op == &ops::activation &&
           node.attributes.get<Activation>("function") == Activation::relu;
  };
  return std::ranges::any_of(model.blocks, [&](const Block& block) {
    return std::ranges::any_of(block.graph.nodes, has_jump);
  });
}

}  // namespace

void bind_verification(py::module_& module) {
  module.def("all_gather",
             [](const std::string& text) { return all_gather_values(job_world(), text); });
  module.def("job_layout", &job_layout);
  module.def("count_parameters", &Model::parameter_count);
  module.def("trained_parameters", &trained_parameters);
  module.def("has_gradient_jumps", &has_gradient_jumps);
}

}  // namespace sennit::bindings

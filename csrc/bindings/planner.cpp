#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "core/arithmetic.h"
#include "core/text.h"
#include "device/cpu/host.h"
#include "planner/alternatives.h"
#include "planner/nearest_fit.h"
#include "planner/search.h"
#include "planner/target.h"
#include "program/listing.h"
#include "program/usage.h"
#include "runtime/backend/calibration.h"
#include "runtime/backend/cuda_loader.h"
#include "runtime/islands/change.h"
#include "storage/boxes.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace sennit::bindings {
namespace {

using namespace planner;

template <class Value>
py::dict by_tier(const Value& value) {
  py::dict tiers;
  for (int tier = 0; tier < kTiers; ++tier) {
    tiers[py::str(name_of(static_cast<Tier>(tier)))] = value(tier);
  }
  return tiers;
}

py::dict to_dict(const Prediction& prediction) {
  const auto categories = [&](int tier) {
    py::dict bytes;
    for (const auto& [role, size] : prediction.arenas[tier].by_role) {
      bytes[py::str(name_of(role))] = size;
    }
    return bytes;
  };
  const Layout& layout = prediction.layout;
  const double step = prediction.step_seconds;
  return py::dict(
      "step_seconds"_a = step, "model_flops_utilization"_a = prediction.utilization,
      "bubble_fraction"_a = prediction.bubble_seconds / step,
      "exposed_communication_fraction"_a = prediction.exposed_seconds / step,
      "transfer_seconds"_a = prediction.transfer_seconds, "fits"_a = prediction.fits,
      "memory"_a = by_tier([&](int tier) { return prediction.arenas[tier].bytes; }),
      "room"_a = by_tier([&](int tier) { return prediction.available[tier]; }),
      "memory_by_category"_a = by_tier(categories),
      "host_memory_per_node"_a = prediction.node_bytes,
      "checkpoint_bytes"_a = prediction.checkpoint_bytes,
      "layout"_a = py::dict(
          "pipeline"_a = layout.mesh.size(MeshAxis::pipeline),
          "data"_a = layout.mesh.size(kDataAxes), "tensor"_a = layout.mesh.size(MeshAxis::tensor),
          "context"_a = layout.mesh.size(MeshAxis::context),
          "expert"_a = layout.mesh.size(MeshAxis::expert), "stages"_a = layout.schedule.stages(),
          "shards"_a = layout.shards(MeshView::dense),
          "expert_shards"_a = layout.shards(MeshView::experts),
          "expert_transfer"_a = layout.experts_by_all_to_all ? "all-to-all" : "all-gather",
          "micro_batch"_a = layout.micro_batch, "micro_batches"_a = layout.schedule.micro_batches,
          "precision"_a = layout.precision()),
      "attention"_a = std::vector(prediction.attention.begin(), prediction.attention.end()),
      "unproven"_a = layout.target.gpu.has_value(), "advice"_a = prediction.advice);
}

Model frozen(Model model, const Config& config) {
  freeze(model, config.model.freeze);
  return model;
}

struct Planner {
  Model model;
  Cluster cluster;
  Job job;

  Planner(const Config& config, const Model& traced, int ranks, const std::string& table,
          const Cluster& cluster)
      : model(frozen(traced, config)), cluster(cluster), job{model, config, ranks, table} {}
};

void explain(const Config& config, const Model& traced, const std::string& table, bool on_gpus,
             int ranks, int node_ranks, int rank,
             const std::function<void(const std::string&)>& print) {
  const Model model = frozen(traced, config);
  check_trainable(model);
  Target target = on_gpus ? cuda_target(config.run) : cpu_target(config.run);
  target.node_ranks = node_ranks;
  const Layout layout = resolve_layout(model, config, ranks, target, table);
  check_size(model, layout);
  const Compiler compiler(model, layout, config.optimizer, Purpose::train, rank);
  list_program(compiler.link(layout.mesh.index(rank, MeshAxis::pipeline)), print);
}

void bind_plans(py::module_& module) {
  module.def("explain", &explain);
  module.def("format_bytes", &format_bytes);
  module.def("check_layout",
             [](const Config& config, const Model& model, int ranks, const std::string& table) {
               const bool on_cpus = config.run.device == DeviceKind::cpu;
               const Target target = on_cpus ? cpu_target(config.run) : cuda_target(config.run);
               resolve_layout(frozen(model, config), config, ranks, target, table);
             });
  py::class_<Cluster>(module, "Cluster")
      .def(py::init(&parse_cluster))
      .def("storage_bandwidth", [](const Cluster& cluster, int ranks) {
        const std::optional<Link>& link = cluster.links.storage;
        return link ? link->bandwidth * ceil_div(ranks, cluster.ranks_a_node(ranks)) : 0;
      });
  py::class_<Planner>(module, "Planner")
      .def(py::init<const Config&, const Model&, int, const std::string&, const Cluster&>())
      .def_property_readonly("parameters", [](Planner& p) { return p.model.parameter_count(); })
      .def("change_bytes",
           [](Planner& p) {
             std::int64_t bytes = 0;
             for (const Parameter& parameter : p.model.parameters) {
               if (parameter.frozen) continue;
               bytes += encoded_bytes(whole_box(parameter.dims), p.job.config.islands.compress);
             }
             return bytes;
           })
      .def("predict",
           [](Planner& p, bool with_trace) {
             Prediction prediction = predict(p.job, p.cluster, with_trace);
             compare_alternatives(p.job, p.cluster, prediction);
             return py::make_tuple(to_dict(prediction), prediction.trace);
           })
      .def("step_seconds", [](Planner& p) { return predict(p.job, p.cluster).step_seconds; })
      .def("fixed_keys",
           [](Planner& p, const Overrides& given) { return fixed_keys(p.job.config, given); })
      .def("search",
           [](Planner& p, int count, const KeyNames& fixed) {
             py::list rows;
             for (const Found& found : search(p.job, p.cluster, count, fixed)) {
               py::dict plan = to_dict(found.prediction);
               plan["slow_links_step_seconds"] = found.slow_seconds;
               rows.append(py::make_tuple(found.overrides, plan));
             }
             return rows;
           })
      .def("nearest_fit",
           [](Planner& p) { return nearest_fit(p.job, p.cluster, budget_on(p.cluster, p.job)); });
}

void bind_calibration(py::module_& module) {
  module.def("host_cores", [] { return cpu::find_cpus().host; });
  module.def("default_threads", [](int ranks) {
    return cpu::plan_threads({0, ranks}, cpu::find_cpus()).threads;
  });
  module.def("host_gpus", [] {
    return cuda::why_no_gpu().empty() ? cuda::load_plugin().find_gpus().size() : 0;
  });
  module.def("host_memory", [] { return cpu::available_memory(); });
  module.def("job_hosts", [] {
    py::list hosts;
    for (int rank = 0; rank < job_world().size(); ++rank) hosts.append(job_world().host(rank));
    return hosts;
  });
  py::class_<Calibrator>(module, "Calibrator")
      .def(py::init(
          [](const Config& config) { return std::make_unique<Calibrator>(job_world(), config); }))
      .def_property_readonly("description",
                             [](Calibrator& c) { return c.backend().device->description(); })
      .def_property_readonly(
          "device_memory",
          [](Calibrator& c) { return c.backend().device->available(Tier::device); })
      .def_property_readonly("architecture",
                             [](Calibrator& c) {
                               const std::optional<GpuTraits>& gpu = c.backend().target.gpu;
                               return gpu ? std::optional(gpu->architecture) : std::nullopt;
                             })
      .def("time_kernels",
           [](Calibrator& c, const Model& model, const Config& config, int rounds) {
             py::list samples;
             for (const auto& [work, seconds] : c.time_kernels(model, config, rounds)) {
               samples.append(py::make_tuple(work.kernel + std::string(work.variant), work.flops,
                                             work.bytes, work.sides, seconds));
             }
             return samples;
           })
      .def("time_collective",
           [](Calibrator& c, bool sums, const std::vector<int>& ranks, std::int64_t bytes,
              int rounds) {
             return c.time_collective(sums ? Transfer::reduce_scatter : Transfer::all_gather, ranks,
                                      bytes, rounds);
           })
      .def("time_upload", &Calibrator::time_upload);
}

}  // namespace

void bind_planner(py::module_& module) {
  bind_plans(module);
  bind_calibration(module);
}

}  // namespace sennit::bindings

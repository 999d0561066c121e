#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "config/limits.h"
#include "config/load.h"

namespace py = pybind11;

namespace sennit::bindings {

void bind_config(py::module_& module) {
  py::class_<Config>(module, "Config")
      .def("to_yaml", &to_yaml)
      .def("to_json", &to_json)
      .def("island_quorum", [](const Config& config) { return config.islands.least_members(); })
      .def("job_dir", &Config::job_dir);
  module.def("load_config", &load_config, py::arg("path"), py::arg("overrides"));
  module.def("config_reference", &config_reference);
  module.attr("SHAPE_LIMITS") = py::dict(py::cast(limits::kShape));
}

}  // namespace sennit::bindings

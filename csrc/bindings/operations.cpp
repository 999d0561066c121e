#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "runtime/batches.h"
#include "runtime/diagnosis.h"
#include "runtime/signals.h"

namespace py = pybind11;

namespace sennit::bindings {

void bind_operations(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Stopped&) {
      PyErr_SetObject(PyExc_SystemExit, py::int_(Stopped::kExitStatus).ptr());
    }
  });
  module.def("catch_stop_signals", [] { static const StopSignals kUntilExit; });
  module.def("diagnose", [] { return diagnose(job_world()); });

  py::class_<Samples>(module, "TrainingSamples")
      .def(py::init(&training_samples))
      .def_property_readonly("per_epoch", &Samples::per_epoch)
      .def("first_token", &Samples::first_token)
      .def("read", [](const Samples& samples, std::int64_t position, int seq_len) {
        std::vector<std::int32_t> tokens(seq_len + 1);
        samples.read(position, std::numeric_limits<std::int32_t>::max(), tokens);
        return tokens;
      });
}

}  // namespace sennit::bindings

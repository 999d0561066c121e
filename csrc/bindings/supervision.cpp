#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "runtime/backend/diagnosis.h"
#include "runtime/supervision/signals.h"

namespace py = pybind11;

namespace sennit::bindings {

void bind_supervision(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Stopped&) {
      PyErr_SetObject(PyExc_SystemExit, py::int_(Stopped::kExitStatus).ptr());
    }
  });
  module.def("catch_stop_signals", [] { static const StopSignals kUntilExit; });
  module.def("diagnose", [] { return diagnose(job_world()); });
}

}  // namespace sennit::bindings

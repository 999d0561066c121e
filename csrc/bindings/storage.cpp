#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/inventory.h"
#include "core/text.h"
#include "runtime/saving/restore.h"
#include "storage/chunks.h"
#include "storage/file.h"
#include "storage/safetensors.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace sennit::bindings {

namespace {

using Ends = std::pair<std::int64_t, std::int64_t>;
using FloatArray = py::array_t<float, py::array::c_style>;

/// A new array, which `read(box, values)` fills without the interpreter's lock.
template <class Read>
FloatArray read_box(const Ends& rows, const Ends& cols, const Read& read) {
  const Box box{{rows.first, rows.second}, {cols.first, cols.second}};
  FloatArray array({box.rows.size(), box.cols.size()});
  const std::span<float> values(array.mutable_data(), array.size());
  {
    const py::gil_scoped_release unlocked;
    read(box, values);
  }
  return array;
}

void bind_safetensors(py::module_& module) {
  py::class_<SafetensorsFile>(module, "SafetensorsFile")
      .def(py::init<const std::string&>(), "path"_a)
      .def_property_readonly("shapes",
                             [](const SafetensorsFile& file) {
                               std::map<std::string, std::vector<std::int64_t>> shapes;
                               for (const auto& [name, tensor] : file.tensors()) {
                                 shapes[name] = tensor.shape;
                               }
                               return shapes;
                             })
      .def("dtype", [](const SafetensorsFile& file,
                       const std::string& name) { return file.tensors().at(name).dtype; })
      .def_property_readonly("metadata", &SafetensorsFile::metadata)
      .def(
          "read",
          [](const SafetensorsFile& file, const std::string& name, Ends rows, Ends cols) {
            return read_box(rows, cols, [&](const Box& box, std::span<float> values) {
              file.read(name, box, values);
            });
          },
          "name"_a, "rows"_a, "cols"_a);

  py::class_<SafetensorsWriter>(module, "SafetensorsWriter")
      .def(py::init<const std::string&, const SafetensorsWriter::Shapes&, const std::string&,
                    const Metadata&>(),
           "path"_a, "shapes"_a, "dtype"_a, "metadata"_a)
      .def(
          "write",
          [](SafetensorsWriter& writer, const FloatArray& values) {
            writer.write(std::span<const float>(values.data(), values.size()));
          },
          "values"_a)
      .def("close", &SafetensorsWriter::close);
}

void bind_checkpoint(py::module_& module) {
  const auto recorded = [](auto field) {
    return [field](const Checkpoint& checkpoint) { return checkpoint.record().*field; };
  };
  py::class_<Checkpoint>(module, "Checkpoint")
      .def(py::init([](const std::string& run) { return Checkpoint::open(run); }), "run"_a)
      .def_property_readonly("path", &Checkpoint::path)
      .def_property_readonly("names_base", &Checkpoint::names_base)
      .def("has_weight", [](const Checkpoint& checkpoint,
                            const std::string& name) { return checkpoint.has(name, kWeightSlot); })
      .def_property_readonly("step", recorded(&RunRecord::step))
      .def_property_readonly("precision", recorded(&RunRecord::precision))
      .def_property_readonly("config", recorded(&RunRecord::config))
      .def_property_readonly("model", recorded(&RunRecord::model))
      .def_property_readonly("tokenizer", recorded(&RunRecord::tokenizer))
      .def_property_readonly("shapes", recorded(&RunRecord::shapes))
      .def_property_readonly("router_biases",
                             [](const Checkpoint& checkpoint) {
                               std::map<std::string, std::vector<float>> biases;
                               for (const auto& [name, router] : checkpoint.record().routers) {
                                 if (!router.bias.empty()) biases[name] = router.bias;
                               }
                               return biases;
                             })
      .def_property_readonly(
          "attachments",
          [](const Checkpoint& checkpoint) {
            py::dict attachments;
            for (const auto& [name, contents] : checkpoint.record().attachments) {
              attachments[py::str(name)] = py::bytes(contents);
            }
            return attachments;
          })
      .def(
          "read",
          [](const Checkpoint& checkpoint, const std::string& name, Ends rows, Ends cols,
             bool averaged) {
            const std::string slot =
                slot_of(checkpoint, name, averaged ? SavedWeights::averaged : SavedWeights::last);
            return read_box(rows, cols, [&](const Box& box, std::span<float> values) {
              checkpoint.read({name, slot, box}, values);
            });
          },
          "name"_a, "rows"_a, "cols"_a, "averaged"_a = false);
}

std::uint64_t checksum_of_file(const std::string& path) { return checksum_of(File::open(path)); }

void bind_inventory(py::module_& module) {
  py::class_<StepReport>(module, "StepReport")
      .def_readonly("step", &StepReport::step)
      .def_readonly("level", &StepReport::level)
      .def_readonly("path", &StepReport::path)
      .def_property_readonly("size", [](const StepReport& it) { return format_bytes(it.bytes); })
      .def_readonly("shards_here", &StepReport::shards_here)
      .def_readonly("shards", &StepReport::shards)
      .def_readonly("is_milestone", &StepReport::is_milestone)
      .def_readonly("faults", &StepReport::faults);
  module.def(
      "inspect_steps",
      [](const std::string& run_dir, const std::optional<std::string>& local_dir, bool verify) {
        return inspect_steps({run_dir, kSharedMemory, local_dir}, verify);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

void bind_storage(py::module_& module) {
  bind_safetensors(module);
  bind_checkpoint(module);
  bind_inventory(module);
  module.def("checksum_of_file", &checksum_of_file, py::call_guard<py::gil_scoped_release>());
}

}  // namespace sennit::bindings

#include <pybind11/stl.h>

#include <limits>

#include "bindings/bindings.h"
#include "data/conversation_file.h"
#include "runtime/saving/start.h"
#include "runtime/training/data_sets.h"
#include "runtime/training/length.h"

namespace py = pybind11;

namespace sennit::bindings {
namespace {

template <class T>
std::span<const T> values_of(const py::buffer_info& array) {
  expect(array.ndim == 1 && array.strides[0] == sizeof(T), "an array is dense, and of its type");
  return {static_cast<const T*>(array.ptr), static_cast<std::size_t>(array.size)};
}

void add_batch(ConversationWriter& writer, const py::buffer& tokens, const py::buffer& is_answer,
               const py::buffer& lengths) {
  writer.add(values_of<std::int32_t>(tokens.request()),
             values_of<std::uint8_t>(is_answer.request()),
             values_of<std::int64_t>(lengths.request()));
}

TrainingData open_training(const Config& config, const Tokenized& tokenized) {
  DataSets sets = open_data_sets(solitary_world(), config, tokenized, true);
  if (!sets.training) refuse("there is nothing to train on; set data.train");
  return std::move(*sets.training);
}

/// The draws at `positions` of a run that goes on from `from`, or starts afresh.
py::list foresee(TrainingData& data, const Checkpoint* from, std::int64_t first,
                 std::int64_t samples) {
  auto progress = data.resume(from ? from->record().sources : std::vector<SourcePosition>());
  data.advance(progress, std::max<std::int64_t>(first - consumed(progress), 0));
  py::list draws;
  for (const Range range : data.next(progress, samples)) {
    draws.append(py::make_tuple(range.begin, range.end));
  }
  return draws;
}

py::tuple read(const TrainingData& data, std::size_t source, std::int64_t draw, int seq_len) {
  const Ingredient& ingredient = data.blend().ingredients().at(source);
  const std::int64_t index = data.blend().sample_of(source, draw);
  std::vector<std::int32_t> tokens(seq_len), targets(seq_len), positions(seq_len);
  ingredient.source->read(index, std::numeric_limits<std::int32_t>::max(),
                          {tokens, targets, positions});
  return py::make_tuple(draw / ingredient.samples.size(), ingredient.source->locate(index), tokens,
                        targets);
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<ConversationFile, std::shared_ptr<ConversationFile>>(module, "ConversationFile")
      .def(py::init<std::string>())
      .def_property_readonly("warnings", &ConversationFile::warnings);
  py::class_<ConversationWriter>(module, "ConversationWriter")
      .def(py::init<std::string, std::string, std::int64_t, bool>())
      .def("add", &add_batch)
      .def("finish", &ConversationWriter::finish);
  py::class_<Tokenized>(module, "Tokenized")
      .def(py::init([](std::optional<std::int32_t> start, std::optional<std::int32_t> end) {
        return Tokenized{{start, end}};
      }))
      .def("add_conversations", [](Tokenized& tokenized, const std::string& path,
                                   std::shared_ptr<ConversationFile> file) {
        tokenized.conversations[path] = std::move(file);
      });
  py::class_<TrainingData>(module, "TrainingData")
      .def(py::init(&open_training))
      .def("foresee", &foresee)
      .def("read", &read);
  module.def("count_steps", [](const Config& config, const TrainingData* data) {
    return count_steps(config, data);
  });
  module.def("count_samples", [](const Config& config, std::int64_t done, std::int64_t last) {
    return count_samples(config.train, done, last);
  });
  module.def("first_sample_of_island", &first_sample_of_island);
  module.def("continued_run", &continued_run);
}

}  // namespace sennit::bindings

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "graph/isolation.h"
#include "runtime/training/inspection.h"
#include "runtime/training/predictor.h"
#include "runtime/training/trainer.h"

namespace py = pybind11;

namespace sennit::bindings {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Bounds = std::pair<std::int64_t, std::int64_t>;
using WeightReader = std::function<std::optional<Array<float>>(const std::string&, Bounds, Bounds)>;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), static_cast<std::size_t>(array.size())};
}

Bounds bounds(Range range) { return {range.begin, range.end}; }

/// So that a refusal raised in Python is still one when `together` hands it to the other ranks.
template <class Work>
void translating(const Work& work) {
  try {
    work();
  } catch (py::error_already_set& error) {
    if (!error.matches(py::module_::import("sennit._core").attr("Refusal"))) throw;
    throw Refusal(py::str(error.value()));
  }
}

PartialSource source_from(const WeightReader& read) {
  return [read](const Piece& piece, std::span<float> values) {
    std::optional<Array<float>> array;
    translating(
        [&] { array = read(piece.parameter, bounds(piece.box.rows), bounds(piece.box.cols)); });
    if (!array) return false;
    expect(array->size() == values.size(), "a reader gives the box that it is asked for");
    std::copy_n(array->data(), values.size(), values.begin());
    return true;
  };
}

/// The tokens, the targets, the documents, the weights and the named columns.
using BatchArrays = std::tuple<Array<std::int64_t>, Array<std::int64_t>, Array<std::int64_t>,
                               Array<float>, std::map<std::string, Array<float>>>;

CallersBatch batch_of(const BatchArrays& arrays) {
  const auto& [tokens, targets, documents, weights, columns] = arrays;
  CallersBatch batch{span_of(tokens), span_of(targets), span_of(documents), span_of(weights)};
  for (const auto& [name, values] : columns) batch.columns[name] = span_of(values);
  return batch;
}

std::pair<int, int> data_ranks_of(const Engine& engine) {
  const Mesh& mesh = engine.layout().mesh;
  return {mesh.index(engine.world.rank(), kDataAxes), mesh.size(kDataAxes)};
}

Array<float> whole(Trainer& trainer, const std::string& name, const std::string& slot) {
  const auto watching = trainer.watch("reading a parameter of");
  Engine& engine = trainer.engine();
  for (int index = 0; index < std::ssize(engine.model().routers); ++index) {
    const Router& router = engine.model().routers[index];
    if (!router.has_bias || router.bias_name() != name || slot != slot_names::weight) continue;
    return Array<float>(router.experts, engine.router_values(index).bias.data());
  }
  const Parameter& parameter = engine.model().parameter(name);
  return Array<float>(parameter.dims, gather(engine, parameter, slot).data());
}

Array<float> run_block(const Config& config, const Model& model, int block,
                       const std::vector<Array<float>>& inputs, const std::vector<ValueId>& wanted,
                       const BatchArrays& batch, const WeightReader& read) {
  std::vector<Constant> constants;
  constants.reserve(inputs.size());
  for (const Array<float>& input : inputs) {
    constants.push_back({{DType::f32, input.shape(0), input.shape(1)},
                         {input.data(), input.data() + input.size()}});
  }
  const Constant result =
      run_isolated(config, isolate_block(model, block, std::move(constants), wanted),
                   batch_of(batch), source_from(read));
  return Array<float>({result.shape.rows, result.shape.cols}, result.values.data());
}

/// As a last argument of a `repr`, or nothing if there are none.
std::string describe_numbers(std::string_view name, const std::map<std::string, double>& numbers) {
  std::string items;
  for (const auto& [key, value] : numbers) {
    items += fmt::format("{}'{}': {:.6g}", items.empty() ? "" : ", ", key, value);
  }
  return numbers.empty() ? "" : fmt::format(", {}={{{}}}", name, items);
}

std::string describe(const StepResult& result) {
  std::string text =
      fmt::format("StepResult(step={}, loss={:.6g}, grad_norm={:.4g}, lr={:.4g}, tokens={}",
                  result.step, result.loss, result.grad_norm, result.lr, result.tokens);
  if (result.skipped) text += ", skipped=True";
  if (result.validation_loss)
    text += fmt::format(", validation_loss={:.6g}", *result.validation_loss);
  return text + describe_numbers("metrics", result.metrics) + ")";
}

py::list held(Trainer& trainer, const std::string& slot) {
  require_slot(trainer.engine(), slot);
  py::list pieces;
  for (const Holding& holding : holdings(trainer.engine(), slot, Share::held)) {
    const Box& box = holding.piece.box;
    const Array<float> values({box.rows.size(), box.cols.size()},
                              fetch(trainer.engine(), holding).data());
    pieces.append(
        py::make_tuple(holding.piece.parameter, bounds(box.rows), bounds(box.cols), values));
  }
  return pieces;
}

void bind_world(py::module_& module) {
  module.def("rank", [] { return job_world().rank(); });
  module.def("ranks", [] { return job_world().size(); });
  module.def("local_rank", [] { return job_world().local_rank(); });
  module.def("abort", [](int status) { job_world().abort(status); });
  module.def("together", [](const std::function<void()>& work) {
    together(job_world(), [&] { translating(work); });
  });
}

void bind_trainer(py::module_& module) {
  py::class_<StepResult>(module, "StepResult")
      .def("__repr__", &describe)
      .def_readonly("step", &StepResult::step)
      .def_readonly("loss", &StepResult::loss)
      .def_readonly("grad_norm", &StepResult::grad_norm)
      .def_readonly("lr", &StepResult::lr)
      .def_readonly("metrics", &StepResult::metrics)
      .def_readonly("skipped", &StepResult::skipped)
      .def_readonly("passed_over", &StepResult::passed_over)
      .def_readonly("first_sample", &StepResult::first_sample)
      .def_readonly("samples", &StepResult::samples)
      .def_readonly("epochs", &StepResult::epochs)
      .def_readonly("tokens", &StepResult::tokens)
      .def_readonly("step_seconds", &StepResult::step_seconds)
      .def_readonly("tokens_per_second", &StepResult::tokens_per_second)
      .def_readonly("flops_per_second", &StepResult::flops_per_second)
      .def_readonly("mfu", &StepResult::mfu)
      .def_property_readonly("round_members",
                             [](const StepResult& it) {
                               return it.round ? std::optional(it.round->members) : std::nullopt;
                             })
      .def_readonly("initial_validation_loss", &StepResult::initial_validation_loss)
      .def_readonly("validation_metrics", &StepResult::validation_metrics)
      .def_readonly("checkpoint_stall_seconds", &StepResult::checkpoint_stall_seconds)
      .def_readonly("validation_losses", &StepResult::validation_losses)
      .def_readonly("validation_loss_ema", &StepResult::validation_loss_ema)
      .def_readonly("validation_loss", &StepResult::validation_loss);
  py::class_<Evaluation>(module, "Evaluation")
      .def("__repr__",
           [](const Evaluation& it) {
             return fmt::format(
                 "Evaluation(loss={:.6g}, tokens={}{})", it.loss, it.tokens,
                 describe_numbers("losses", it.losses) + describe_numbers("metrics", it.metrics));
           })
      .def_readonly("loss", &Evaluation::loss)
      .def_readonly("losses", &Evaluation::losses)
      .def_readonly("metrics", &Evaluation::metrics)
      .def_readonly("tokens", &Evaluation::tokens);

  py::class_<Trainer>(module, "Trainer")
      .def(py::init([](const Config& config, const Model& model, const std::string& description,
                       const std::string& tokenizer,
                       const std::map<std::string, std::string>& attachments,
                       const WeightReader& first_weights,
                       const std::vector<std::pair<std::string, std::string>>& notes,
                       const Tokenized& data, bool training, bool averaged, bool alone) {
        return std::make_unique<Trainer>(
            alone ? solitary_world() : job_world(), config, model,
            ModelSource{description, tokenizer, attachments, source_from(first_weights), data,
                        notes, averaged ? SavedWeights::averaged : SavedWeights::last},
            training ? Purpose::train : Purpose::evaluate);
      }))
      .def_property_readonly("summary", &Trainer::summary)
      .def_property_readonly("steps_done", &Trainer::steps_done)
      .def_property_readonly("last_step", &Trainer::last_step)
      .def_property_readonly("logged_line", &Trainer::logged_line)
      .def_property_readonly("data_ranks",
                             [](Trainer& trainer) { return data_ranks_of(trainer.engine()); })
      .def_property_readonly("next_batch", &Trainer::next_batch)
      .def_property("callers_state", &Trainer::callers_state, &Trainer::set_callers_state)
      .def("step", py::overload_cast<std::optional<double>>(&Trainer::step),
           py::arg("lr") = py::none(), ReleaseGil())
      .def("step_on",
           [](Trainer& trainer, const BatchArrays& arrays, std::optional<double> lr) {
             const CallersBatch batch = batch_of(arrays);
             const py::gil_scoped_release released;
             return trainer.step(batch, lr);
           })
      .def("set_parameter",
           [](Trainer& trainer, const std::string& name, const Array<float>& values) {
             trainer.set_parameter(trainer.engine().model().parameter(name), span_of(values));
           })
      .def("validate_start", &Trainer::validate_start, ReleaseGil())
      .def("evaluate", &Trainer::evaluate, ReleaseGil())
      .def("evaluate_average", &Trainer::evaluate_average, ReleaseGil())
      .def("save", &Trainer::save, ReleaseGil())
      .def("together",
           [](Trainer& trainer, const std::function<void()>& work) {
             const auto watching = trainer.watch("checking the batch after");
             together(trainer.engine().world, [&] { translating(work); });
           })
      .def("finish_saving", &Trainer::finish_saving, ReleaseGil())
      .def("whole", &whole)
      .def("held", &held);
}

void bind_predictor(py::module_& module) {
  py::class_<Predictor>(module, "Predictor")
      .def(py::init([](const Config& config, const Model& model, bool alone) {
        return std::make_unique<Predictor>(alone ? solitary_world() : job_world(), config, model);
      }))
      .def_property_readonly("data_ranks",
                             [](const Predictor& it) { return data_ranks_of(it.engine()); })
      .def("load", [](Predictor& it, const WeightReader& read) { it.load(source_from(read)); })
      .def("copy_weights",
           [](Predictor& it, Trainer& from, bool only_trained) {
             const auto watching = from.watch("reading the weights of");
             it.copy_weights(from.engine(), only_trained);
           })
      .def("predict",
           [](Predictor& it, const BatchArrays& arrays, int first_position) {
             CallersBatch batch = batch_of(arrays);
             batch.first_position = first_position;
             const std::vector<float> values = it.predict(batch);
             return Array<float>(std::ssize(values), values.data());
           })
      .def("remember", &Predictor::remember);
}

}  // namespace

void bind_runtime(py::module_& module) {
  bind_world(module);
  bind_trainer(module);
  bind_predictor(module);
  module.def("run_block", &run_block);
}

}  // namespace sennit::bindings

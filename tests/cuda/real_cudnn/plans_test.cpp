// The real cuDNN, without a GPU, plans and compiles the graphs that our own code makes. That shows
// what it takes and how much memory it asks for, but not what it computes.
#include <fstream>
#include <map>
#include <sstream>

#include "attention_check.h"
#include "catch.h"
#include "device/cuda/cudnn_call.h"
#include "gpus.h"
#include "graph/compile_blocks.h"
#include "models.h"
#include "program/gpu_workspace.h"

namespace sennit::test {

/// Nothing runs here.
const std::vector<std::unique_ptr<Device>>& devices() {
  static const std::vector<std::unique_ptr<Device>> none;
  return none;
}

namespace {

/// Nothing is run, so every operand may lie here.
alignas(256) std::byte nowhere[256];

/// One call, as the back end would put it to cuDNN.
struct Question {
  template <class Operands>
  Question(const Operands& op, const GpuModel& model, const GpuTraits& gpu)
      : shape(cuda::shape_of(op)),
        route(route_attention(shape, gpu)),
        call(op, gpu),
        graph(std::make_unique<cuda::CudnnGraph>(model.target(), call.problem())) {}

  /// Holds cuDNN's workspace to the planned one, which should not be far above it either.
  void check_builds() const {
    INFO((shape.is_backward ? "backward" : "forward"));
    REQUIRE(route.reason.empty());
    REQUIRE(graph->find_engine().empty());
    const std::string cause = graph->compile();
    INFO(cause);
    REQUIRE(cause.empty());
    const std::int64_t asked = graph->workspace_bytes(), planned = call.batch().library_bytes;
    CHECK(asked <= planned);
    CHECK(planned <= asked + asked / 8 + 2 * kMiB);
  }

  AttentionShape shape;
  AttentionRoute route;
  cuda::CudnnCall call;
  std::unique_ptr<cuda::CudnnGraph> graph;
};

Question ask(const KernelCall& call, const GpuModel& model, bool deterministic = false) {
  const GpuTraits gpu{model.architecture, deterministic, static_cast<int>(cudnnGetVersion())};
  CallReader reader(call);
  if (call.name == "attention") return {operands::Attention<BFloat16>(reader), model, gpu};
  return {operands::AttentionBackward<BFloat16>(reader), model, gpu};
}

AttentionCalls calls_of(const AttentionCase& a) {
  return {a, DType::bf16, [](const Shape& shape) { return Tensor{shape, shape.cols, nowhere}; }};
}

KernelCall call_of(const RoutineStep& step) {
  const auto tensors = [](const std::vector<Reference>& references) {
    std::vector<Tensor> all;
    all.reserve(references.size());
    for (const Reference& each : references) {
      all.push_back(each.slot < 0 ? Tensor{} : Tensor{each.view.shape, each.view.stride, nowhere});
    }
    return all;
  };
  return {step.op->name, tensors(step.inputs), tensors(step.outputs), step.attributes};
}

/// Builds the graphs of a compiled layer, and finds the plan's workspace large enough for each.
/// Returns their number.
int check_job(const ModelShape& shape, BlockOptions options) {
  options.dtype = DType::bf16;
  const auto blocks = compile_blocks(make_model(shape), options);
  int passes = 0;
  for (const Routine& routine : blocks[1]->routines) {
    for (const RoutineStep& step : routine.steps) {
      if (!attention_shape(step)) continue;
      const Question question = ask(call_of(step), kH100);
      CHECK((attention_shape(step) == question.shape));
      CHECK(question.route.workspace_bytes < gpu_workspace_bytes(routine, {}));
      if (question.route.kernel != AttentionKernel::cudnn) continue;
      question.check_builds();
      ++passes;
    }
  }
  return passes;
}

TEST_CASE("cuDNN builds the forward graph of SmolLM2-135M on packed chats", "[jobs]") {
  const ModelShape shape{
      .layers = 1, .hidden = 576, .heads = 9, .kv_heads = 3, .head_dim = 64, .ffn = 1536};
  CHECK(check_job(shape, {.seq_len = 2048, .micro_batch = 16, .document_mask = true}) == 1);
}

TEST_CASE("cuDNN builds the graphs of Qwen2.5-1.5B", "[jobs]") {
  const ModelShape shape{
      .layers = 1, .hidden = 1536, .heads = 12, .kv_heads = 2, .head_dim = 128, .ffn = 8960};
  CHECK(check_job(shape, {.seq_len = 4096, .micro_batch = 4}) == 2);
}

const AttentionCase kPlain{2, 1024, 12, 2, 128};
const AttentionCase kPacked = kPlain.packed({300});

TEST_CASE("cuDNN builds the whole contract in the planned workspace") {
  const AttentionCase all = kPlain.at(256).in_window(512).capped(30).with_sinks();
  ask(calls_of(all.packed({300})).forward, kH100).check_builds();
  ask(calls_of(all).backward, kH100).check_builds();
  ask(calls_of(kPlain.in_window(512)).backward, kH100, true).check_builds();
  ask(calls_of(AttentionCase{1, 2048, 8, 8, 192}.with_values(128)).backward, kH100).check_builds();
}

TEST_CASE("the kernels for Ampere, which need more, have it planned too") {
  ask(calls_of({2, 1024, 8, 8, 64}).backward, kA100).check_builds();
  ask(calls_of(kPacked).forward, kA100).check_builds();
}

/// A row of the manual's table.
struct Row {
  AttentionCase call;
  bool deterministic = false;
  bool is_our_choice = false;  ///< cuDNN may have an engine that we do not use
};

const std::map<std::string, Row> kRows = {
    {"causal, with grouped heads", {kPlain}},
    {"a window, an offset and sinks", {kPlain.in_window(512).at(200).with_sinks()}},
    {"values of a width of their own", {kPlain.with_values(64)}},
    {"documents, also with a window, an offset and sinks",
     {kPacked.in_window(512).at(200).with_sinks(), false, true}},
    {"documents, with a soft cap and values of their own width",
     {kPacked.capped(50).with_values(64), false, true}},
    {"a soft cap, also with a window", {kPlain.capped(50).in_window(512)}},
    {"heads of 192, with values of 128", {AttentionCase{2, 1024, 8, 8, 192}.with_values(128)}},
    {"other heads of 136 to 256", {{2, 1024, 8, 4, 256}}},
    {"`run.deterministic`", {kPlain, true}},
    {"`run.deterministic`, on 32 heads of 8,192 tokens", {{1, 8192, 32, 8, 128}, true, true}},
    {"heads that are no multiple of 8", {{2, 1024, 8, 4, 36}}},
    {"dropout", {kPlain.dropping(0.1), false, true}},
};

/// The cells of each row of the table whose heading begins so.
std::map<std::string, std::vector<std::string>> manual_table(const std::string& heading) {
  std::ifstream manual(SENNIT_CUDA_MANUAL);
  std::string line;
  while (std::getline(manual, line) && !line.starts_with("| " + heading)) {
  }
  std::getline(manual, line);
  std::map<std::string, std::vector<std::string>> rows;
  while (std::getline(manual, line) && line.starts_with('|')) {
    std::vector<std::string> cells;
    std::istringstream text(line.substr(1));
    for (std::string cell; std::getline(text, cell, '|');) {
      cells.push_back(cell.substr(1, cell.size() - 2));
    }
    rows[cells[0]].assign(cells.begin() + 1, cells.end());
  }
  return rows;
}

TEST_CASE("the manual's table is the routes, and the routes are cuDNN's own answers") {
  const auto table = manual_table("attention in bf16");
  CHECK(table.size() == kRows.size());
  // Another version may have other engines. Only one that lacks an engine of ours is a fault.
  const bool is_known = cudnnGetVersion() / 100 == kPlannedCudnn / 100;
  for (const auto& [name, row] : kRows) {
    REQUIRE(table.contains(name));
    const AttentionCalls calls = calls_of(row.call);
    for (int column = 0; column < std::ssize(kGpuModels); ++column) {
      INFO(name << ", on sm_" << kGpuModels[column].architecture);
      int passes = 0;
      for (const KernelCall& call : {calls.forward, calls.backward}) {
        const Question question = ask(call, kGpuModels[column], row.deterministic);
        const std::string refusal = question.graph->find_engine();
        INFO(call.name << ": " << refusal);
        if (question.route.kernel == AttentionKernel::cudnn) {
          CHECK(refusal.empty());
          ++passes;
        } else if (is_known && !row.is_our_choice) {
          CHECK_FALSE(refusal.empty());
        }
      }
      const char* const kCells[] = {"ours", "forward", "cuDNN"};
      if (is_known) CHECK(table.at(name).at(column) == kCells[passes]);
    }
  }
}

}  // namespace
}  // namespace sennit::test

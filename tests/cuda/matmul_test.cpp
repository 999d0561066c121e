// What reaches cuBLASLt. The harness has bf16 algorithms only for what tensor cores take at full
// speed, so a matmul that binds there is aligned.
#include <cstdlib>

#include "catch.h"
#include "device/cuda/matmul_blocks.h"
#include "models.h"
#include "planner/target.h"
#include "program/compiler.h"
#include "rig.h"

namespace sennit::test {
namespace {

struct Published {
  const char* name;
  ModelShape shape;
};

const std::vector<Published> kModels = {
    {"SmolLM2-135M", {Family::llama, 1, 576, 9, 3, 64, 1536, 49152, 1024, true}},
    {"Qwen2.5-1.5B", {Family::llama, 1, 1536, 12, 2, 128, 8960, 151936, 1024, true}},
    {"GPT-2", {Family::gpt2, 1, 768, 12, 12, 64, 3072, 50257, 1024, true}}};

/// Binding reads no memory, so each operand keeps only its address within a page.
KernelCall call_of(const Program& program, const Instruction& instruction, std::byte* page) {
  const auto& launch = std::get<Launch>(instruction.action);
  KernelCall call{.name = launch.op->name, .attributes = launch.attributes};
  for (const auto& operand : instruction.operands) {
    Tensor& tensor =
        (call.inputs.size() < launch.inputs ? call.inputs : call.outputs).emplace_back();
    if (operand.buffer < 0) continue;
    const View& view = operand.view;
    const int64_t address =
        program.addresses(operand).begin + view.column * size_of(view.shape.dtype);
    tensor = {view.shape, view.stride, page + address % 4096};
  }
  return call;
}

cuda::Matmul matmul_of(const KernelCall& call) {
  return {.left = {call.inputs[0], call.name == "linear_weight_gradient"},
          .right = {call.inputs[1], call.name == "linear"},
          .result = {call.outputs[0]}};
}

int64_t products_in(const cuda::Matmul& matmul) {
  return matmul.left.matrix.size() * matmul.right.cols();
}

TEST_CASE("each bf16 matmul of three published models has the alignment of tensor cores") {
  const auto& [name, shape] = GENERATE(from_range(kModels));
  const int tensor = GENERATE(1, 2, 3);
  const bool overlaps = GENERATE(false, true);
  if (shape.heads % tensor != 0 || shape.kv_heads % tensor != 0) return;
  INFO(name << " on " << tensor << " tensor ranks");
  const Model model = make_model(shape);
  const Config config{.data = {.seq_len = 960},
                      .train = {.global_batch = 20, .micro_batch = 20},
                      .parallel = {.tensor = tensor, .overlap = overlaps}};
  const Compiler compiler(model, resolve_layout(model, config, tensor, cuda_target(config.run)), {},
                          Purpose::train, tensor - 1);
  const Program program = compiler.link(0);
  Rig rig;
  const Memory page = rig.device->allocate(Tier::device, 4096);
  int matmuls = 0;
  for (const Instruction& instruction : program.instructions) {
    const auto* launch = std::get_if<Launch>(&instruction.action);
    if (launch == nullptr || !launch->op->name.starts_with("linear")) continue;
    INFO(launch->op->name << " of block " << instruction.origin.block);
    ++matmuls;
    const KernelCall call = call_of(program, instruction, page.get());
    CHECK_NOTHROW(rig.device->bind(call));

    const cuda::Matmul whole = matmul_of(call);
    const cuda::MatmulBlocks cut = cut_matmul(whole, cuda::Cutting::aligned, 0);
    int64_t in_place = 0;
    for (const cuda::MatmulBlock& block : cut.blocks) {
      if (!block.left && !block.right) in_place += products_in(block.matmul);
    }
    // Only the odd end of a vocabulary is copied.
    const bool is_odd = instruction.origin.block == 2 && shape.vocab % (8 * tensor) != 0;
    CHECK(cut.blocks.size() <= (is_odd ? 2 : 1));
    CHECK(in_place >= products_in(whole) - (is_odd ? products_in(whole) / 2000 : 0));
  }
  // Six of a layer's matmuls may be cut.
  const int pieces = !overlaps ? 1 : tensor == 2 ? 4 : tensor;
  CHECK(matmuls == 3 * 4 + 3 * 3 + 6 * (pieces - 1));
}

TEST_CASE("blocks of any matmul cover it, within a bounded workspace") {
  alignas(16) static std::byte memory[32];
  const auto [m, n, k] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{32768, 4097, 4099}, {8192, 50257, 768}, {8192, 4096, 50257}, {8192, 1, 151936}}));
  const bool turned = GENERATE(false, true);
  const auto factor = [&](int64_t rows, int64_t cols) {
    if (turned) std::swap(rows, cols);
    return cuda::MatmulOperand{{{DType::bf16, rows, cols}, cols, memory + 2}, turned};
  };
  const cuda::Matmul whole{factor(m, k), factor(k, n), {{{DType::bf16, m, n}, n, memory}}};
  const cuda::MatmulBlocks cut = cut_matmul(whole, cuda::Cutting::plain, 0);
  CHECK(cut.workspace_bytes <= 64 * kMiB);
  int64_t products = 0, stored = 0;
  for (const cuda::MatmulBlock& block : cut.blocks) {
    products += products_in({{block.left, turned}, {block.right, turned}});
    stored += block.result.size();
  }
  CHECK(products == m * n * k);
  CHECK(stored == m * n);
}

/// Of small whole numbers, whose sums are exact in any order.
void check_exact_linear(int64_t rows, int64_t inputs, int64_t outputs) {
  const auto pattern = [](Shape shape) {
    return tabulate(shape, [](auto r, auto c) { return (r * 7 + c * c) % 5 - 2; });
  };
  const Values x = pattern({DType::bf16, rows, inputs}),
               w = pattern({DType::bf16, outputs, inputs});
  const Values bias = pattern({DType::bf16, 1, outputs});
  const Values y = tabulate({DType::bf16, rows, outputs}, [&](auto r, auto c) {
    double sum = bias(0, c);
    for (int64_t i = 0; i < inputs; ++i) sum += x(r, i) * w(c, i);
    return rounded(DType::bf16, sum);
  });
  Rig rig;
  const Tensor result = rig.zeros(y);
  rig.run({"linear", {rig.upload(x), rig.upload(w), rig.upload(bias)}, {result}});
  const bool is_exact = rig.download(result) == y.data;
  CHECK(is_exact);
}

TEST_CASE("a weight that is not aligned goes through the workspace in several blocks") {
  check_exact_linear(1, 2063, 2056);
}

TEST_CASE("where cuBLASLt has no algorithm, a plainer matmul is tried, and then it is an error") {
  setenv("HARNESS_FAULT", "cublas:no-bias", 1);
  check_exact_linear(5, 16, 24);
  setenv("HARNESS_FAULT", "cublas:no-algorithm", 1);
  CHECK_THAT(message_of<Error>([] { check_exact_linear(5, 16, 24); }),
             mentions("no algorithm for a bf16 matmul of [5, 16] by [16, 24]"));
  unsetenv("HARNESS_FAULT");
}

}  // namespace
}  // namespace sennit::test

// What the programs for slow links promise, and damage to them.

#include "catch.h"
#include "fixture.h"
#include "program/passes/passes.h"

namespace sennit::test {
namespace {

/// Four nodes of two ranks.
Job on_nodes(const ParallelConfig& parallel) {
  return {.shape = {.layers = 4}, .parallel = parallel, .data = 8, .target = {.node_ranks = 2}};
}

/// What a rank hands to the collectives that leave its node, in bytes of the whole.
std::int64_t crossing_bytes(const Job& job) {
  const Program program = Compiled(job).link();
  std::int64_t bytes = 0;
  for (const Instruction& instruction : program.instructions) {
    const std::vector<int>& ranks = program.streams[instruction.stream].ranks;
    if (instruction.origin.group < 0 || ranks.empty() || ranks.back() < 2) continue;
    bytes += moved_bytes(instruction, 0);
  }
  return bytes;
}

/// The transfers of a layer's activations on a channel, beside which no such kernel may run.
std::vector<std::string> exposed(const Job& job, std::string_view channel,
                                 std::string_view kernels) {
  Compiled compiled(job);
  const Program program = compiled.link();
  const Overlaps overlaps(program);
  const std::vector<int> transfers = select(program, [&](const Instruction& it) {
    return it.origin.block == 1 && program.streams[it.stream].name == channel &&
           it.operands[0].view.shape.cols == job.shape.hidden;
  });
  REQUIRE(!transfers.empty());
  std::vector<std::string> found;
  for (const int index : transfers) {
    const auto hides = [&](const Instruction& other) {
      return other.origin.same_routine(program.instructions[index].origin) &&
             name_of(other).starts_with(kernels);
    };
    if (overlaps.count(index, hides) == 0) found.push_back(program.describe(index));
  }
  return found;
}

}  // namespace

TEST_CASE("the levels of a process group follow the nodes") {
  using enum MeshAxis;
  const auto levels = [](const Mesh& mesh, MeshAxes axes, int node_ranks) {
    const Levels found = levels_along(mesh, axes, node_ranks);
    return std::pair(found.within, found.across);
  };
  const Mesh mesh = Mesh().with(replica, 2).with(shard, 4).with(context, 2).with(tensor, 2);
  CHECK(levels(mesh, {shard, context}, 8) == std::pair(4, 2));
  CHECK(levels(mesh, {shard, context}, 2) == std::pair(1, 8));
  CHECK(levels(mesh, {shard, context}, 16) == std::pair(8, 1));
  CHECK(levels(mesh, {shard, context}, 0) == std::pair(8, 1));
  CHECK(levels(mesh, replica, 16) == std::pair(1, 2));
  CHECK(levels(Mesh().with(shard, 12), shard, 8) == std::pair(4, 3));
  CHECK(levels(Mesh().with(shard, 6), shard, 8) == std::pair(6, 1));
}

TEST_CASE("each part of ZeRO++ takes its share off the network") {
  const auto bytes = [](const ParallelConfig& parallel) {
    return crossing_bytes(on_nodes(parallel));
  };
  const std::int64_t flat = bytes({.zero = 3, .two_level = false}), two = bytes({.zero = 3});
  CHECK(2 * two == flat);
  CHECK(128 * bytes({.zero = 3, .compress = Compression::int8}) == 33 * two);

  // Each of two micro-batches reduces the gradients, and the weights then cross only once.
  std::int64_t once = 0;
  for (const ParameterGroup& group : Compiled(on_nodes({.zero = 3})).column().groups.all) {
    once += group.size * size_of(DType::f32) / 2;
  }
  const std::int64_t kept = bytes({.zero = 3, .keep_in_node = true});
  CHECK(kept - once == bytes({.zero = 2}) - once);
  CHECK(kept < two);
}

TEST_CASE("NCCL's collectives stay flat unless something needs two levels") {
  Job job = on_nodes({.zero = 3});
  job.target.uses_nccl = true;
  CHECK_FALSE(Compiled(job).layout.has_two_levels);
  job.parallel.compress = Compression::int8;
  CHECK(Compiled(job).layout.has_two_levels);
  job.parallel.two_level = false;
  CHECK_THAT(message_of<Refusal>([&] { Compiled{job}; }), mentions("needs two levels"));
}

TEST_CASE("dropping, doubling or swapping any part of a collective in two levels is caught") {
  const int zero = GENERATE(0, 1, 3);
  Job job = on_nodes({.zero = zero, .compress = GENERATE(Compression::none, Compression::int8)});
  job.shape.layers = 1;
  job.micro_batches = 1;
  if (zero > 0) job.parallel.shard_group = 4;
  Compiled compiled(job);
  const Program program = compiled.link(5);
  REQUIRE(fault_of(compiled, program).empty());
  const Filter is_part = [&](const Instruction& it) {
    return it.origin.group >= 0 &&
           (std::holds_alternative<Transfer>(it.action) || name_of(it).ends_with("int8"));
  };
  const std::vector<int> parts = select(program, is_part);
  REQUIRE(parts.size() >= 9);
  for (const int index : parts) {
    const Instruction &part = program.instructions[index], &next = program.instructions[index + 1];
    CAPTURE(zero, program.describe(index));
    CHECK_FALSE(fault_of(compiled, without(program, index)).empty());
    if (is_part(next) && next.origin.group == part.origin.group) {
      CHECK_FALSE(fault_of(compiled, swapping(program, index, index + 1)).empty());
    }
    if (part.operands[0].buffer != part.operands[1].buffer || is(part, Transfer::all_gather))
      continue;
    CHECK_FALSE(fault_of(compiled, doubling(program, index)).empty());
  }
}

TEST_CASE("a level among the wrong ranks is caught") {
  Compiled compiled(on_nodes({.zero = 3}));
  Program program = compiled.link();
  const auto across = std::ranges::find(program.streams, "shards across nodes", &Channel::name);
  REQUIRE(across->ranks == std::vector{0, 2, 4, 6});
  across->ranks = {0, 1, 2, 3};
  CHECK_THAT(fault_of(compiled, program), mentions("does not gather the shards"));
}

TEST_CASE("int8 within a node, or over a rank's own weights, is caught") {
  Compiled compiled(on_nodes({.zero = 3, .compress = Compression::int8}));
  const Program sound = compiled.link();
  const int decode = select(sound, kernel("decode_int8")).front();

  Program program = sound;
  program.streams[program.instructions[decode - 1].stream].ranks = {0, 1, 2, 3};
  CHECK_THAT(fault_of(compiled, program), mentions("where the config does not ask"));

  // In fp32 and below ZeRO-3, the weights that are gathered are the master weights.
  Compiled unsharded(on_nodes({.zero = 1, .compress = Compression::int8}));
  program = unsharded.link();
  Operand& sum = program.instructions[select(program, kernel("decode_int8")).front()].operands[1];
  sum.buffer = unsharded.column().state(0).find(program.buffers[sum.buffer].group)->weights.buffer;
  passes::derive_waits(program);
  CHECK_THAT(fault_of(unsharded, program), mentions("rounds the state"));
}

TEST_CASE("with overlap, each of a layer's tensor transfers runs beside a matmul") {
  Job job{.shape = {.layers = 1},
          .parallel = {.tensor = GENERATE(2, 4)},
          .micro_batches = 1,
          .recompute = GENERATE(Recompute::none, Recompute::selective, Recompute::full)};
  CHECK(exposed(job, "tensor", "linear").size() >= 6);
  job.parallel.overlap = true;
  Compiled compiled(job);
  Program program = compiled.link();
  CHECK(exposed(job, "tensor", "linear") == std::vector<std::string>{});
  if (job.parallel.tensor == 2) return;
  const int shift = select(program, transfer(program, Transfer::exchange, "tensor")).front();
  std::vector<Route>& routes = program.instructions[shift].routes;
  std::swap(routes[0], routes[1]);
  CHECK_THAT(fault_of(compiled, program), mentions("stands where its routine has exchange"));
}

TEST_CASE("with overlap, only the first and the last of a routine's tokens wait for a link") {
  Job job{.shape = {.layers = 1, .experts = 4},
          .parallel = {.expert = 2,
                       .expert_transfer =
                           GENERATE(ExpertTransfer::all_gather, ExpertTransfer::all_to_all),
                       .overlap = true},
          .data = 2,
          .micro_batches = 1};
  // Of ten: the first half's way out and the second's way back, in F and in B.
  const std::vector<std::string> waits = exposed(job, "expert", "grouped_linear");
  CAPTURE(waits);
  CHECK(waits.size() <= 4);
}

}  // namespace sennit::test

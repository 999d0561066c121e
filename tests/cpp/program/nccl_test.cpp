// What the passes do for NCCL, whose transfers are kernels that take memory and SMs.
#include "catch.h"
#include "core/arithmetic.h"
#include "program/demand.h"
#include "program/fixture.h"
#include "program/passes/passes.h"
#include "program/process_groups.h"

namespace sennit::test {
namespace {

constexpr Target kGpu{.dtype = DType::bf16, .uses_nccl = true};

ProcessGroups groups_of(const Compiler& compiler, const Program& program) {
  ProcessGroups groups;
  add_process_groups(compiler, program, groups);
  return groups;
}

std::int64_t nccl_demand(const Job& job) {
  Compiled compiled(job);
  return demand_of(compiled.column(), compiled.column().outline(0), {}).nccl;
}

/// The origin of the first step of a routine from `index` on.
Origin routine_after(const Program& program, int index) {
  while (program.instructions[index].stream != kComputeStream ||
         program.instructions[index].origin.block < 0) {
    ++index;
  }
  return program.instructions[index].origin;
}

std::int64_t reserved_sms(const Instruction& matmul) {
  const Attributes& attributes = std::get<Launch>(matmul.action).attributes;
  return attributes.has("reserved_sms") ? attributes.get("reserved_sms") : 0;
}

TEST_CASE("an outline tells which process groups its program connects") {
  Compiled compiled({.shape = {.layers = 6, .kv_heads = 2, .tied = true},
                     .parallel = {.tensor = 4, .pipeline = 3, .zero = 1, .shard_group = 2},
                     .data = 4,
                     .target = kGpu});
  const Compiler& compiler = compiled.column();
  // Two tensor ranks have copies of each KV head, and all four have copies of the norms.
  const auto [rank, wanted] =
      GENERATE(table<int, std::string>({{0,
                                         "copies 4, copies 4, pipeline 0 to 1 4, pipeline 1 to 0 "
                                         "4, replicas 16, shards 16, tensor 16, "
                                         "tied 16, world 1, "},
                                        {1,
                                         "copies 4, copies 4, pipeline 0 to 1 4, pipeline 1 to 0 "
                                         "4, pipeline 1 to 2 4, pipeline 2 to 1 4, "
                                         "replicas 16, shards 16, tensor 16, world 1, "}}));
  const ProcessGroups groups = groups_of(compiler, compiler.outline(rank));
  CHECK(groups == groups_of(compiler, compiler.link(rank)));
  std::string found;
  for (const auto& [channel, scratch] : groups) {
    found += fmt::format("{} {}, ", channel.name, channel.max_ctas);
  }
  CHECK(found == wanted);
}

TEST_CASE("NCCL's memory follows the layout") {
  CHECK(nccl_demand({.target = kGpu}) == 0);
  CHECK(nccl_demand({.data = 2, .target = {.is_host = true}}) == 0);
  const std::int64_t plain = nccl_demand({.data = 4, .target = kGpu});
  const std::int64_t hybrid =
      nccl_demand({.parallel = {.zero = 3, .shard_group = 2}, .data = 4, .target = kGpu});
  CHECK(plain == 1136 * kMiB);
  CHECK(hybrid == plain + 800 * kMiB);
}

TEST_CASE("sums in fp32 take a scratch for the largest, unless two ranks round only once anyway") {
  Job job{.parallel = {.tensor = GENERATE(2, 4), .sequence = GENERATE(false, true)},
          .seq_len = 64,
          .target = kGpu};
  const std::int64_t narrow = nccl_demand(job);
  job.parallel.reduce_dtype = ReduceDtype::fp32;
  const std::int64_t scratch = std::int64_t{4} * job.seq_len * job.shape.hidden;
  CHECK(nccl_demand(job) - narrow == (job.parallel.tensor > 2 ? scratch : 0));
}

TEST_CASE("a receive runs beside one block at most, and the verifier insists") {
  const std::string schedule = GENERATE("gpipe", "1f1b", "zero-bubble", "interleaved");
  Compiled compiled({.shape = {.layers = 32},
                     .parallel = {.pipeline = 4,
                                  .virtual_stages = schedule == "interleaved" ? 2 : 1,
                                  .schedule = schedule,
                                  .zero = 0},
                     .micro_batches = 8,
                     .target = kGpu});
  int hidden = 0;
  for (Program& program : compiled.link_all()) {
    const Overlaps overlaps(program);
    for (const int index : select(program, transfer(program, Transfer::receive, "pipeline"))) {
      CAPTURE(schedule, program.rank, program.describe(index));
      for (int earlier = 0; earlier < index; ++earlier) {
        if (program.instructions[earlier].stream != kComputeStream) continue;
        REQUIRE(!overlaps.beside(index, earlier));
      }
      hidden += overlaps.count(index, matmuls_of(routine_after(program, index))) > 0 ? 1 : 0;
    }
    REQUIRE(fault_of(compiled, program).empty());
    for (Instruction& instruction : program.instructions) instruction.paced = false;
    passes::derive_waits(program);
    CHECK_THAT(fault_of(compiled, program), mentions("and spin, ahead of"));
  }
  CHECK(hidden > 0);
}

TEST_CASE("a gather is issued a block or two ahead of its use, unless the bubble hides it") {
  Compiled compiled({.shape = {.layers = 16},
                     .parallel = {.tensor = 2, .pipeline = 2, .zero = 1},
                     .data = 2,
                     .target = kGpu});
  for (const int rank : {0, 1}) {
    const Program program = compiled.column().link(rank);
    const auto first = static_cast<int>(compiled.column().stages[rank].begin);
    const std::vector<int> gathers =
        select(program, transfer(program, Transfer::all_gather, "shards"));
    REQUIRE(gathers.size() >= 8);
    for (const int index : gathers) {
      const int block = program.instructions[index].origin.group;  // each block is one group
      const Origin next = routine_after(program, index);
      CAPTURE(rank, block);
      CHECK(next.micro_batch == 0);
      CHECK(next.block == (rank == 0 ? std::max(block - 1, 0) : first));
    }
  }
}

TEST_CASE("the gathers of a later stage are spread over the work before it") {
  Compiled compiled({.shape = {.layers = 24},
                     .parallel = {.tensor = 2,
                                  .pipeline = 2,
                                  .virtual_stages = 2,
                                  .schedule = "breadth-first",
                                  .zero = 1},
                     .data = 2,
                     .micro_batches = 4,
                     .target = kGpu});
  const Program program = compiled.link();
  const std::vector<int> gathers =
      select(program, transfer(program, Transfer::all_gather, "shards"));
  for (std::size_t i = 2; i < gathers.size(); ++i) {
    CHECK(!routine_after(program, gathers[i]).same_routine(routine_after(program, gathers[i - 1])));
  }
}

TEST_CASE("only the matmuls that run beside transfers leave them SMs") {
  const auto shares = [](const ParallelConfig& parallel, int data) {
    Compiled compiled({.shape = {.layers = 8,
                                 .hidden = 4096,
                                 .heads = 32,
                                 .kv_heads = 8,
                                 .head_dim = 128,
                                 .ffn = 14336,
                                 .positions = 8192},
                       .parallel = parallel,
                       .data = data,
                       .tile_bytes = 16 * kMiB,
                       .seq_len = 8192,
                       .micro_batches = 4,
                       .target = kGpu});
    const Program program = compiled.column().link(0);
    std::map<std::string_view, std::pair<int, int>> counts;  // those that do, and all
    for (const Instruction& it : program.instructions) {
      const auto* launch = std::get_if<Launch>(&it.action);
      if (launch == nullptr || !launch->op->name.starts_with("linear")) continue;
      counts[launch->op->name].first += reserved_sms(it) > 0 ? 1 : 0;
      ++counts[launch->op->name].second;
    }
    std::map<std::string_view, double> found;
    for (const auto& [name, count] : counts) found[name] = 1.0 * count.first / count.second;
    return found;
  };
  for (const auto& [name, share] : shares({}, 1)) CHECK(share == 0);

  auto plain = shares({.zero = 0}, 2);  // only the last backward pass meets a reduction
  CHECK(plain["linear"] < 0.05);
  CHECK(plain["linear_weight_gradient"] > 0.1);
  CHECK(plain["linear_weight_gradient"] <= 0.25);

  // Without sequence parallelism the ranks repeat computations, which have to keep the same bits.
  for (const auto& [name, share] : shares({.tensor = 2, .sequence = false}, 1)) CHECK(share == 0);
  auto tensor = shares({.tensor = 2, .overlap = false}, 1);
  CHECK(tensor["linear"] < 0.05);
  CHECK(tensor["linear_weight_gradient"] > 0.3);
  CHECK(shares({.tensor = 2}, 1)["linear"] > 0.4);  // one piece of two

  CHECK(shares({.zero = 3}, 2)["linear"] > 0.3);
}

TEST_CASE("SMs that are left to no transfer are caught") {
  Compiled compiled({.parallel = {.zero = 0}, .data = 2, .target = kGpu});
  Program program = compiled.link();
  REQUIRE(fault_of(compiled, program).empty());
  const int first = select(program, kernel("linear")).front();
  Attributes& attributes = std::get<Launch>(program.instructions[first].action).attributes;
  attributes = attributes.with("reserved_sms", kLinkCtas);
  CHECK_THAT(fault_of(compiled, program), mentions("cannot run beside it"));
}

}  // namespace
}  // namespace sennit::test

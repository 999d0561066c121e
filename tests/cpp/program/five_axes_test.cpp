// What the programs of experts and of context ranks promise, and damage to them.

#include "catch.h"
#include "fixture.h"
#include "program/verifier/verifier.h"

namespace sennit::test {
namespace {

/// Its experts are sharded and replicated, and over other ranks than its dense weights.
Job sparse_job(ExpertTransfer transfer) {
  return {.shape = {.layers = 1, .experts = 4, .balance = Balance::by_batch},
          .parallel = {.tensor = 2,
                       .zero = 3,
                       .shard_group = 2,
                       .context = 2,
                       .expert = 2,
                       .expert_transfer = transfer},
          .data = 4};
}

std::vector<int> transfers(const Program& program, Transfer kind, std::string_view channel) {
  std::vector<int> found = select(program, transfer(program, kind, channel));
  REQUIRE(!found.empty());
  return found;
}

}  // namespace

TEST_CASE("dropping or doubling a sum of the experts' gradients is caught") {
  Compiled compiled(sparse_job(ExpertTransfer::all_gather));
  const Program program = compiled.link();
  REQUIRE(fault_of(compiled, program).empty());
  for (const int index : transfers(program, Transfer::all_reduce, "expert replicas")) {
    CHECK_THAT(fault_of(compiled, without(program, index)), mentions("summed"));
    CHECK_THAT(fault_of(compiled, doubling(program, index)), mentions("twice"));
  }
  for (const int index : transfers(program, Transfer::reduce_scatter, "expert shards")) {
    CHECK_FALSE(fault_of(compiled, without(program, index)).empty());
  }
}

TEST_CASE("summing the gradients of different experts is caught") {
  Compiled compiled(sparse_job(ExpertTransfer::all_gather));
  Program program = compiled.link();
  const int index = transfers(program, Transfer::all_reduce, "expert replicas")[0];
  std::vector<int>& ranks = program.streams[program.instructions[index].stream].ranks;
  REQUIRE(ranks == std::vector{0, 8});
  ranks = {0, 1, 8, 9};
  CHECK_THAT(fault_of(compiled, program), mentions("over 2 ranks of the axis 'expert', not 1"));
}

TEST_CASE("dropping a transfer of tokens or of keys is caught") {
  const bool gathers = GENERATE(true, false);
  Compiled compiled(sparse_job(gathers ? ExpertTransfer::all_gather : ExpertTransfer::all_to_all));
  const Program program = compiled.link();
  const std::pair<Transfer, const char*> kinds[] = {
      {Transfer::all_gather, "context"},
      {Transfer::reduce_scatter, "context"},
      {gathers ? Transfer::all_gather : Transfer::all_to_all, "expert"}};
  for (const auto& [kind, channel] : kinds) {
    for (const int index : transfers(program, kind, channel)) {
      CAPTURE(program.describe(index));
      CHECK_FALSE(fault_of(compiled, without(program, index)).empty());
    }
  }
}

TEST_CASE("keys that would meet another rank's values are caught") {
  Compiled compiled({.shape = {.layers = 1}, .parallel = {.context = 2}});
  std::vector<Program> programs = compiled.link_all();
  const std::vector<int> gathers = transfers(programs[1], Transfer::all_gather, "context");
  programs[1] = swapping(programs[1], gathers[0], gathers[1]);
  CHECK_THAT(message_of<Error>([&] { verify_transfers(programs); }), mentions("do not match"));
}

TEST_CASE("the keys of half the heads travel beside the other half's attention") {
  Compiled compiled({.shape = {.layers = 1},
                     .parallel = {.context = 4},
                     .micro_batches = 1,
                     .recompute = GENERATE(Recompute::none, Recompute::full)});
  const Program program = compiled.link();
  const Overlaps overlaps(program);
  const auto count_hidden = [&](Transfer kind, Phase phase) {
    return std::ranges::count_if(transfers(program, kind, "context"), [&](int index) {
      const auto computes = [](const Instruction& other) {
        return name_of(other).starts_with("attention") || name_of(other).starts_with("linear");
      };
      return program.instructions[index].origin.phase == phase &&
             overlaps.count(index, computes) > 0;
    });
  };
  // Keys and values go apart, so two is half of a pass's.
  CHECK(count_hidden(Transfer::all_gather, Phase::forward) >= 2);
  CHECK(count_hidden(Transfer::all_gather, Phase::backward) >= 2);
  CHECK(count_hidden(Transfer::reduce_scatter, Phase::backward) >= 2);
}

}  // namespace sennit::test

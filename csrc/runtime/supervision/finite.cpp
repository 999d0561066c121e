#include "runtime/supervision/finite.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "core/error.h"

namespace sennit {
namespace {

std::optional<int> first_faulty_kernel(const Engine& engine) {
  const std::span<const double> sums = engine.probe_sums();
  const auto found = std::ranges::find_if(sums, [](double sum) { return !std::isfinite(sum); });
  if (found == sums.end()) return std::nullopt;
  return engine.probes().kernels[found - sums.begin()];
}

/// A text that sorts before those of the kernels, on any rank, to which this one's output flows.
std::string causal_order(const Program& program, int kernel) {
  const Origin& origin = program.instructions[kernel].origin;
  if (origin.block < 0) return "2";
  const auto within_routine = [&](const Instruction& other) {
    return other.origin.block == origin.block && other.origin.phase == origin.phase &&
           other.origin.micro_batch == origin.micro_batch;
  };
  const auto first = program.instructions.begin();
  const bool backward = origin.phase != Phase::forward;
  constexpr int kMostBlocks = 1'000'000;
  return fmt::format("{:d}{:09}{:09}{}{:09}", backward, origin.micro_batch,
                     backward ? kMostBlocks - origin.block : origin.block, index_of(origin.phase),
                     std::count_if(first, first + kernel, within_routine));
}

std::string describe(const Engine& engine, int kernel) {
  const int rank = engine.world.rank(), block = engine.program().instructions[kernel].origin.block;
  return fmt::format("{}{} on rank {} (host {})", engine.program().describe(kernel),
                     block < 0 ? "" : " in " + engine.model().blocks[block].name, rank,
                     engine.world.host(rank));
}

}  // namespace

void check_finite(Engine& engine, std::int64_t step) {
  World& world = engine.world;
  const std::optional<int> kernel = first_faulty_kernel(engine);
  std::array<std::int64_t, 1> faulty = {kernel ? 1 : 0};
  world.sum(faulty);
  if (faulty[0] == 0) return;

  const std::vector<std::string> orders =
      world.gather(kernel ? causal_order(engine.program(), *kernel) : "none");
  const std::string earliest =
      world.broadcast(std::to_string(std::ranges::min_element(orders) - orders.begin()), 0);
  together(world, [&] {
    if (!kernel || std::stoi(earliest) != world.rank()) return;
    fail("debug.check_finite: the first value of step {} that is not finite comes from {}", step,
         describe(engine, *kernel));
  });
}

}  // namespace sennit

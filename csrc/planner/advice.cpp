#include "planner/advice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "core/arithmetic.h"

namespace sennit::planner {
namespace {

using Advice = std::vector<std::string>;

/// A teacher's blocks are skipped, since nothing about them can be changed.
template <class Visit>
void visit_nodes(const Model& model, const Op& op, const Visit& visit) {
  const auto is_a_teachers = [&](int id) { return model.parameters[id].saved == Saved::never; };
  for (const Block& block : model.blocks) {
    if (!block.parameters.empty() && std::ranges::all_of(block.parameters, is_a_teachers)) continue;
    for (const Node& node : block.graph.nodes) {
      if (node.op == &op) visit(block, node);
    }
  }
}

/// `grain` is the tile of a tensor core's kernels, or a CPU's vector.
void check_weights(const Compiler& compiler, std::int64_t grain, Advice& advice) {
  const AxisPlace tensor = compiler.place.tensor();
  std::set<std::int64_t> told;
  visit_nodes(compiler.model, ops::linear, [&](const Block& block, const Node& node) {
    const Slot slot = block.graph.values[node.inputs[1]].slot;
    if (slot.kind != Slot::Kind::weight) return;
    const Parameter& weight = compiler.model.parameters[block.parameters[slot.index]];
    // A LoRA rank is chosen for what the adapter can learn, and its matmuls cost next to nothing.
    if (weight.is_adapter || weight.saved == Saved::never) return;
    const Placement placement = tensor.place(weight.split);
    for (const Dim dim : {Dim::rows, Dim::columns}) {
      const bool is_cut = placement.splits(dim);
      if (weight.split && weight.split->dim == dim && weight.split->heads > 0) continue;
      const std::int64_t side = extent(weight.shape(), dim);
      const std::int64_t multiple = grain * (is_cut ? placement.parts : 1);
      if (side == 1 || side % multiple == 0 || !told.insert(side).second) continue;
      advice.push_back(fmt::format(
          "{} has a dimension of {}; matmuls run best on a multiple of {}{}, such as {}",
          weight.name, side, multiple,
          multiple > grain ? fmt::format(" ({} for each tensor rank)", grain) : "",
          round_up(side, multiple)));
    }
  });
}

void check_heads(const Compiler& compiler, std::int64_t grain, bool is_new, Advice& advice) {
  const int tensor = compiler.layout.mesh.size(MeshAxis::tensor);
  std::set<std::string> found;
  visit_nodes(compiler.model, ops::attention, [&](const Block& block, const Node& node) {
    const std::int64_t size = node.attributes.get("head_dim");
    const std::int64_t kv_heads = block.graph.shape(node.inputs[1]).cols / size;
    if (is_new && size % grain != 0) {
      found.insert(
          fmt::format("the head size is {}; attention runs best on a multiple of {}, such as {}",
                      size, grain, round_up(size, grain)));
    }
    if (kv_heads < tensor) {
      found.insert(fmt::format(
          "each of the {} KV heads is computed on {} tensor ranks; parallel.tensor={} would not "
          "repeat them",
          kv_heads, tensor / kv_heads, kv_heads));
    }
  });
  advice.insert(advice.end(), found.begin(), found.end());
}

/// The ways to shrink the bubble that this job has not taken yet.
std::vector<std::string> bubble_remedies(const Config& config, const Compiler& compiler) {
  const Schedule& schedule = compiler.schedule;
  const std::string& name = config.parallel.schedule;
  const bool has_layers_to_spare =
      schedule.stages() + std::ssize(schedule.ranks) <= std::ssize(compiler.model.blocks);
  std::vector<std::string> remedies;
  if (compiler.layout.micro_batch > 1) remedies.emplace_back("a smaller train.micro_batch");
  if (has_layers_to_spare && (name == "interleaved" || name == "breadth-first")) {
    remedies.emplace_back("more parallel.virtual_stages");
  }
  if (!schedule.splits_backward) remedies.emplace_back("parallel.schedule=zero-bubble");
  remedies.emplace_back("a smaller parallel.pipeline");
  return remedies;
}

void check_pipeline(const Config& config, const Compiler& compiler, Prices& prices, double bubble,
                    Advice& advice) {
  constexpr double kUneven = 1.1, kLargeBubble = 0.15;
  const Schedule& schedule = compiler.schedule;
  std::vector<double> seconds(schedule.ranks.size());
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    for (auto block = compiler.stages[stage].begin; block < compiler.stages[stage].end; ++block) {
      for (const Routine& routine : compiler.blocks[block]->routines) {
        seconds[schedule.owners[stage]] += prices.routine(routine).seconds;
      }
    }
  }
  const auto busiest = std::ranges::max_element(seconds);
  const double mean =
      std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size());
  if (*busiest > kUneven * mean) {
    advice.push_back(fmt::format(
        "pipeline rank {} has {:.0f}% more work than the average, and the others wait for it; "
        "{}",
        busiest - seconds.begin(), 100 * (*busiest / mean - 1),
        config.parallel.stage_layers.empty()
            ? "try another number of stages"
            : "remove parallel.stage_layers to have the stages balanced"));
  } else if (bubble > kLargeBubble) {
    advice.push_back(fmt::format("the pipeline idles for {:.0f}% of a step; try {}", 100 * bubble,
                                 fmt::join(bubble_remedies(config, compiler), ", or ")));
  }
}

/// A ring leaves a node once, through all of its adapters, so a gather may win although it moves
/// more.
void check_expert_transfer(const Compiler& compiler, const Prices& prices, Advice& advice) {
  constexpr double kWorthTelling = 1.25;
  double chosen = 0, gathered = 0;
  for_each_routine(compiler.blocks, [&](const Routine& routine) {
    for (const RoutineStep& step : routine.steps) {
      // Linear attention's context ranks have an all-to-all too, which that key does not change.
      if (step.op != &ops::all_to_all || step.axis() != MeshAxis::expert) continue;
      chosen += prices.collective(step, Transfer::all_to_all, step.load).seconds;
      gathered += prices.collective(step, Transfer::all_gather, 1).seconds;
    }
  });
  if (chosen <= kWorthTelling * gathered) return;
  advice.push_back(fmt::format(
      "on these links the experts' all-to-all takes {:.1f} times as long as a gather would; try "
      "parallel.expert_transfer=all-gather",
      chosen / gathered));
}

}  // namespace

std::vector<std::string> advise(const Config& config, const Compiler& compiler, Prices& prices,
                                double bubble_fraction) {
  const bool is_cpu = prices.cluster().is_cpu();
  const Mesh& mesh = compiler.layout.mesh;
  Advice advice = warnings_of(compiler.blocks);
  const bool is_new = !config.model.pretrained;  // or else its shape is settled
  if (is_new) check_weights(compiler, is_cpu ? 16 : 64, advice);
  check_heads(compiler, is_cpu ? 16 : 32, is_new, advice);
  check_pipeline(config, compiler, prices, bubble_fraction, advice);
  check_expert_transfer(compiler, prices, advice);
  const int ranks_a_node = prices.cluster().ranks_a_node(mesh.size());
  if (ranks_a_node % mesh.size(MeshAxis::tensor) != 0) {
    advice.push_back(fmt::format(
        "groups of {} tensor ranks reach across nodes of {}, so each layer waits for the network; "
        "use a parallel.tensor that divides {}",
        mesh.size(MeshAxis::tensor), ranks_a_node, ranks_a_node));
  }
  return advice;
}

}  // namespace sennit::planner

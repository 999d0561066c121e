#include "runtime/reporting/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "comm/exchange.h"
#include "core/text.h"
#include "program/fp8_recipes.h"
#include "program/usage.h"
#include "runtime/backend/diagnosis.h"

namespace sennit {
namespace {

std::string count_of(std::int64_t count) {
  const auto amount = static_cast<double>(count);
  if (count >= 1'000'000'000) return fmt::format("{:.2f} billion", amount / 1e9);
  if (count >= 1'000'000) return fmt::format("{:.2f} million", amount / 1e6);
  return std::to_string(count);
}

std::string describe_model(const Engine& engine) {
  const Model& model = engine.model();
  std::int64_t frozen = 0, teachers = 0;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.saved == Saved::never) {
      teachers += parameter.shape().size();
    } else if (parameter.frozen) {
      frozen += parameter.shape().size();
    }
  }
  return fmt::format("{} parameters{} in {} blocks, {}{}",
                     count_of(model.parameter_count() - teachers),
                     frozen > 0 ? fmt::format(" ({} frozen)", count_of(frozen)) : "",
                     std::ssize(model.blocks) - model.teacher_blocks, engine.layout().precision(),
                     teachers > 0 ? fmt::format(", after a teacher of {} in {} blocks",
                                                count_of(teachers), model.teacher_blocks)
                                  : "");
}

/// Empty unless the parameters have several.
std::string describe_rules(const Compiler& compiler) {
  std::map<std::string_view, std::int64_t> counts;
  for (std::size_t id = 0; id < compiler.rules.size(); ++id) {
    if (compiler.rules[id] == nullptr) continue;
    counts[compiler.rules[id]->kernel.name] += compiler.model.parameters[id].shape().size();
  }
  std::string text;
  for (const auto& [name, count] : counts) {
    text += fmt::format("{}{} parameters by {}", text.empty() ? "" : ", ", count_of(count), name);
  }
  return counts.size() > 1 ? text : "";
}

std::string describe_zero(const Layout& layout, MeshView view) {
  if (layout.shards(view) == 1) return {};
  const int stage = layout.shards_weights ? 3 : layout.shards_gradients ? 2 : 1;
  return fmt::format(", ZeRO {} over {} ranks", stage, layout.shards(view));
}

std::string describe_mesh(const Layout& layout) {
  const Mesh& mesh = layout.mesh;
  const int context = mesh.size(MeshAxis::context);
  return fmt::format("pipeline {} x data {}{} x tensor {}{}{}", mesh.size(MeshAxis::pipeline),
                     mesh.size(kDataAxes), context > 1 ? fmt::format(" x context {}", context) : "",
                     mesh.size(MeshAxis::tensor), layout.sequence ? " (sequence parallel)" : "",
                     describe_zero(layout, MeshView::dense));
}

std::string describe_experts(const Layout& layout) {
  const int ranks = layout.mesh.size(MeshAxis::expert);
  std::string text = ranks == 1 ? "all on each rank" : fmt::format("split over {} ranks", ranks);
  if (ranks > 1) {
    text += layout.experts_by_all_to_all ? ", all-to-all dispatch" : ", all-gather dispatch";
  }
  if (layout.experts_by_all_to_all && layout.target.uses_nccl) {
    text += " (a thread of the host reads its counts, which NCCL needs there)";
  }
  return text + describe_zero(layout, MeshView::experts);
}

/// Empty if all collectives are flat, whole and exact.
std::string describe_transfers(const Compiler& compiler) {
  const Layout& layout = compiler.layout;
  std::vector<std::string> parts;
  for (const MeshAxis axis : {MeshAxis::tensor, MeshAxis::expert}) {
    const auto is_in_pieces = [&](const auto& block) { return block->in_pieces.contains(axis); };
    if (std::ranges::none_of(compiler.blocks, is_in_pieces)) continue;
    parts.push_back(fmt::format("{} collectives overlap their matmuls", name_of(axis)));
  }
  bool shards_cross = false, has_two_levels = false, replicas_cross = false;
  for (const ParameterGroup& group : compiler.groups.all) {
    const Levels shards = layout.levels(group.sharded_over),
                 replicas = layout.levels(group.replicated_over);
    shards_cross |= shards.across > 1;
    replicas_cross |= replicas.across > 1;
    has_two_levels |= std::min(shards.within, shards.across) > 1 ||
                      std::min(replicas.within, replicas.across) > 1;
  }
  if (has_two_levels) parts.emplace_back("data parallelism in two levels");
  if (layout.keeps_in_node) {
    parts.emplace_back(shards_cross && layout.shards_weights
                           ? "weights are kept within nodes"
                           : "parallel.keep_in_node does nothing without ZeRO-3 across nodes");
  }
  if (layout.compression != Compression::none) {
    parts.emplace_back(
        shards_cross || replicas_cross
            ? "int8 between nodes"
            : "parallel.compress does nothing, as no gradient crosses between nodes");
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

/// Empty unless collectives are meant to follow the nodes, and would not.
std::string check_nodes(const World& world, const Layout& layout) {
  if (!layout.has_two_levels || layout.mesh.size(kTokenAxes) == 1) return {};
  const int node_ranks = layout.target.node_ranks;
  std::set<std::string> hosts;
  for (int rank = 0; rank < world.size(); ++rank) {
    const bool is_first = hosts.insert(world.host(rank)).second;
    if (is_first == (rank % node_ranks == 0) &&
        world.host(rank) == world.host(rank - rank % node_ranks))
      continue;
    return fmt::format(
        "rank {} is on {}, but the collectives take each {} consecutive ranks for a node, so more "
        "crosses the network than needs to; give each node equally many consecutive ranks",
        rank, world.host(rank), node_ranks);
  }
  return {};
}

std::string describe_stages(const Compiler& compiler) {
  std::string text;
  for (std::size_t stage = 0; stage < compiler.stages.size(); ++stage) {
    const bool first = stage == 0, last = stage + 1 == compiler.stages.size();
    const std::int64_t layers = compiler.stages[stage].size() - (first ? 1 : 0) - (last ? 1 : 0);
    text += fmt::format("{}{}{}", first ? "embedding + " : " | ", layers, last ? " + head" : "");
  }
  return text + " (layers on each)";
}

std::string describe_arena(const Program& program, Tier tier) {
  std::string parts;
  for (const auto& [role, bytes] : usage_of(program, tier)) {
    if (role == Role::io) continue;
    parts += fmt::format("{} {} {}", parts.empty() ? ":" : ",", name_of(role), format_bytes(bytes));
  }
  return fmt::format("{} on rank {}{}", format_bytes(program.arena_bytes[static_cast<int>(tier)]),
                     program.rank, parts);
}

/// Of the rank on which it is the largest.
std::string describe_fullest(const Engine& engine, Tier tier) {
  World& world = engine.world;
  const std::vector<std::int64_t> bytes =
      all_gather_values(world, engine.program().arena_bytes[static_cast<int>(tier)]);
  const auto fullest = static_cast<int>(std::ranges::max_element(bytes) - bytes.begin());
  if (bytes[fullest] == 0) return {};
  std::string text = describe_arena(engine.program(), tier);
  if (const auto& swap = engine.machine().swap(); swap && tier == Tier::nvme) {
    text += "; by " + swap->method();
  }
  return world.broadcast(text, fullest);
}

}  // namespace

std::string summary_line(std::string_view title, std::string_view text) {
  return fmt::format("{:<8}{}\n", title, text);
}

std::string summarize(const Engine& engine) {
  World& world = engine.world;
  const Layout& layout = engine.layout();
  std::string text;
  const auto line = [&](std::string_view title, const std::string& content) {
    text += summary_line(title, content);
  };
  line("model", describe_model(engine));
  if (layout.fp8) line("fp8", describe_fp8(engine.model(), *layout.fp8));
  if (const std::string rules = describe_rules(engine.compiler()); !rules.empty())
    line("update", rules);
  line("device", engine.device().description());
  if (const std::string fault = check_binding(world); !fault.empty()) line("warning", fault);
  if (const std::string fault = check_nodes(world, layout); !fault.empty()) line("warning", fault);
  for (const std::string& warning : warnings_of(engine.compiler().blocks)) line("warning", warning);
  line("mesh", describe_mesh(layout));
  if (engine.model().has_experts()) line("experts", describe_experts(layout));
  if (const std::string transfers = describe_transfers(engine.compiler()); !transfers.empty())
    line("links", transfers);
  if (layout.schedule.stages() > 1) line("stages", describe_stages(engine.compiler()));
  line("batch", fmt::format("{} x {} sequences of {} tokens on each data rank",
                            layout.schedule.micro_batches, layout.micro_batch, layout.seq_len));
  line("memory", describe_fullest(engine, Tier::device));
  if (!layout.tiers.offloads()) return text;
  for (const Tier tier : {Tier::host, Tier::nvme}) {
    if (const std::string arena = describe_fullest(engine, tier); !arena.empty()) {
      line(name_of(tier), arena);
    }
  }
  return text;
}

}  // namespace sennit

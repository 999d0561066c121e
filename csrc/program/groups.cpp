#include "program/groups.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"
#include "core/int8.h"
#include "core/packing.h"

namespace sennit {
namespace {

/// Weights and shards start on this many elements, which aligns them in bf16 as well as fp32.
constexpr std::int64_t kGrain = kAlignment / size_of(DType::bf16);
static_assert(kGrain % Int8Block::kElements == 0);

int add_group(Groups& groups, const std::vector<int>& blocks, const UpdateRule* rule, MeshView view,
              const Layout& layout) {
  const auto index = static_cast<int>(groups.all.size());
  const auto [sharded_over, replicated_over] = layout.holders(view);
  groups.all.push_back({.blocks = blocks,
                        .rule = rule,
                        .view = view,
                        .sharded_over = sharded_over,
                        .replicated_over = replicated_over,
                        .slots = declare_slots(rule, layout.state_policy(index, view))});
  if (rule != nullptr && std::ranges::count(groups.rules, rule) == 0) groups.rules.push_back(rule);
  return index;
}

}  // namespace

Range Groups::scalars_of(const UpdateRule& rule) const {
  std::int64_t first = 0;
  for (auto other = rules.begin(); *other != &rule; ++other) first += (*other)->scalar_count;
  return {first * std::ssize(betas), (first + rule.scalar_count) * std::ssize(betas)};
}

Groups group_parameters(const Model& model, const std::vector<const UpdateRule*>& rules,
                        const CompiledBlocks& blocks, const Layout& layout,
                        const OptimizerConfig& optimizer, const MeshPlace& place) {
  const std::vector<std::vector<int>> users = model.users();
  const MeshPlace first_rank = layout.place_of(0);  // whose parts are the largest
  Groups groups{.positions = std::vector<Groups::Position>(model.parameters.size())};
  groups.betas = {optimizer.betas};
  for (const OptimizerGroup& group : optimizer.groups) {
    if (group.betas) groups.betas.push_back(*group.betas);
  }
  for (int block = 0; block < blocks.size(); ++block) {
    const std::vector<int>& ids = model.blocks[block].parameters;
    // The weights that are not split come first, so that one collective sums all their gradients.
    std::vector<WeightRun> runs = blocks[block]->runs;
    std::stable_partition(runs.begin(), runs.end(), [&](const WeightRun& run) {
      return !model.parameters[ids[run[0]]].split;
    });
    std::map<std::pair<const UpdateRule*, MeshView>, int> own_groups;
    for (const WeightRun& run : runs) {
      const int first = ids[run[0]];
      if (users[first][0] != block) continue;
      const UpdateRule* rule = rules[first];
      const MeshView view = model.parameters[first].view();
      const bool is_tied = users[first].size() > 1;
      const int index = !is_tied && own_groups.contains({rule, view})
                            ? own_groups[{rule, view}]
                            : add_group(groups, users[first], rule, view, layout);
      if (!is_tied) own_groups[{rule, view}] = index;

      ParameterGroup& group = groups.all[index];
      std::int64_t next = group.size = round_up(group.size, kGrain);
      for (const int slot : run) {
        const Parameter& parameter = model.parameters[ids[slot]];
        const Placements placements = place.place(parameter);
        const Box box = place.box(parameter.shape(), placements);
        groups.positions[ids[slot]] = {index, next};
        group.members.push_back({ids[slot],
                                 placements,
                                 box,
                                 {next, next + box.size()},
                                 parameter.saved == Saved::whole});
        next += box.size();
        group.size += first_rank.box(parameter.shape(), placements).size();
      }
    }
  }
  if (layout.keeps_average && !groups.rules.empty()) groups.rules.push_back(&averaging_rule());
  for (ParameterGroup& group : groups.all) {
    // In two levels, the replicas divide each shard among them too.
    const Levels replicas = layout.levels(group.replicated_over);
    const bool divides =
        replicas.across > 1 && (replicas.within > 1 || layout.compression != Compression::none);
    const int parts = divides ? replicas.within * replicas.across : 1;
    group.size = round_up(group.size, kGrain * layout.mesh.size(group.sharded_over) * parts);
  }
  return groups;
}

}  // namespace sennit

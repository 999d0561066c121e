#include "program/groups.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/packing.h"

namespace sennit {
namespace {

/// Weights and shards start on this many elements, which aligns them in bf16 as well as fp32.
constexpr std::int64_t kGrain = kAlignment / size_of(DType::bf16);

}  // namespace

Groups group_parameters(const Model& model, const CompiledBlocks& blocks, TensorAxis tensor,
                        int shards) {
  const std::vector<std::vector<int>> users = model.users();
  Groups groups{.places = std::vector<Groups::Place>(model.parameters.size())};
  for (int block = 0; block < blocks.size(); ++block) {
    const std::vector<int>& ids = model.blocks[block].parameters;
    // The weights that are not split come first, so that one collective sums all their gradients.
    std::vector<WeightRun> runs = blocks[block]->runs;
    std::stable_partition(runs.begin(), runs.end(), [&](const WeightRun& run) {
      return !model.parameters[ids[run[0]]].split;
    });
    int own[2] = {-1, -1};  // the block's learning and frozen groups
    for (const WeightRun& run : runs) {
      const int first = ids[run[0]];
      if (users[first][0] != block) continue;
      const bool frozen = model.parameters[first].frozen;
      int tied = -1;
      int& index = users[first].size() > 1 ? tied : own[frozen ? 1 : 0];
      if (index < 0) {
        index = static_cast<int>(groups.all.size());
        groups.all.push_back({.blocks = users[first], .frozen = frozen});
      }
      ParameterGroup& group = groups.all[index];
      group.size = round_up(group.size, kGrain);
      std::int64_t end = group.size;  // on the first tensor rank, whose parts are the largest
      for (const int slot : run) {
        const Parameter& parameter = model.parameters[ids[slot]];
        const Placement placement = tensor.place(parameter.split);
        const Box box = tensor.box(parameter.shape(), placement);
        groups.places[ids[slot]] = {index, group.size};
        group.members.push_back({ids[slot], placement, box, {group.size, group.size + box.size()}});
        group.size += box.size();
        end += TensorAxis{tensor.size}.box(parameter.shape(), placement).size();
      }
      group.size = end;
    }
  }
  for (ParameterGroup& group : groups.all) group.size = round_up(group.size, kGrain * shards);
  return groups;
}

}  // namespace sennit

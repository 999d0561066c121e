// A tile is updated on the device or on the host, and those of its operands that live elsewhere
// are staged there and back. Then the updates have streams and memory of their own, so the waits
// that are derived hold each block of the next step for its own weights alone.

#include <algorithm>
#include <map>
#include <utility>

#include "core/arithmetic.h"
#include "core/text.h"
#include "program/passes/conveyor.h"
#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

/// One is read while one is updated and one is written.
constexpr int kTilesUnderWay = 3;

Attributes adamw_settings(const OptimizerConfig& optimizer, const Parameter& parameter) {
  double decay = parameter.dims.size() > 1 ? optimizer.weight_decay : 0, scale = 1;
  for (const OptimizerGroup& group : optimizer.groups) {
    if (!matches(group.match, parameter.name)) continue;
    decay = group.weight_decay.value_or(decay);
    scale = group.lr_scale;
    break;
  }
  return {{"beta1", optimizer.betas[0]},      {"beta2", optimizer.betas[1]}, {"eps", optimizer.eps},
          {"clip", optimizer.clip_grad_norm}, {"weight_decay", decay},       {"lr_scale", scale}};
}

struct Run {
  Range elements;
  Attributes settings;
};

/// They cover the group, with its padding, which is zero and stays so.
std::vector<Run> runs_of(const Compiler& compiler, const ParameterGroup& group) {
  std::vector<Run> runs;
  for (const Member& member : group.members) {
    Attributes settings =
        adamw_settings(compiler.optimizer, compiler.model.parameters[member.parameter]);
    if (!runs.empty() && runs.back().settings == settings) continue;
    if (!runs.empty()) runs.back().elements.end = member.elements.begin;
    runs.push_back({{member.elements.begin, group.size}, std::move(settings)});
  }
  return runs;
}

class Updates {
 public:
  Updates(const Context& context, Program& program)
      : context_(context),
        tiers_(context.compiler.layout.tiers),
        aside_(tiers_.optimizer != Tier::device || tiers_.weights != Tier::device),
        program_(program),
        conveyor_(program, "update ", tiers_.tile_bytes) {}

  void update(const Home& home) {
    const std::vector<Run> runs =
        runs_of(context_.compiler, context_.compiler.groups.all[home.group]);
    const std::int64_t most = (aside_ ? tiers_.tile_bytes : 32 * kMiB) / size_of(DType::f32);
    for (std::int64_t begin = home.shard.begin; begin < home.shard.end; begin += most) {
      update(home, runs, {begin, std::min(home.shard.end, begin + most)});
    }
  }

 private:
  /// The host's tiles and the device's alternate, so that both are at work all along.
  Tier choose_processor(Range tile) {
    if (tiers_.optimizer == Tier::device) return Tier::device;
    const auto size = static_cast<double>(tile.size());
    owed_to_device_ += tiers_.device_share * size;
    if (owed_to_device_ <= size / 2) return Tier::host;
    owed_to_device_ -= size;
    return Tier::device;
  }

  void update(const Home& home, const std::vector<Run>& runs, Range tile) {
    const Tier where = choose_processor(tile);
    const Origin origin{.group = home.group};
    std::vector<std::pair<Operand, Operand>> homeward;
    int position = 0;
    const auto bring = [&](const Store& store, Access access) -> Store {
      Ring& ring = rings_.try_emplace({where, position++}, kTilesUnderWay).first->second;
      if (program_.buffers[store.buffer].tier == where) return store;
      const Operand own = store.at(tile, access), staged = ring.take(program_, where, own);
      if (access != Access::write) conveyor_.move(own, staged, origin);
      if (access != Access::read) homeward.emplace_back(staged, own);
      return {staged.buffer, store.dtype, tile.begin};
    };
    const Store gradients = bring(home.gradients, Access::read);
    const Store master = bring(home.master, Access::update);
    const Store mean = bring(home.mean, Access::update);
    const Store variance = bring(home.variance, Access::update);
    const bool narrows = home.weights.buffer != home.master.buffer;
    const Store weights = narrows ? bring(home.weights, Access::write) : Store{};

    const auto [rates, sum_squares] = inputs(where);
    for (const Run& run : runs) {
      const Range part = intersect(run.elements, tile);
      if (part.empty()) continue;
      Instruction& adamw = program_.instructions.emplace_back(
          launch("adamw", {gradients.at(part, Access::read), rates, sum_squares},
                 {master.at(part, Access::update), mean.at(part, Access::update),
                  variance.at(part, Access::update),
                  narrows ? weights.at(part, Access::write) : Operand{}},
                 run.settings));
      adamw.origin = origin;
      if (aside_) adamw.stream = program_.stream(side_kernels(where));
    }
    for (const auto& [staged, own] : homeward) conveyor_.move(staged, own, origin);
  }

  /// The rates and the norm. Updates that run aside have copies, as the next step replaces them.
  std::array<Operand, 2> inputs(Tier where) {
    const State& state = context_.state;
    const auto [entry, is_new] = inputs_.try_emplace(
        where, std::array{flat(state.batch, DType::f32,
                               offsetof(BatchHeader, rates) / sizeof(float), 3, Access::read),
                          state.sum_squares(Access::read)});
    for (Operand& input : entry->second) {
      if (!is_new || !aside_) break;
      Operand kept = Ring(1).take(program_, where, input);
      kept.access = Access::write;
      program_.instructions.push_back({Copy{}, {input, kept}});
      input = {kept.buffer, kept.view};
    }
    return entry->second;
  }

  const Context& context_;
  const Tiers& tiers_;
  const bool aside_;
  Program& program_;
  Conveyor conveyor_;
  std::map<std::pair<Tier, int>, Ring> rings_;  // by processor and operand
  std::map<Tier, std::array<Operand, 2>> inputs_;
  double owed_to_device_ = 0;
};

}  // namespace

void update_parameters(const Context& context, Program& program) {
  if (context.compiler.purpose != Purpose::train) return;
  Updates updates(context, program);
  for (const Home& home : context.state.homes) {
    if (home.gradients) updates.update(home);
  }
}

}  // namespace sennit::passes

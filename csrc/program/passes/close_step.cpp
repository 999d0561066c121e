#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"
#include "core/text.h"
#include "program/passes/passes.h"

namespace sennit::passes {
namespace {

constexpr std::int64_t kTileElements = 32 * kMiB / size_of(DType::f32);

Operand whole(const Program& program, int buffer, DType dtype, Access access) {
  return flat(buffer, dtype, 0, program.buffers[buffer].bytes / size_of(dtype), access);
}

Operand sum_squares(const State& state, Access access) {
  return flat(state.totals, DType::f64, offsetof(Totals, sum_squares) / sizeof(double), 1, access);
}

void append(Program& program, Instruction instruction, int group) {
  instruction.origin.group = group;
  program.instructions.push_back(std::move(instruction));
}

void sum_tied_gradients(const Context& context, const Home& home, Program& program) {
  if (home.holders.size() == 1) return;
  Channel channel{"tied"};
  for (const int holder : home.holders) {
    channel.ranks.push_back(
        context.compiler.layout.mesh.rank_at(context.compiler.coordinates(holder)));
  }
  append(
      program,
      {Transfer::all_reduce,
       {home.gradients.at(home.shard, Access::read), home.gradients.at(home.shard, Access::write)},
       program.stream(channel)},
      home.group);
}

void sum_owned_squares(const Context& context, const Home& home, Program& program) {
  for (auto range = home.owned.begin(); range != home.owned.end(); ++range) {
    if (range->empty()) continue;
    Range elements = *range;  // the padding between members is zero, and may be summed too
    while (range + 1 != home.owned.end() && !range[1].empty()) elements.end = (++range)->end;
    append(program,
           launch("sum", {home.gradients.at(elements, Access::read)},
                  {sum_squares(context.state, Access::update)}, {{"squared", true}}),
           home.group);
  }
}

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

void update(const Context& context, const Home& home, Program& program) {
  const Compiler& compiler = context.compiler;
  const std::vector<Member>& members = compiler.groups.all[home.group].members;
  const auto settings_of = [&](const Member& member) {
    return adamw_settings(compiler.optimizer, compiler.model.parameters[member.parameter]);
  };
  const Operand rates = flat(context.state.batch, DType::f32,
                             offsetof(BatchHeader, rates) / sizeof(float), 3, Access::read);
  for (auto member = members.begin(); member != members.end(); ++member) {
    const Attributes settings = settings_of(*member);
    Range run = member->elements;
    while (member + 1 != members.end() && settings_of(member[1]) == settings) {
      run.end = (++member)->elements.end;
    }
    run = intersect(run, home.shard);
    for (std::int64_t begin = run.begin; begin < run.end; begin += kTileElements) {
      const Range tile{begin, std::min(run.end, begin + kTileElements)};
      const bool narrows = home.weights.buffer != home.master.buffer;
      append(program,
             launch("adamw",
                    {home.gradients.at(tile, Access::read), rates,
                     sum_squares(context.state, Access::read)},
                    {home.master.at(tile, Access::update), home.mean.at(tile, Access::update),
                     home.variance.at(tile, Access::update),
                     narrows ? home.weights.at(tile, Access::update) : Operand{}},
                    settings),
             home.group);
    }
  }
}

}  // namespace

void close_step(const Context& context, Program& program) {
  const State& state = context.state;
  const auto copy = [&](int from, int to, DType dtype) {
    return Instruction{
        Copy{},
        {whole(program, from, dtype, Access::read), whole(program, to, dtype, Access::write)}};
  };
  const Operand totals = whole(program, state.totals, DType::f64, Access::write);
  program.instructions.insert(program.instructions.begin(),
                              {copy(state.host_batch, state.batch, DType::i32),
                               launch("fill", {}, {totals}, {{"value", 0}})});

  std::vector<const Home*> learning;
  for (const Home& home : state.homes) {
    if (context.compiler.purpose == Purpose::train && home.gradients) learning.push_back(&home);
  }
  for (const Home* home : learning) sum_tied_gradients(context, *home, program);
  // Last group first, which is the order in which their reductions end.
  std::for_each(learning.rbegin(), learning.rend(),
                [&](const Home* home) { sum_owned_squares(context, *home, program); });

  if (const int ranks = context.compiler.layout.mesh.size(); ranks > 1) {
    Channel world{"world", std::vector<int>(ranks)};
    std::iota(world.ranks.begin(), world.ranks.end(), 0);
    program.instructions.push_back(
        {Transfer::all_reduce,
         {whole(program, state.totals, DType::f64, Access::read), totals},
         program.stream(world)});
  }
  program.instructions.push_back(copy(state.totals, state.host_totals, DType::f64));
  for (const Home* home : learning) update(context, *home, program);
}

}  // namespace sennit::passes

#include "program/passes/tile_updater.h"

#include <algorithm>
#include <span>

#include "core/arithmetic.h"
#include "core/random.h"

namespace sennit::passes {
namespace {

/// One is read while one is updated and one is written.
constexpr int kTilesUnderWay = 3;

/// Elements that one launch can update, since their parameters have the same attributes.
struct UniformRun {
  Range elements;
  Attributes attributes;
  std::int64_t betas = 0;  ///< which of the job's they take
  std::int64_t rows = 1;
};

/// They cover the tile, with the group's padding, which is zero and remains so.
std::vector<UniformRun> runs_of(const Compiler& compiler, const ParameterGroup& group, Range tile) {
  std::vector<UniformRun> runs;
  for (const Member& member : group.members) {
    const Parameter& parameter = compiler.model.parameters[member.parameter];
    Attributes attributes = update_attributes(*group.rule, parameter, compiler.optimizer);
    if (!runs.empty() && runs.back().attributes == attributes) continue;
    if (!runs.empty()) runs.back().elements.end = member.elements.begin;
    const std::vector<Betas>& known = compiler.groups.betas;
    const auto betas = std::ranges::find(known, settings_for(parameter, compiler.optimizer).betas);
    runs.push_back(
        {{member.elements.begin, group.size}, std::move(attributes), betas - known.begin()});
  }
  for (UniformRun& run : runs) run.elements = intersect(run.elements, tile);
  std::erase_if(runs, [](const UniformRun& run) { return run.elements.empty(); });
  return runs;
}

/// Cuts runs into boxes of their parameters, and the padding between, for a kernel that rounds each
/// element by its logical position.
std::vector<UniformRun> located(const Model& model, const ParameterGroup& group,
                                const std::vector<UniformRun>& runs) {
  std::vector<UniformRun> boxes;
  for (const UniformRun& run : runs) {
    std::int64_t next = run.elements.begin;
    const auto add = [&](random::Key site, const Box& box) {
      if (box.empty()) return;
      const Attributes attributes = run.attributes.with("site", site)
                                        .with("first_row", box.rows.begin)
                                        .with("first_column", box.cols.begin);
      boxes.push_back({{next, next + box.size()}, attributes, run.betas, box.rows.size()});
      next += box.size();
    };
    const auto pad_up_to = [&](std::int64_t end) { add(0, {{0, 1}, {0, end - next}}); };
    for (const Member& member : group.members) {
      const Range own = intersect(member.elements, run.elements);
      if (own.empty()) continue;
      pad_up_to(own.begin);
      // An attribute holds 53 bits.
      const random::Key site = random::fold(0, model.parameters[member.parameter].name) >> 11;
      const std::int64_t first = member.elements.begin;
      cut_into_boxes(member.box, {own.begin - first, own.end - first}, own.size(),
                     [&](const Box& box, std::int64_t) { add(site, box); });
    }
    pad_up_to(run.elements.end);
  }
  return boxes;
}

}  // namespace

/// One passage of a tile through its processor: slots are brought, kernels run, and `finish` takes
/// what they have changed home.
class TileUpdater::Visit {
 public:
  Visit(TileUpdater& updater, const UpdateTile& tile, Guesses runs_if = kAlways)
      : updater_(updater),
        program_(updater.program_),
        compiler_(updater.context_.compiler),
        tile_(tile),
        group_(compiler_.groups.all[tile.state->group]),
        origin_{.group = tile.state->group},
        runs_if_(runs_if),
        first_(program_.instructions.size()) {}

  const UpdateRule& rule() const { return *group_.rule; }

  Store bring(const Store& store, Access access) {
    Ring& ring =
        updater_.rings_.try_emplace({tile_.processor, brought_++}, kTilesUnderWay).first->second;
    if (program_.buffers[store.buffer].tier == tile_.processor) return store;
    const Operand own = store.at(tile_.elements, access);
    const Operand staged = ring.take(program_, tile_.processor, own);
    if (access != Access::write) updater_.copier_.move(own, staged, origin_);
    if (access != Access::read) write_backs_.emplace_back(staged, own);
    return {staged.buffer, store.dtype, tile_.elements.begin};
  }

  void bring_slots(std::initializer_list<const Op*> kernels) {
    for (std::size_t slot = 0; slot < group_.slots.size(); ++slot) {
      if (std::ranges::count(kernels, group_.slots[slot].updated_by) == 0) continue;
      slots_[slot] = bring(tile_.state->stores[slot], Access::update);
    }
  }

  /// For `update`.
  void bring_weights_and_state() {
    bring_slots({&rule().kernel, &averaging_rule().kernel});
    if (group_.narrows()) narrowed_ = bring(tile_.state->weights, Access::write);
  }

  void find_slots_at_hand() {
    for (std::size_t slot = 0; slot < group_.slots.size(); ++slot) {
      const Op* kernel = group_.slots[slot].updated_by;
      if (kernel != &rule().kernel && kernel != &averaging_rule().kernel) continue;
      const Store& store = tile_.state->stores[slot];
      if (program_.buffers[store.buffer].tier == tile_.processor) slots_[slot] = store;
    }
  }

  void back_up(Backup& backup) {
    const Tier tier = updater_.tiers_.optimizer;
    for (const auto& [slot, store] : slots_) {
      if (backup.contains(slot)) continue;
      const Operand values = store.at(tile_.elements, Access::read);
      backup[slot] = Ring(1).take(program_, tier, values);
      updater_.copier_.move(values, backup[slot], origin_);
      // On a stream of its own, it would take bandwidth from updates that the next step waits for.
      if (tier == Tier::host)
        program_.instructions.back().stream = program_.stream(side_kernels(tier));
    }
  }

  void restore(const Backup& backup) {
    for (const auto& [slot, values] : backup) {
      updater_.copier_.move(values, slots_[slot].at(tile_.elements, Access::write), origin_);
      program_.instructions.back().runs_if = Guess::failed;
    }
  }

  void update(const Store& from) {
    run(rule(), rule().kernel, from, {narrowed_});
    if (!compiler_.layout.keeps_average) return;
    const auto master = std::ranges::find(group_.slots, slot_names::weight, &StateSlot::name);
    run(averaging_rule(), averaging_rule().kernel, slots_[master - group_.slots.begin()], {});
  }

  /// The kernel reads `from`, updates its own slots, and writes `results`, which may be empty.
  void run(const UpdateRule& rule, const Op& kernel, const Store& from,
           std::initializer_list<Store> results) {
    std::vector<Store> updated;
    for (const auto& [slot, store] : slots_) {
      if (group_.slots[slot].updated_by == &kernel) updated.push_back(store);
    }
    std::vector<UniformRun> runs = &rule == group_.rule ? runs_of(compiler_, group_, tile_.elements)
                                                        : std::vector<UniformRun>{{tile_.elements}};
    if (updated.back().dtype != DType::f32) runs = located(compiler_.model, group_, runs);

    const auto [all_scalars, sum_squares] =
        updater_.step_inputs(tile_.processor, rule, runs_if_ == kIfGuessing);
    for (const UniformRun& run : runs) {
      const auto part = [elements = run.elements, rows = run.rows](const Store& store,
                                                                   Access access) {
        if (!store) return Operand{};
        Operand operand = store.at(elements, access);
        operand.view.shape.rows = rows;
        operand.view.stride = operand.view.shape.cols = elements.size() / rows;
        return operand;
      };
      const std::int64_t first =
          all_scalars.view.offset / size_of(DType::f32) + run.betas * rule.scalar_count;
      const Operand scalars =
          flat(all_scalars.buffer, DType::f32, first, rule.scalar_count, Access::read);
      std::vector<Operand> outputs;
      outputs.reserve(updated.size() + results.size());
      for (const Store& store : updated) outputs.push_back(part(store, Access::update));
      for (const Store& store : results) outputs.push_back(part(store, Access::write));
      Instruction& launched = program_.instructions.emplace_back(launch(
          kernel, {part(from, Access::read), scalars, sum_squares}, outputs, run.attributes));
      launched.origin = origin_;
      if (updater_.aside_) launched.stream = program_.stream(side_kernels(tile_.processor));
    }
  }

  void finish() {
    for (const auto& [staged, own] : write_backs_) updater_.copier_.move(staged, own, origin_);
    for (Instruction& instruction : std::span(program_.instructions).subspan(first_)) {
      // Other tiles share the copies of the step's inputs, which belong to no group.
      if (instruction.origin.group >= 0 && instruction.runs_if == kAlways)
        instruction.runs_if = runs_if_;
    }
  }

 private:
  TileUpdater& updater_;
  Program& program_;
  const Compiler& compiler_;
  const UpdateTile& tile_;
  const ParameterGroup& group_;
  const Origin origin_;
  const Guesses runs_if_;
  const std::size_t first_;  // of its instructions
  int brought_ = 0;
  std::map<std::size_t, Store> slots_;  // where the processor has them
  Store narrowed_;
  std::vector<std::pair<Operand, Operand>> write_backs_;
};

TileUpdater::TileUpdater(const PassContext& context, Program& program)
    : context_(context),
      tiers_(context.compiler.layout.tiers),
      aside_(tiers_.optimizer != Tier::device || tiers_.weights != Tier::device),
      program_(program),
      copier_(program, "update ", tiers_.tile_bytes) {}

std::vector<UpdateTile> TileUpdater::cut(const GroupState& state) {
  const std::int64_t most = (aside_ ? tiers_.tile_bytes : 32 * kMiB) / size_of(DType::f32);
  std::vector<UpdateTile> tiles;
  for (std::int64_t begin = state.shard.begin; begin < state.shard.end; begin += most) {
    UpdateTile& tile =
        tiles.emplace_back(UpdateTile{&state, {begin, std::min(state.shard.end, begin + most)}});
    if (tiers_.optimizer == Tier::device) continue;
    const auto size = static_cast<double>(tile.elements.size());
    owed_to_device_ += tiers_.device_share * size;
    if (owed_to_device_ <= size / 2) {
      tile.processor = Tier::host;
    } else {
      owed_to_device_ -= size;
    }
  }
  return tiles;
}

void TileUpdater::update(const UpdateTile& tile, const Store& from) {
  Visit visit(*this, tile);
  const Store input = visit.bring(from, Access::read);
  visit.bring_weights_and_state();
  visit.update(input);
  visit.finish();
}

void TileUpdater::find_directions(const UpdateTile& tile, const Store& directions) {
  Visit visit(*this, tile);
  const Op& kernel = visit.rule().matrix_step->direction;
  const Store gradients = visit.bring(tile.state->gradients, Access::read);
  visit.bring_slots({&kernel});
  visit.run(visit.rule(), kernel, gradients, {visit.bring(directions, Access::write)});
  visit.finish();
}

TileUpdater::Backup TileUpdater::back_up_ahead(const UpdateTile& tile) {
  Visit visit(*this, tile, kIfGuessing);
  Backup backup;
  visit.find_slots_at_hand();
  visit.back_up(backup);
  visit.finish();
  return backup;
}

void TileUpdater::update_early(const UpdateTile& tile, Backup& backup) {
  Visit visit(*this, tile, kIfGuessing);
  const Store gradients = visit.bring(tile.state->gradients, Access::read);
  visit.bring_weights_and_state();
  visit.back_up(backup);
  visit.update(gradients);
  visit.finish();
}

void TileUpdater::update_again(const UpdateTile& tile, const Backup& backup) {
  Visit visit(*this, tile, kUnlessHeld);
  const Store gradients = visit.bring(tile.state->gradients, Access::read);
  visit.bring_weights_and_state();
  visit.restore(backup);
  visit.update(gradients);
  visit.finish();
}

/// Updates that run aside have copies, as the next step replaces them.
std::array<Operand, 2> TileUpdater::step_inputs(Tier processor, const UpdateRule& rule,
                                                bool is_early) {
  const State& state = context_.state;
  const Range scalars = context_.compiler.groups.scalars_of(rule);
  constexpr std::int64_t kFirstScalar = offsetof(BatchHeader, scalars) / sizeof(float);
  const auto [entry, is_new] = step_inputs_.try_emplace(
      {processor, &rule, is_early},
      std::array{
          flat(state.batch, DType::f32, kFirstScalar + scalars.begin, scalars.size(), Access::read),
          is_early ? Operand{} : state.sum_squares(Access::read)});
  for (Operand& input : entry->second) {
    if (!is_new || !aside_ || input.buffer < 0) break;
    const Operand kept = Ring(1).take(program_, processor, input).as(Access::write);
    program_.instructions.push_back({Copy{}, {input, kept}});
    input = {kept.buffer, kept.view};
  }
  return entry->second;
}

}  // namespace sennit::passes

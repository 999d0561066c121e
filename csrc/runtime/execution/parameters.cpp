#include "runtime/execution/parameters.h"

#include <algorithm>
#include <array>
#include <string>
#include <thread>
#include <utility>

#include "comm/alone.h"
#include "comm/exchange.h"
#include "comm/trees.h"
#include "core/arithmetic.h"
#include "core/random.h"
#include "device/cpu/host.h"

namespace sennit {
namespace {

constexpr std::int64_t kMostElements = 4 * kMiB;
/// Of one exchange among replicas, of which a rank has a few copies at once.
constexpr std::int64_t kGatheredElements = kMiB;

void write(Engine& engine, const Store& store, std::int64_t first, std::span<const float> values) {
  const std::int64_t offset = (first - store.first) * size_of(store.dtype);
  if (store.dtype == DType::f32) return engine.write(store.buffer, offset, std::as_bytes(values));
  std::vector<BFloat16> narrowed(values.size());
  std::transform(values.begin(), values.end(), narrowed.begin(), narrow);
  engine.write(store.buffer, offset, std::as_bytes(std::span(narrowed)));
}

/// Empty if the group has no such slot.
Store store_of(const Engine& engine, const GroupState& state, std::string_view slot) {
  const std::vector<StateSlot>& slots = engine.compiler().groups.all[state.group].slots;
  const auto found = std::ranges::find(slots, slot, &StateSlot::name);
  return found == slots.end() ? Store{} : state.stores[found - slots.begin()];
}

/// The store that has to follow whenever the slot is loaded, if there is one.
Store narrowed_copy_of(const Engine& engine, const GroupState& state, std::string_view slot) {
  return slot == slot_names::weight ? store_of(engine, state, slot_names::narrowed_weight)
                                    : Store{};
}

void draw_weights(const Parameter& parameter, std::uint64_t seed, const Box& box,
                  std::span<float> values) {
  const random::Key key = random::fold(random::fold(seed, "weights"), parameter.name);
  constexpr std::array kDraws{random::normal, random::uniform, random::truncated_normal};
  const auto draw = kDraws[static_cast<int>(parameter.distribution)];
  auto value = values.begin();
  for (std::int64_t row = box.rows.begin; row < box.rows.end; ++row) {
    const std::int64_t start = row * parameter.dims.back();
    for (std::int64_t column = box.cols.begin; column < box.cols.end; ++column) {
      *value++ = parameter.mean + parameter.deviation * draw(key, start + column);
    }
  }
}

void gather_store(Engine& engine, const GroupState& state, const Store& store,
                  std::span<const int> replicas) {
  const std::int64_t width = size_of(store.dtype);
  for (std::int64_t first = state.shard.begin; first < state.shard.end;
       first += kGatheredElements) {
    const Range ours = intersect(state.portion, {first, first + kGatheredElements});
    std::string bytes(ours.size() * width, '\0');
    if (!ours.empty()) {
      engine.read(store.buffer, (ours.begin - store.first) * width,
                  std::as_writable_bytes(std::span(bytes)));
    }
    std::string whole;
    for (const std::string& part : all_gather(engine.world, replicas, std::move(bytes))) {
      whole += part;
    }
    engine.write(store.buffer, (first - store.first) * width, std::as_bytes(std::span(whole)));
  }
}

}  // namespace

std::vector<std::string_view> optimizer_slots(const Engine& engine) {
  std::vector<std::string_view> names;
  for (const UpdateRule* rule : engine.compiler().groups.rules) {
    for (const UpdateRule::StateSpec& spec : rule->state) {
      if (std::ranges::count(names, spec.name) == 0) names.push_back(spec.name);
    }
  }
  return names;
}

void require_slot(const Engine& engine, std::string_view slot) {
  const auto has_slot = [&](const ParameterGroup& group) {
    return std::ranges::count(group.slots, slot, &StateSlot::name) > 0;
  };
  if (std::ranges::none_of(engine.compiler().groups.all, has_slot)) {
    refuse("parameters have no slot '{}'", slot);
  }
}

std::vector<Holding> holdings(const Engine& engine, std::string_view slot, Share share) {
  std::vector<Holding> found;
  for (const GroupState& state : engine.state().groups) {
    const Store store = store_of(engine, state, slot);
    if (!store) continue;
    const Store narrowed = narrowed_copy_of(engine, state, slot);
    const std::vector<Member>& members = engine.compiler().groups.all[state.group].members;
    // Replicas read the portions that they save, so under an unchanged layout each reads its own
    // file.
    const Range part = share == Share::read ? state.portion : state.shard;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const Parameter& parameter = engine.model().parameters[members[i].parameter];
      const Range all = members[i].elements;
      const Range ours = share == Share::owned ? state.owned[i] : intersect(all, part);
      const auto add = [&](const Box& box, std::int64_t first) {
        found.push_back({{parameter.name, std::string(slot), box},
                         &parameter,
                         store,
                         narrowed,
                         all.begin + first});
      };
      cut_into_boxes(members[i].box, {ours.begin - all.begin, ours.end - all.begin}, kMostElements,
                     add);
    }
  }
  return found;
}

ParameterShapes shapes_of(const Engine& engine, Saved saved) {
  ParameterShapes shapes;
  for (const Parameter& parameter : engine.model().parameters) {
    if (parameter.saved == saved) shapes[parameter.name] = parameter.dims;
  }
  return shapes;
}

std::vector<Piece> saved_pieces(const Engine& engine) {
  const Groups& groups = engine.compiler().groups;
  std::vector<Piece> pieces;
  for (const Segment& segment : engine.state().saved(groups)) {
    const ParameterGroup& group = groups.all[segment.state->group];
    const Member& member = group.members[segment.member];
    const std::string& name = engine.model().parameters[member.parameter].name;
    const std::string slot(group.slots[segment.slot].name);
    const Range owned = segment.elements();
    const std::int64_t first = member.elements.begin;
    const auto add = [&](const Box& box, std::int64_t skipped) {
      Piece& piece = pieces.emplace_back(Piece{name, slot, box});
      if (!engine.state().staging.empty()) return;
      const Range values{first + skipped, first + skipped + box.size()};
      piece.address = engine.program().addresses(segment.store().at(values, Access::read)).begin;
    };
    cut_into_boxes(member.box, {owned.begin - first, owned.end - first}, kMostElements, add);
  }
  return pieces;
}

std::vector<float> fetch(Engine& engine, const Holding& holding) {
  const Store& store = holding.store;
  const std::int64_t offset = (holding.first - store.first) * size_of(store.dtype);
  std::vector<float> values(holding.piece.box.size());
  if (store.dtype == DType::f32) {
    engine.read(store.buffer, offset, std::as_writable_bytes(std::span(values)));
    return values;
  }
  std::vector<BFloat16> narrowed(values.size());
  engine.read(store.buffer, offset, std::as_writable_bytes(std::span(narrowed)));
  std::transform(narrowed.begin(), narrowed.end(), values.begin(), widen);
  return values;
}

void replace(Engine& engine, const Holding& holding, std::span<const float> values) {
  write(engine, holding.store, holding.first, values);
  if (holding.narrowed) write(engine, holding.narrowed, holding.first, values);
}

void load(Engine& engine, std::string_view slot, const PieceSource& source, Share share) {
  std::vector<float> values;
  for (const Holding& holding : holdings(engine, slot, share)) {
    values.resize(holding.piece.box.size());
    source(holding.piece, values);
    replace(engine, holding, values);
  }
}

void gather_from_replicas(Engine& engine, std::string_view slot) {
  or_end_job(engine.world, [&] {
    for (const GroupState& state : engine.state().groups) {
      const MeshAxes axes = engine.compiler().groups.all[state.group].replicated_over;
      const std::vector<int> replicas = engine.layout().mesh.group(engine.world.rank(), axes);
      for (const Store& store :
           {store_of(engine, state, slot), narrowed_copy_of(engine, state, slot)}) {
        if (store && replicas.size() > 1) gather_store(engine, state, store, replicas);
      }
    }
  });
}

PieceSource initial_weights(const Engine& engine, std::uint64_t seed) {
  const int threads = cpu::plan_threads({0, engine.world.local_size()}, cpu::find_cpus()).threads;
  return [&model = engine.model(), seed, threads](const Piece& piece, std::span<float> values) {
    constexpr std::int64_t kDrawsThatRepayAThread = 16 * kKiB;
    const Parameter& parameter = model.parameter(piece.parameter);
    const auto draw_part = [&](std::int64_t parts, std::int64_t part) {
      const Range own = part_of(piece.box.rows.size(), parts, part);
      const std::int64_t first = piece.box.rows.begin;
      draw_weights(parameter, seed, {{first + own.begin, first + own.end}, piece.box.cols},
                   values.subspan(own.begin * piece.box.cols.size()));
    };
    const auto parts =
        std::clamp<std::int64_t>(piece.box.size() / kDrawsThatRepayAThread, 1, threads);
    std::vector<std::jthread> helpers;
    for (std::int64_t part = 1; part < parts; ++part) helpers.emplace_back(draw_part, parts, part);
    draw_part(parts, 0);
  };
}

void load_first_weights(Engine& engine, const PartialSource& given, std::uint64_t seed) {
  const PieceSource drawn = initial_weights(engine, seed);
  const auto read = [&](const Piece& piece, std::span<float> values) {
    if (!given || !given(piece, values)) drawn(piece, values);
  };
  load(engine, slot_names::weight, read, Share::read);
  const std::vector<Router>& routers = engine.model().routers;
  for (int index = 0; given && index < std::ssize(routers); ++index) {
    if (!routers[index].has_bias) continue;
    given({routers[index].bias_name(),
           std::string(slot_names::weight),
           {{0, 1}, {0, routers[index].experts}}},
          engine.router_values(index).bias);
  }
}

void set_weights(Engine& engine, const Parameter& parameter, std::span<const float> whole) {
  expect(std::ssize(whole) == parameter.shape().size(), "the values fill the parameter");
  std::vector<float> values;
  for (const Holding& holding : holdings(engine, slot_names::weight, Share::held)) {
    if (holding.parameter != &parameter) continue;
    const auto& [rows, cols] = holding.piece.box;
    values.clear();
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const auto run = whole.subspan(row * parameter.dims.back() + cols.begin, cols.size());
      values.insert(values.end(), run.begin(), run.end());
    }
    replace(engine, holding, values);
  }
}

std::vector<float> gather(Engine& engine, const Parameter& parameter, std::string_view slot) {
  if (parameter.frozen && slot != slot_names::weight) {
    refuse("{} is frozen, and has no {}", parameter.name, slot);
  }
  require_slot(engine, slot);
  const Groups& groups = engine.compiler().groups;
  const ParameterGroup& group =
      groups.all[groups.positions[&parameter - engine.model().parameters.data()].group];
  if (std::ranges::count(group.slots, slot, &StateSlot::name) == 0) {
    refuse("{} is updated by {}, which has no {}", parameter.name, group.rule->kernel.name, slot);
  }
  World& world = engine.world;
  std::vector<Holding> own = holdings(engine, slot, Share::owned);
  std::erase_if(own, [&](const Holding& holding) { return holding.parameter != &parameter; });
  std::vector<Box> own_boxes(own.size());
  std::ranges::transform(own, own_boxes.begin(), [](const Holding& it) { return it.piece.box; });

  // A box at a time, so that no rank holds much more than the parameter itself.
  const std::vector<std::vector<Box>> boxes = all_gather_values(world, own_boxes);
  const Shape shape = parameter.shape();
  std::vector<float> whole(shape.size());
  or_end_job(world, [&] {
    for (int owner = 0; owner < world.size(); ++owner) {
      for (std::size_t i = 0; i < boxes[owner].size(); ++i) {
        const auto& [rows, cols] = boxes[owner][i];
        const std::vector<float> values = broadcast_value(
            world, owner == world.rank() ? fetch(engine, own[i]) : std::vector<float>(), owner);
        for (std::int64_t row = 0; row < rows.size(); ++row) {
          std::copy_n(&values[row * cols.size()], cols.size(),
                      &whole[(rows.begin + row) * shape.cols + cols.begin]);
        }
      }
    }
  });
  return whole;
}

}  // namespace sennit

#include "runtime/islands/anchor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "checkpoint/commit.h"
#include "comm/alone.h"
#include "core/random.h"
#include "runtime/execution/routers.h"
#include "storage/boxes.h"

namespace sennit {
namespace {

constexpr const char* kMomentumSlot = "outer_momentum";

/// A product of two floats is exact as a double, so the bits are the same with or without FMA.
float multiply_add(float a, float b, float c) {
  return static_cast<float>(static_cast<double>(a) * b + c);
}

void accumulate(float weight, std::span<const float> values, std::vector<float>& sum) {
  sum.resize(values.size());
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = multiply_add(weight, values[i], sum[i]);
}

void mix(float kept, std::span<const float> anchor, std::span<float> local) {
  for (std::size_t i = 0; i < local.size(); ++i) {
    local[i] = multiply_add(kept, local[i] - anchor[i], anchor[i]);
  }
}

}  // namespace

Anchor::Anchor(Engine& engine)
    : engine_(engine), boxes_(trained(Share::read)), biases_(local_biases()) {
  or_end_job(engine.world, [&] {
    for (const Holding& box : boxes_) {
      boxes_of_[box.piece.parameter].push_back(weights_.size());
      weights_.push_back(fetch(engine, box));
      momentum_.emplace_back(box.piece.box.size());
    }
  });
}

std::vector<Holding> Anchor::trained(Share share) const {
  std::vector<Holding> found = holdings(engine_, slot_names::weight, share);
  std::erase_if(found, [](const Holding& holding) { return holding.parameter->frozen; });
  return found;
}

std::vector<float> Anchor::cut(const BoxValues& values, const Piece& piece) const {
  std::vector<float> part(piece.box.size());
  std::int64_t found = 0;
  for (const std::size_t index : boxes_of_.at(piece.parameter)) {
    const auto copy = [&](std::int64_t from, std::int64_t to, std::int64_t count) {
      std::copy_n(&values[index][from], count, &part[to]);
      found += count;
    };
    for_each_run(boxes_[index].piece.box, piece.box, copy);
  }
  expect(found == piece.box.size(), "a rank reads all that it owns");
  return part;
}

std::uint64_t Anchor::checksum() const {
  // A sum of each element's own hash, so that it does not matter how the ranks cut them.
  std::uint64_t sum = 0;
  for (const Holding& owned : trained(Share::owned)) {
    const std::vector<float> weights = cut(weights_, owned.piece);
    const std::vector<float> momentum = cut(momentum_, owned.piece);
    const random::Key key = random::fold(0, owned.piece.parameter);
    const auto hash = [&](std::int64_t position, std::int64_t at, std::int64_t count) {
      for (const std::int64_t end = at + count; at < end; ++at) {
        const auto bits = std::bit_cast<std::uint64_t>(std::array{weights[at], momentum[at]});
        sum += random::fold(key ^ bits, position++);
      }
    };
    for_each_run(whole_box(owned.parameter->dims), owned.piece.box, hash);
  }
  std::array<std::int64_t, 2> halves{static_cast<std::uint32_t>(sum),
                                     static_cast<std::uint32_t>(sum >> 32)};
  engine_.world.sum(halves);
  return static_cast<std::uint64_t>(halves[0]) + (static_cast<std::uint64_t>(halves[1]) << 32);
}

ChangeWriter Anchor::change(Compression compression) const {
  ChangeWriter change(compression);
  together(engine_.world, [&] {
    for (const Holding& owned : trained(Share::owned)) {
      std::vector<float> values = cut(weights_, owned.piece);
      std::ranges::transform(values, fetch(engine_, owned), values.begin(), std::minus());
      if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
        fail("{} is not finite, so this island stops; remove its directory to join afresh",
             owned.piece.parameter);
      }
      change.add(owned.piece.parameter, owned.piece.box, values);
    }
  });
  return change;
}

RouterBiases Anchor::local_biases() const {
  RouterStates routers;
  save_routers(engine_, routers);
  RouterBiases biases;
  for (auto& [name, state] : routers) biases[name] = std::move(state.bias);
  return biases;
}

MeanChange Anchor::read_mean(World& world, const MeetingPlace& place, const Membership& round,
                             int own_island) const {
  double tokens = 0;
  for (const Contribution& member : round.members) tokens += static_cast<double>(member.tokens);
  MeanChange mean{BoxValues(boxes_.size())};
  std::vector<float> values;
  for (const Contribution& member : round.members) {
    const auto weight =
        static_cast<float>(tokens > 0 ? static_cast<double>(member.tokens) / tokens
                                      : 1.0 / static_cast<double>(round.members.size()));
    ChangeReader change(world, place.change_path(round, member.island));
    together(world, [&] {
      for (std::size_t i = 0; i < boxes_.size(); ++i) {
        values.resize(boxes_[i].piece.box.size());
        change.read(boxes_[i].piece, values);
        accumulate(weight, values, mean.weights[i]);
      }
    });
    for (const auto& [router, bias] : change.biases())
      accumulate(weight, bias, mean.biases[router]);
    if (member.island != own_island) mean.bytes_read += change.bytes_read();
  }
  world.sum({&mean.bytes_read, 1});
  return mean;
}

DecidedRound Anchor::read_next_round(World& world, const MeetingPlace& place,
                                     int own_island) const {
  DecidedRound next{read_round(world, place, round_ + 1)};
  try {
    next.mean = read_mean(world, place, next.membership, own_island);
  } catch (const Error& error) {
    next.damage = error.what();  // the changes go once a newer anchor is stored
  }
  return next;
}

void Anchor::take_outer_step(const Membership& round, const MeanChange& mean,
                             const IslandsConfig& islands) {
  const auto lr = static_cast<float>(islands.outer_lr);
  const auto decay = static_cast<float>(islands.outer_momentum);
  for (std::size_t box = 0; box < boxes_.size(); ++box) {
    std::vector<float>&weights = weights_[box], &momentum = momentum_[box];
    const std::vector<float>& change = mean.weights[box];
    for (std::size_t i = 0; i < weights.size(); ++i) {
      momentum[i] = multiply_add(decay, momentum[i], change[i]);
      weights[i] = multiply_add(-lr, multiply_add(decay, momentum[i], change[i]), weights[i]);
    }
  }
  biases_ = mean.biases;
  round_ = round.number;
  step_ = round.step;
}

void Anchor::hand_over(float kept) const {
  or_end_job(engine_.world, [&] {
    for (std::size_t box = 0; box < boxes_.size(); ++box) {
      std::vector<float> values = kept > 0 ? fetch(engine_, boxes_[box]) : weights_[box];
      if (kept > 0) mix(kept, weights_[box], values);
      replace(engine_, boxes_[box], values);
    }
  });
  gather_from_replicas(engine_, slot_names::weight);
  RouterStates routers;
  save_routers(engine_, routers);
  for (auto& [name, state] : routers) mix(kept, biases_.at(name), state.bias);
  load_router_biases(engine_, routers);
}

void Anchor::store(const std::string& directory, RunRecord record) const {
  record.step = step_;
  for (auto& [name, state] : record.routers) state.bias = biases_.at(name);

  std::vector<Holding> owned = holdings(engine_, slot_names::weight, Share::owned);
  std::erase_if(owned, [](const Holding& it) { return it.parameter->saved != Saved::whole; });
  std::vector<Piece> pieces;
  for (const Holding& holding : owned) {
    const Piece& piece = pieces.emplace_back(holding.piece);
    if (!holding.parameter->frozen) pieces.push_back({piece.parameter, kMomentumSlot, piece.box});
  }
  const Catalog catalog(engine_.world, shapes_of(engine_, Saved::whole), pieces,
                        shapes_of(engine_, Saved::by_name));
  const auto write_shard = [&](const std::string& path) {
    ShardWriter shard(path, catalog.layout);
    const auto append = [&](const std::vector<float>& values) {
      shard.append(std::as_bytes(std::span(values)));
    };
    for (const Holding& holding : owned) {
      if (holding.parameter->frozen) {
        append(fetch(engine_, holding));
      } else {
        append(cut(weights_, holding.piece));
        append(cut(momentum_, holding.piece));
      }
    }
    return shard.finish();
  };
  const Destination destination{.run_dir = directory, .leads = engine_.world.rank() == 0};
  commit_step(engine_.world, destination, catalog, record, write_shard, [] {});
}

void Anchor::load(const Checkpoint& stored, std::int64_t round) {
  for (std::size_t box = 0; box < boxes_.size(); ++box) {
    const Piece& piece = boxes_[box].piece;
    stored.read(piece, weights_[box]);
    stored.read({piece.parameter, kMomentumSlot, piece.box}, momentum_[box]);
  }
  for (const Holding& holding : holdings(engine_, slot_names::weight, Share::read)) {
    if (!holding.parameter->frozen || !stored.has(holding.piece.parameter, kWeightSlot)) continue;
    std::vector<float> values(holding.piece.box.size());
    stored.read(holding.piece, values);
    replace(engine_, holding, values);
  }
  for (const auto& [name, state] : stored.record().routers) biases_[name] = state.bias;
  round_ = round;
  step_ = stored.record().step;
}

}  // namespace sennit

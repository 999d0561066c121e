#include "runtime/saving/restore.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/execution/routers.h"

namespace sennit {
namespace {

std::string spell(const std::vector<std::int64_t>& dims) { return nlohmann::json(dims).dump(); }

bool has_all(const nlohmann::json& ours, const nlohmann::json& theirs) {
  nlohmann::json both = ours;
  both.update(theirs);
  return both == ours;
}

/// Only the part "architecture" of a description decides what the weights mean.
void check_same_model(const Engine& engine, const Checkpoint& checkpoint, const std::string& model,
                      bool adds_adapters) {
  std::string differences;
  const auto differs = [&](std::string_view what, std::string_view theirs, std::string_view ours) {
    differences += fmt::format("{} is {} there, and {} here; ", what, theirs, ours);
  };
  const auto architecture = [](const std::string& description) {
    return nlohmann::json::parse(description).value("architecture", nlohmann::json::object());
  };
  const nlohmann::json theirs = architecture(checkpoint.record().model), ours = architecture(model);
  const bool is_built_in =
      nlohmann::json::parse(model).value("source", ":").find(':') == std::string::npos;
  // All of them, since the key that the user changed may come after those that derive from it.
  for (const auto& [key, value] : theirs.items()) {
    if (!ours.contains(key) || ours[key] == value) continue;
    // A built-in family may have gained arguments since, whose defaults are what it was.
    if (key == "args" && is_built_in && has_all(ours[key], value)) continue;
    differs(key.starts_with("lora.") ? key : "model." + key, value.dump(), ours[key].dump());
  }

  auto shapes = checkpoint.record().shapes;
  for (const Parameter& parameter : engine.model().parameters) {
    if (parameter.saved == Saved::never) continue;
    const auto saved = shapes.extract(parameter.name);
    if (!saved && parameter.is_adapter && adds_adapters) continue;
    if (differences.empty() && (!saved || saved.mapped() != parameter.dims)) {
      differs(parameter.name, saved ? spell(saved.mapped()) : "absent", spell(parameter.dims));
    }
  }
  if (differences.empty() && !shapes.empty()) {
    differs(shapes.begin()->first, spell(shapes.begin()->second), "absent");
  }
  const RouterStates& routers = checkpoint.record().routers;
  const auto spell_router = [](std::size_t experts, bool has_bias) {
    return fmt::format("a router of {} experts{}", experts, has_bias ? " with a bias" : "");
  };
  for (const Router& router : engine.model().routers) {
    const auto saved = routers.find(router.name);
    const std::string there = saved == routers.end() ? "absent"
                                                     : spell_router(saved->second.shares.size(),
                                                                    !saved->second.bias.empty());
    const std::string here = spell_router(router.experts, router.has_bias);
    if (differences.empty() && there != here) differs(router.name, there, here);
  }
  if (!differences.empty()) {
    refuse("{} holds another model: {}restore the setting, or choose a new run.dir",
           checkpoint.path(), differences);
  }
}

void check_same_base(const Checkpoint& checkpoint, const std::string& model) {
  if (!checkpoint.names_base()) return;
  const auto base_of = [](const std::string& description, const char* key) {
    const auto base =
        nlohmann::json::parse(description).value("base_weights", nlohmann::json::object());
    return base.value(key, "");
  };
  const std::string& theirs = checkpoint.record().model;
  if (base_of(theirs, "digest") == base_of(model, "digest")) return;
  refuse(
      "{} has adapters for the weights that were in {}, and those of model.pretrained are not the "
      "same; set it to a copy of that model",
      checkpoint.path(), base_of(theirs, "folder"));
}

}  // namespace

std::string slot_of(const Checkpoint& checkpoint, const std::string& parameter,
                    SavedWeights which) {
  std::string average(slot_names::average);
  if (which == SavedWeights::last) return std::string(slot_names::weight);
  if (checkpoint.has(parameter, average)) return average;
  const auto is_averaged = [&](const auto& entry) { return checkpoint.has(entry.first, average); };
  if (std::ranges::none_of(checkpoint.record().shapes, is_averaged)) {
    refuse("{} has no averaged weights, since it was trained without optimizer.ema",
           checkpoint.path());
  }
  return std::string(slot_names::weight);
}

void require_same_model(const Engine& engine, const Checkpoint& checkpoint,
                        const std::string& model) {
  check_same_model(engine, checkpoint, model, false);
  check_same_base(checkpoint, model);
}

void restore_weights(Engine& engine, const Checkpoint& checkpoint, const Restoration& wanted,
                     std::optional<std::uint64_t> seed) {
  check_same_model(engine, checkpoint, wanted.model, seed.has_value());
  check_same_base(checkpoint, wanted.model);
  const PieceSource drawn = initial_weights(engine, seed.value_or(0));
  const auto read = [&](const Piece& piece, std::span<float> values) {
    if (checkpoint.has(piece.parameter, slot_names::weight)) {
      const std::string slot = slot_of(checkpoint, piece.parameter, wanted.which);
      checkpoint.read({piece.parameter, slot, piece.box}, values);
    } else if (!wanted.unsaved || !wanted.unsaved(piece, values)) {
      drawn(piece, values);
    }
  };
  load(engine, slot_names::weight, read, Share::read);
  load_router_biases(engine, checkpoint.record().routers);
}

void restore_state(Engine& engine, const Checkpoint& checkpoint, const Restoration& wanted) {
  restore_weights(engine, checkpoint, wanted);
  load_router_shares(engine, checkpoint.record().routers);
  const auto read = [&](const Piece& piece, std::span<float> values) {
    if (!checkpoint.has(piece.parameter, piece.slot)) {
      // An average that is new to the run begins at its weights.
      if (piece.slot == slot_names::average) {
        return checkpoint.read({piece.parameter, std::string(slot_names::weight), piece.box},
                               values);
      }
      refuse(
          "{} was frozen in {}, or had another optimizer, so it has no {} to resume from; keep "
          "model.freeze and optimizer.name as they were, or start a new run from its weights, with "
          "checkpoint.load_only",
          piece.parameter, checkpoint.path(), piece.slot);
    }
    checkpoint.read(piece, values);
  };
  for (const std::string_view slot : optimizer_slots(engine)) load(engine, slot, read, Share::read);
}

std::optional<std::string> changed_code(const std::string& before, const std::string& after) {
  using nlohmann::json;
  const json theirs = json::parse(before), ours = json::parse(after);
  const json their_graph = theirs.value("graph", json::object());
  const json our_graph = ours.value("graph", json::object());
  std::string parts;
  for (const auto& [part, digest] : their_graph.items()) {
    if (our_graph.value(part, digest) != digest) parts += (parts.empty() ? "" : ", ") + part;
  }
  if (parts.empty()) return std::nullopt;
  const auto differs = [&](const char* path) {
    return theirs.value(json::json_pointer(path), 0.0) != ours.value(json::json_pointer(path), 0.0);
  };
  const bool has_new_dropout = differs("/settings/dropout") || differs("/lora/dropout");
  return fmt::format(
      "{}: the graph of {} is not the one that was saved",
      has_new_dropout ? "the dropout, and perhaps the model's code" : "the model's code", parts);
}

std::vector<Piece> restored_pieces(const Engine& engine) {
  std::vector<Piece> pieces;
  std::vector<std::string_view> slots = optimizer_slots(engine);
  slots.insert(slots.begin(), slot_names::weight);
  for (const std::string_view slot : slots) {
    for (Holding& holding : holdings(engine, slot, Share::read)) {
      pieces.push_back(std::move(holding.piece));
    }
  }
  return pieces;
}

}  // namespace sennit

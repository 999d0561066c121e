#include "runtime/saving.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/parameters.h"

namespace sennit {
namespace {

std::string spell(const std::vector<std::int64_t>& dims) { return nlohmann::json(dims).dump(); }

/// Only the part "architecture" of a description decides what the weights mean.
void check_same_model(const Engine& engine, const Checkpoint& checkpoint,
                      const std::string& model) {
  const auto differs = [&](std::string_view what, std::string_view theirs, std::string_view ours) {
    refuse(
        "{} holds another model: {} is {} there, and {} here; restore the setting, or choose a "
        "new run.dir",
        checkpoint.path(), what, theirs, ours);
  };
  const auto architecture = [](const std::string& description) {
    return nlohmann::json::parse(description).value("architecture", nlohmann::json::object());
  };
  const nlohmann::json theirs = architecture(checkpoint.record().model), ours = architecture(model);
  for (const auto& [key, value] : theirs.items()) {
    if (ours.contains(key) && ours[key] != value)
      differs("model." + key, value.dump(), ours[key].dump());
  }

  auto shapes = checkpoint.record().shapes;
  for (const Parameter& parameter : engine.model().parameters) {
    const auto saved = shapes.extract(parameter.name);
    if (!saved || saved.mapped() != parameter.dims) {
      differs(parameter.name, saved ? spell(saved.mapped()) : "absent", spell(parameter.dims));
    }
  }
  if (!shapes.empty()) differs(shapes.begin()->first, spell(shapes.begin()->second), "absent");
}

}  // namespace

void save_state(Engine& engine, const std::string& run_dir, RunRecord record,
                std::optional<int> keep) {
  for (const Parameter& parameter : engine.model().parameters)
    record.shapes[parameter.name] = parameter.dims;
  std::vector<Holding> owned = holdings(engine, kWeights, Share::owned);
  for (const Field field : kOptimizerFields) {
    const std::vector<Holding> more = holdings(engine, field, Share::owned);
    owned.insert(owned.end(), more.begin(), more.end());
  }
  std::vector<Piece> pieces;
  pieces.reserve(owned.size());
  for (const Holding& holding : owned) pieces.push_back(holding.piece);
  const auto fetch_piece = [&](std::size_t index, std::int64_t first, std::span<float> values) {
    fetch(engine, owned[index], first, values);
  };
  save_checkpoint(engine.world, run_dir, record, pieces, fetch_piece, keep);
}

void restore_state(Engine& engine, const Checkpoint& checkpoint, const std::string& model) {
  check_same_model(engine, checkpoint, model);
  const auto read = [&](const Piece& piece, std::span<float> values) {
    if (!checkpoint.has(piece.parameter, piece.slot)) {
      refuse(
          "{} was frozen in {}, so it has no optimizer state to resume from; keep model.freeze "
          "as it was, or export the weights and start a new run from them",
          piece.parameter, checkpoint.path());
    }
    checkpoint.read(piece, values);
  };
  load(engine, kWeights, read);
  for (const Field field : kOptimizerFields) load(engine, field, read);
}

}  // namespace sennit

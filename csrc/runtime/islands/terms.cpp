#include "runtime/islands/terms.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "config/load.h"
#include "core/error.h"

namespace sennit {

Terms terms_of(const Config& config, const Engine& engine, std::span<const Ingredient> training) {
  const nlohmann::json all = nlohmann::json::parse(to_json(config));
  Terms terms;
  for (const std::string key :
       {"islands.count", "islands.every", "islands.outer_lr", "islands.outer_momentum", "run.seed",
        "model.freeze", "data.format", "data.seq_len", "data.shuffle", "train.global_batch",
        "train.batch_schedule"}) {
    const std::size_t dot = key.find('.');
    terms[key] = all.at(key.substr(0, dot)).at(key.substr(dot + 1)).dump();
  }
  // Frozen weights have no fp32 copy, so an anchor has them as its writer rounded them.
  const auto is_rounded = [](const Parameter& it) { return it.frozen && it.saved == Saved::whole; };
  if (std::ranges::any_of(engine.model().parameters, is_rounded)) {
    terms["run.precision"] = name_of(engine.layout().target.dtype);
  }
  // Islands may find the same data at different paths.
  std::string sources;
  for (const Ingredient& each : training) {
    sources += fmt::format("{}{} samples with the fingerprint {:016x}", sources.empty() ? "" : ", ",
                           each.samples.size(), each.source->fingerprint());
    if (training.size() > 1) sources += fmt::format(" and the weight {}", each.weight.value_or(0));
  }
  terms["data.train"] = sources.empty() ? "unset" : sources;
  return terms;
}

void require_same_terms(const Terms& theirs, const Terms& ours, const std::string& where) {
  std::string differences;
  for (const auto& [key, value] : theirs) {
    const auto own = ours.find(key);
    if (own == ours.end() || own->second == value) continue;
    differences += fmt::format("{} is {} there, and {} here; ", key, value, own->second);
  }
  if (differences.empty()) return;
  refuse("the islands of {} have other settings: {}restore the setting, or choose a new run.dir",
         where, differences);
}

}  // namespace sennit

#include "planner/overrides.h"

#include <algorithm>

#include "config/schema.h"
#include "config/yaml.h"

namespace sennit::planner {
namespace {

bool is_of_the_layout(std::string_view key) {
  if (key == "offload.dir" || key == "offload.host_memory") return false;  // the machine's
  return key.starts_with("parallel.") || key.starts_with("offload.") ||
         key == "train.micro_batch" || key == "train.recompute";
}

/// By the key's own name, or by its section's, as `parallel={tensor: 2}` and `offload=null` do.
bool sets(std::string_view word, std::string_view key) {
  const std::size_t equals = word.find('='), dot = key.find('.');
  const std::string_view name = word.substr(0, equals);
  if (name != key.substr(0, dot)) return name == key;
  config::Problems problems;
  const std::optional<config::ConfigValue> section = config::parse_yaml(
      word.substr(equals + 1), std::string(word), config::TextOrigin::argument, problems);
  return section && (section->is_null() || section->find(key.substr(dot + 1)) != nullptr);
}

}  // namespace

Overrides overrides_from(std::initializer_list<const Config*> bases, const Config& config,
                         const KeyNames& always) {
  Overrides overrides;
  for (const config::SchemaKey& key : config::schema()) {
    if (!is_of_the_layout(key.name)) continue;
    const auto text = [&](const Config& of) {
      const config::ConfigValue value = key.write(of);
      if (value.kind == config::ConfigValue::Kind::quoted) return value.text;
      const std::string written = to_text(value, config::Syntax::yaml);
      return written == "[]" ? "null" : written;
    };
    const auto differs = [&](const Config* base) { return text(*base) != text(config); };
    if (always.contains(key.name) || std::ranges::any_of(bases, differs)) {
      overrides.push_back(key.name + '=' + text(config));
    }
  }
  return overrides;
}

KeyNames fixed_keys(const Config& config, const Overrides& given) {
  KeyNames fixed;
  for (const config::SchemaKey& key : config::schema()) {
    const auto sets_it = [&](const std::string& word) { return sets(word, key.name); };
    if (is_of_the_layout(key.name) && std::ranges::any_of(given, sets_it)) fixed.insert(key.name);
  }
  if (!config.train.micro_batch) fixed.erase("train.micro_batch");  // `auto` asks for a choice

  // Some values mean something only beside those of other keys.
  if (fixed.contains("parallel.stage_layers") && !config.parallel.stage_layers.empty()) {
    fixed.insert({"parallel.pipeline", "parallel.virtual_stages", "parallel.schedule"});
  }
  if ((fixed.contains("offload.device_share") && config.offload.device_share > 0) ||
      (fixed.contains("offload.early_share") && config.offload.early_share > 0)) {
    fixed.insert("offload.optimizer");
  }
  return fixed;
}

}  // namespace sennit::planner

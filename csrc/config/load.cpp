#include "config/load.h"

#include <limits>

#include "config/layers.h"
#include "config/limits.h"
#include "config/schema.h"
#include "core/error.h"

namespace sennit {
namespace {

using namespace config;

std::string default_run_dir(const std::optional<std::string>& path) {
  if (!path) return "runs/default";
  const std::string file = path->substr(path->rfind('/') + 1);
  const std::size_t dot = file.rfind('.');
  return "runs/" + file.substr(0, dot == 0 ? file.size() : dot);
}

/// Reads the merged settings into a config, and checks the rules between its keys.
class ConfigReader {
 public:
  ConfigReader(const ConfigValue& settings, const std::optional<std::string>& path,
               Problems& problems)
      : settings_(settings), source_(path.value_or("the config")), problems_(problems) {
    config_.run.dir = default_run_dir(path);
  }

  Config read() {
    for (const ConfigValue& value : settings_.items) {
      const SchemaKey& key = find_key(value.name);
      const std::size_t before = problems_.count();
      key.read(value, config_, {key.name, key.takes, problems_});
      if (problems_.count() > before) unreadable_.push_back(key.name);
    }
    check_presence();
    check_data_rules();
    check_tuning_rules();
    check_rules();
    check_offload_rules();
    check_checkpoint_rules();
    check_island_rules();
    return config_;
  }

 private:
  static const SchemaKey& find_key(std::string_view name) {
    for (const SchemaKey& key : schema()) {
      if (key.name == name) return key;
    }
    fail("internal error: {} is not in the schema", name);
  }

  bool has(std::string_view name) const { return settings_.find(name) != nullptr; }

  /// Reports a broken rule at the first of its keys that was set. A key that could not be read has
  /// been reported already, and breaks no rules.
  void broken(std::initializer_list<std::string_view> keys, const std::string& message) {
    const ConfigValue* culprit = nullptr;
    for (const std::string_view name : keys) {
      if (std::find(unreadable_.begin(), unreadable_.end(), name) != unreadable_.end()) return;
      if (culprit == nullptr) culprit = settings_.find(name);
    }
    problems_.add(culprit != nullptr ? culprit->place : source_, message);
  }

  void check_presence() {
    for (const std::string_view name : kRequiredKeys) {
      if (!has(name)) broken({}, fmt::format("{} is required: {}", name, find_key(name).takes));
    }
    if (!has("train.steps") && !has("train.tokens") && !has("train.epochs")) {
      broken({}, "one of train.steps, train.tokens and train.epochs is required");
    }
    for (const std::vector<std::string>& set : rivals()) {
      const std::string* first = nullptr;
      for (const std::string& name : set) {
        if (!has(name) || is_default(find_key(name))) continue;
        // A class of one's own may take its shape and its weights from a published model.
        const bool is_own = first != nullptr && *first == "model.family" &&
                            config_.model.family.value_or("").find(".py:") != std::string::npos;
        if (first != nullptr && !is_own) {
          const bool loads = *first == "model.family" && name == "model.pretrained";
          broken({name, *first},
                 fmt::format("{} and {} are both set; keep one{}", *first, name,
                             loads ? ", and set the other to null. Pretrained weights bring their "
                                     "own family, unless model.family is a FILE.py:CLASS"
                                   : ""));
        }
        first = &name;
      }
    }
  }

  bool is_default(const SchemaKey& key) const {
    return to_text(key.write(config_), Syntax::json) == to_text(key.write({}), Syntax::json);
  }

  void check_data_rules() {
    const DataConfig& data = config_.data;
    for (const auto& [first, last] : data.skip_steps) {
      if (first <= last) continue;
      broken({"data.skip_steps"},
             fmt::format("data.skip_steps has [{}, {}], which ends before it begins", first, last));
    }
    if (data.validation && data.validation->fraction > 0 && !data.train) {
      broken({"data.validation"}, "data.validation is a fraction, which needs data.train");
    }
    const bool has_tokens = data.format == DataFormat::tokens;
    if (data.dtype && !has_tokens) {
      broken({"data.dtype", "data.format"}, "data.dtype applies only where data.format is tokens");
    }
    for (const char* name : {"data.overlong", "data.bad_records", "data.cache"}) {
      if (!has_tokens || is_default(find_key(name))) continue;
      broken({name, "data.format"},
             fmt::format("{} applies only where data.format is chat or preference", name));
    }
  }

  void check_tuning_rules() {
    const auto require = [&](std::initializer_list<const char*> names, bool holds,
                             std::string_view what) {
      for (const char* name : names) {
        if (!holds && !is_default(find_key(name))) broken({name}, fmt::format("{} {}", name, what));
      }
    };
    require({"lora.dora", "lora.alpha", "lora.dropout", "lora.targets", "lora.modules_to_save",
             "lora.save_base"},
            has("lora.rank") || has("lora.adapter"), "needs lora.rank");
    require({"lora.adapter"}, has("model.pretrained"),
            "needs model.pretrained: the model that it was made for");
    require({"distill.temperature", "distill.weight"}, has("distill.teacher"),
            "needs distill.teacher");
    const bool has_pairs = config_.data.format == DataFormat::preference;
    require({"dpo.beta"}, has_pairs, "applies only where data.format is preference");
    require({"distill.teacher"}, !has_pairs, "cannot apply where data.format is preference");
    require({"data.document_mask"}, !has_pairs || config_.data.masks_documents(),
            "is false, but a pair's rejected answer must not see its chosen one; remove it");
    require({"log.samples"}, has("data.validation") && config_.train.eval_every > 0,
            "are printed at each validation, which needs data.validation and a train.eval_every "
            "above 0");
  }

  void check_batch_schedule() {
    const TrainConfig& train = config_.train;
    const auto reject = [&](const std::string& why) {
      broken({"train.batch_schedule", "train.global_batch"}, "train.batch_schedule " + why);
    };
    if (train.batch_schedule.size() > limits::kBatchStages) {
      reject(fmt::format("has {} stages, but the most is {}", train.batch_schedule.size(),
                         limits::kBatchStages));
    }
    std::int64_t last = 0;
    for (const auto& [until, size] : train.batch_schedule) {
      if (until <= last) {
        reject(fmt::format("has until: {} after until: {}; put the stages in order", until, last));
      }
      if (size > train.global_batch) {
        reject(fmt::format("has a batch of {}, but train.global_batch, the largest, is {}", size,
                           train.global_batch));
      }
      last = until;
    }
  }

  void check_optimizer_groups() {
    int with_betas = 0;
    for (const OptimizerGroup& group : config_.optimizer.groups) {
      with_betas += group.betas ? 1 : 0;
      if (group.eps.value_or(1) >= std::numeric_limits<float>::min()) continue;
      broken({"optimizer.groups"},
             fmt::format("optimizer.groups gives '{}' an eps that is 0 in fp32; use 1e-37 or more",
                         group.match));
    }
    if (with_betas <= limits::kGroupsWithBetas) return;
    broken({"optimizer.groups"},
           fmt::format("{} of optimizer.groups have betas, but the most is {}", with_betas,
                       limits::kGroupsWithBetas));
  }

  void check_rules() {
    const TrainConfig& train = config_.train;
    if (train.micro_batch > 0 && train.global_batch % *train.micro_batch != 0) {
      broken({"train.micro_batch", "train.global_batch"},
             fmt::format("train.micro_batch is {}, but must divide train.global_batch, which is {}",
                         *train.micro_batch, train.global_batch));
    }
    check_batch_schedule();
    check_optimizer_groups();
    const OptimizerConfig& optimizer = config_.optimizer;
    if (optimizer.min_lr > optimizer.lr) {
      broken({"optimizer.min_lr", "optimizer.lr"},
             fmt::format("optimizer.min_lr is {}, but must not exceed optimizer.lr, which is {}",
                         optimizer.min_lr, optimizer.lr));
    }
    if (optimizer.eps < std::numeric_limits<float>::min()) {
      broken(
          {"optimizer.eps"},
          fmt::format("optimizer.eps is {}, which is 0 in fp32; use 1e-37 or more", optimizer.eps));
    }
    if (optimizer.name != "muon" && optimizer.momentum != OptimizerConfig{}.momentum) {
      broken({"optimizer.momentum", "optimizer.name"},
             "optimizer.momentum applies only where optimizer.name is muon; AdamW has "
             "optimizer.betas");
    }
    if (config_.run.fp8_scaling != Fp8Scaling::automatic &&
        config_.run.precision != Precision::fp8) {
      broken({"run.fp8_scaling", "run.precision"},
             "run.fp8_scaling applies only where run.precision is fp8");
    }
    const bool is_wsd = optimizer.lr_schedule == LearningRateSchedule::wsd;
    if (is_wsd != optimizer.decay_steps.has_value()) {
      broken({"optimizer.decay_steps", "optimizer.lr_schedule"},
             is_wsd ? "optimizer.lr_schedule is wsd, which needs optimizer.decay_steps"
                    : "optimizer.decay_steps applies only where optimizer.lr_schedule is wsd; "
                      "remove it, or set it to null");
    }
    if (is_wsd && train.steps && optimizer.decay_steps > train.steps) {
      broken(
          {"optimizer.decay_steps", "train.steps"},
          fmt::format("optimizer.decay_steps is {}, but must not exceed train.steps, which is {}",
                      *optimizer.decay_steps, *train.steps));
    }
  }

  void check_offload_rules() {
    const OffloadConfig& offload = config_.offload;
    for (const auto& [name, tier] : {std::pair("offload.optimizer", offload.optimizer),
                                     {"offload.parameters", offload.parameters},
                                     {"offload.activations", offload.activations}}) {
      if (tier != Offload::nvme || !offload.dir.empty()) continue;
      broken({name, "offload.dir"},
             fmt::format("{} is nvme, which needs offload.dir: a directory on the drive", name));
    }
    for (const auto& [name, share] : {std::pair("offload.device_share", offload.device_share),
                                      {"offload.early_share", offload.early_share}}) {
      if (share == 0 || offload.optimizer != Offload::none) continue;
      broken({name, "offload.optimizer"},
             fmt::format("{} applies only where offload.optimizer is cpu or nvme", name));
    }
    if (offload.early_share > 0 && offload.device_share == 1) {
      broken({"offload.early_share", "offload.device_share"},
             "offload.early_share is a share of the host's updates, and offload.device_share=1 "
             "leaves it none");
    }
  }

  void check_island_rules() {
    const IslandsConfig& islands = config_.islands;
    if (islands.count == 1) {
      for (const SchemaKey& key : schema()) {
        if (!key.name.starts_with("islands.") || is_default(key)) continue;
        broken({key.name, "islands.count"}, key.name + " needs an islands.count above 1");
      }
      return;
    }
    const auto require_below = [&](const char* name, std::int64_t value, const char* other,
                                   std::int64_t limit) {
      if (value < limit) return;
      broken({name, other},
             fmt::format("{} is {}, but must be below {}, which is {}", name, value, other, limit));
    };
    require_below("islands.index", islands.index.value_or(0), "islands.count", islands.count);
    require_below("islands.delay", islands.delay, "islands.every", islands.every);
    if (islands.min_count > islands.count) {
      broken({"islands.min_count", "islands.count"},
             "islands.min_count is above islands.count, so no round could end");
    }
    if (islands.replay == config_.run.dir) {
      broken({"islands.replay"}, "islands.replay is run.dir itself; replay into a new run.dir");
    }
  }

  void check_checkpoint_rules() {
    const CheckpointConfig& checkpoint = config_.checkpoint;
    if (checkpoint.load_only && !checkpoint.load) {
      broken({"checkpoint.load_only"}, "checkpoint.load_only needs checkpoint.load");
    }
    if (checkpoint.every.is_set()) return;
    for (const char* name : {"checkpoint.keep_every", "checkpoint.local", "checkpoint.memory"}) {
      if (!has(name)) continue;
      broken({name, "checkpoint.every"},
             fmt::format("{} is set, but checkpoint.every is 0, which saves nothing at all; set "
                         "one of them to null",
                         name));
    }
  }

  const ConfigValue& settings_;
  std::string source_;
  Problems& problems_;
  Config config_;
  std::vector<std::string> unreadable_;
};

}  // namespace

Config load_config(const std::optional<std::string>& path,
                   const std::vector<std::string>& overrides) {
  Problems problems;
  Config config;
  if (const std::optional<ConfigValue> settings = merge_layers(path, overrides, problems)) {
    config = ConfigReader(*settings, path, problems).read();
  }
  problems.refuse_if_any();
  return config;
}

}  // namespace sennit

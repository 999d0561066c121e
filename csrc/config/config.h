#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The run's settings, as plain values. A member's initialiser is its key's default, and an empty
// optional is a key that is `auto` or unset. schema.cpp declares each key's name, limits and help.
namespace sennit {

enum class DeviceKind : std::uint8_t { automatic, cpu, cuda };
enum class Precision : std::uint8_t { automatic, fp32, bf16, fp8 };
enum class Fp8Scaling : std::uint8_t { automatic, tensor, block, mx };
enum class Recompute : std::uint8_t { none, selective, full };
enum class LearningRateSchedule : std::uint8_t { constant, linear, cosine, wsd, inverse_sqrt };

struct RunConfig {
  std::string dir;
  std::int64_t seed = 1;
  DeviceKind device = DeviceKind::automatic;
  Precision precision = Precision::automatic;
  std::optional<int> threads;
  bool deterministic = false;
  double timeout = 600;  ///< seconds
  Fp8Scaling fp8_scaling = Fp8Scaling::automatic;
};

/// The model is built in Python, where each family has its own defaults.
struct ModelConfig {
  std::optional<std::string> family, pretrained, config;
  std::optional<int> layers, hidden, heads, kv_heads, head_dim, ffn, vocab, max_positions;
  std::optional<int> sliding_window, experts, experts_per_token, expert_ffn;
  std::optional<bool> tie_embeddings;
  std::optional<double> dropout, norm_eps, rope_theta, init_std;
  std::optional<std::string> rope_scaling;  ///< a mapping, as JSON
  std::string args = "{}";                  ///< any mapping, as JSON
  std::vector<std::string> freeze;
};

enum class BalanceOver : std::uint8_t { batch, sequence };

/// Python settles what is `auto`, and traces the losses.
struct RouterConfig {
  std::optional<double> balance_loss;
  BalanceOver balance_over = BalanceOver::sequence;
  double z_loss = 0;
  std::optional<double> bias_rate;
};

/// Python adds the adapters, where there is a `rank` or an `adapter`.
struct LoraConfig {
  std::optional<int> rank;
  std::optional<double> alpha, dropout;
  std::optional<std::vector<std::string>> targets;
  bool dora = false;
  std::optional<std::string> adapter;
  std::vector<std::string> modules_to_save;
  bool save_base = false;
};

/// Python traces the losses of both.
struct DpoConfig {
  std::optional<double> beta;
};

struct DistillConfig {
  std::optional<std::string> teacher;
  double temperature = 1, weight = 1;
};

struct SourceConfig {
  std::string path;
  std::optional<double> weight;  ///< set for all of a list, or for none
};

struct ValidationSetConfig {
  std::string name;  ///< empty where there is one set, which has none
  std::vector<SourceConfig> sources;
};

/// Either sets, or a fraction of `data.train`.
struct ValidationConfig {
  std::vector<ValidationSetConfig> sets;
  double fraction = 0;
};

enum class DataFormat : std::uint8_t { tokens, chat, preference };
enum class BareType : std::uint8_t { uint16, uint32 };
enum class Overlong : std::uint8_t { error, truncate, drop };
enum class BadRecords : std::uint8_t { error, skip };

struct DataConfig {
  std::optional<std::vector<SourceConfig>> train;
  std::optional<ValidationConfig> validation;
  std::optional<std::string> tokenizer;
  int seq_len = 0;
  DataFormat format = DataFormat::tokens;
  std::optional<BareType> dtype;
  Overlong overlong = Overlong::error;
  BadRecords bad_records = BadRecords::error;
  std::optional<std::string> cache;
  bool shuffle = true;
  std::optional<bool> document_mask;
  std::vector<std::array<std::int64_t, 2>> skip_steps;  ///< each from a first to a last
  std::vector<std::string> add_tokens;
  std::optional<std::string> chat_template;

  bool masks_documents() const { return document_mask.value_or(format != DataFormat::tokens); }
  bool skips(std::int64_t step) const {
    for (const auto& [first, last] : skip_steps) {
      if (first <= step && step <= last) return true;
    }
    return false;
  }
};

/// The batch of the steps up to `until`, after those of the stage before.
struct BatchStage {
  std::int64_t until = 0;
  int global_batch = 0;
};

struct TrainConfig {
  std::optional<std::int64_t> steps, tokens, stop_at;
  std::optional<double> epochs;
  int global_batch = 0;
  std::optional<int> micro_batch;
  Recompute recompute = Recompute::none;
  std::int64_t eval_every = 1000;
  int eval_batches = 20;
  int max_skipped_steps = 10;
  std::vector<BatchStage> batch_schedule;

  int batch_at(std::int64_t step) const {
    for (const BatchStage& stage : batch_schedule) {
      if (step <= stage.until) return stage.global_batch;
    }
    return global_batch;
  }
};

/// A parameter takes the first group that matches its name.
struct OptimizerGroup {
  std::string match;
  double lr_scale = 1;
  std::optional<double> weight_decay;
  std::optional<std::array<double, 2>> betas = {};
  std::optional<double> eps = {};
};

enum class StateDtype : std::uint8_t { fp32, bf16 };

struct OptimizerConfig {
  std::string name = "adamw";
  double lr = 3e-4;
  std::array<double, 2> betas = {0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip_grad_norm = 1;
  std::int64_t warmup_steps = 0;
  std::optional<double> warmup_ratio;
  LearningRateSchedule lr_schedule = LearningRateSchedule::cosine;
  std::optional<std::int64_t> decay_steps;
  double min_lr = 0;
  std::vector<OptimizerGroup> groups;
  double momentum = 0.95;
  StateDtype state = StateDtype::fp32;
  std::optional<double> qk_clip = {}, ema = {};
};

enum class ReduceDtype : std::uint8_t { automatic, fp32 };
enum class ExpertTransfer : std::uint8_t { automatic, all_gather, all_to_all };

enum class Compression : std::uint8_t { none, int8 };

struct ParallelConfig {
  int tensor = 1;
  bool sequence = true;
  int pipeline = 1;
  int virtual_stages = 1;
  std::string schedule = "1f1b";  ///< a built-in name, or a path that ends in .csv
  std::vector<int> stage_layers;  ///< layers on each stage; empty balances them by cost
  int zero = 1;
  std::optional<int> shard_group;
  std::optional<std::int64_t> window;  ///< bytes of gathered weights, for ZeRO 2 and 3
  ReduceDtype reduce_dtype = ReduceDtype::automatic;
  int context = 1, expert = 1;
  ExpertTransfer expert_transfer = ExpertTransfer::automatic;
  std::optional<bool> overlap, two_level;
  bool keep_in_node = false;
  Compression compress = Compression::none;
};

/// In the order of the tiers.
enum class Offload : std::uint8_t { none, cpu, nvme };

struct OffloadConfig {
  Offload optimizer = Offload::none, parameters = Offload::none, activations = Offload::none;
  std::vector<std::string> dir;
  std::optional<std::int64_t> host_memory;
  double device_share = 0, early_share = 0;
};

/// So many steps or so many seconds, never both. Neither means never.
struct Interval {
  std::int64_t steps = 0;
  double seconds = 0;

  bool is_set() const { return steps > 0 || seconds > 0; }
};

struct LocalLevelConfig {
  std::string dir;
  Interval every = {.steps = 10};
  int replicas = 1;
};

struct MemoryLevelConfig {
  Interval every = {.steps = 1};
};

enum class LoadOnly : std::uint8_t { weights };

struct CheckpointConfig {
  Interval every = {.steps = 1000};
  std::optional<int> keep = 3;  ///< empty keeps all
  std::optional<std::int64_t> keep_every;
  std::optional<LocalLevelConfig> local;
  std::optional<MemoryLevelConfig> memory;
  std::optional<std::string> load;
  std::optional<LoadOnly> load_only;
};

struct LogConfig {
  bool tensorboard = false;
  std::optional<std::string> wandb;
  std::int64_t parameter_norms_every = 0;
  std::vector<std::string> samples;
};

struct DebugConfig {
  bool check_finite = false;
  std::vector<std::int64_t> trace_steps;
  /// A seed: run instructions in a random order that the waits allow, and poison dead buffers.
  std::optional<std::int64_t> shuffle_order;
};

struct IslandsConfig {
  int count = 1;
  std::optional<int> index;
  std::int64_t every = 100, delay = 0;
  double outer_lr = 0.7, outer_momentum = 0.9;
  Compression compress = Compression::none;
  double wait = 600;  ///< seconds
  std::optional<int> min_count;
  std::optional<std::string> replay;

  int least_members() const { return min_count.value_or(count / 2 + 1); }
};

struct Config {
  RunConfig run;
  ModelConfig model;
  RouterConfig router;
  LoraConfig lora;
  DpoConfig dpo;
  DistillConfig distill;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ParallelConfig parallel;
  IslandsConfig islands;
  OffloadConfig offload;
  CheckpointConfig checkpoint;
  LogConfig log;
  DebugConfig debug;

  /// Where this job keeps its checkpoints and metrics: `run.dir`, or an island's own within that.
  std::string job_dir() const {
    return islands.index ? run.dir + "/island-" + std::to_string(*islands.index) : run.dir;
  }
};

}  // namespace sennit

#include "config/schema.h"

#include "config/data_types.h"
#include "config/limits.h"

namespace sennit::config {
namespace {

constexpr Integer up_to(std::int64_t most) { return {1, most}; }

constexpr Integer kCount{1, limits::kCount}, kCountOrZero{0, limits::kCount};
constexpr Integer kLong{1, std::int64_t{1} << 53}, kLongOrZero{0, kLong.max};
constexpr Integer kSeed{0, std::numeric_limits<std::int64_t>::max()};
constexpr Number kPositive{Number::Range::positive}, kNonNegative{Number::Range::non_negative};
constexpr Number kBelowOne{Number::Range::below_one}, kUpToOne{Number::Range::up_to_one};

template <class Section>
void add_section(std::vector<SchemaKey>& keys, const std::string& name, Section Config::*section,
                 const std::vector<Field<Section>>& fields) {
  for (const Field<Section>& field : fields) {
    keys.push_back({name + '.' + field.name, field.takes, field.help,
                    [=](const ConfigValue& value, Config& config, const Site& site) {
                      field.read(value, config.*section, site);
                    },
                    [=](const Config& config) { return field.write(config.*section); }});
  }
}

std::vector<Field<RunConfig>> run_keys() {
  using C = RunConfig;
  return {
      key("dir", &C::dir, Path{},
          "Directory for checkpoints and metrics. Defaults to `runs/<config name>`, and is not "
          "inherited through `extends`."),
      key("seed", &C::seed, kSeed, "Seed for initial weights, dropout and data order."),
      key("device", &C::device, Choice{{"auto", "cpu", "cuda"}},
          "`auto` picks `cuda` if there is an NVIDIA GPU, even one that turns out to be unusable."),
      key("precision", &C::precision, Choice{{"auto", "fp32", "bf16", "fp8"}},
          "`bf16` is mixed precision with fp32 master weights. `fp8` also runs the layers' "
          "matmuls in FP8. `auto` is `bf16` on a GPU and `fp32` on a CPU."),
      key("fp8_scaling", &C::fp8_scaling, Choice{{"auto", "tensor", "block", "mx"}},
          "FP8 scaling recipe: per tensor, per block of 128, or MXFP8. `auto` is `tensor` on "
          "sm_89, `block` on sm_90 and on a CPU, and `mx` on sm_100 and later."),
      key("threads", &C::threads, Optional{Integer{1, 4096}, "auto"},
          "CPU threads per rank. `auto` divides a machine's usable cores among its ranks."),
      key("deterministic", &C::deterministic, Boolean{},
          "Makes GPU runs bitwise reproducible. Attention may be slower or use more memory."),
      key("timeout", &C::timeout, Duration{},
          "If no rank makes progress for this long, the job ends and reports which rank hangs."),
  };
}

std::vector<Field<ModelConfig>> model_keys() {
  using C = ModelConfig;
  const Optional hub{Path{"a hub name or a folder"}};
  return {
      key("family", &C::family, Optional{Path{"a family's name, or file.py:Class"}},
          "Architecture to build from the sizes below. Unset sizes take the family's defaults."),
      key("pretrained", &C::pretrained, hub,
          "Hugging Face model that supplies the architecture, weights and tokenizer. If "
          "`model.family` is your own class, the weights are loaded into it."),
      key("config", &C::config, hub, "Like `pretrained`, but with random weights."),
      key("layers", &C::layers, Optional{up_to(limits::kLayers)}, "Number of transformer layers."),
      key("hidden", &C::hidden, Optional{up_to(limits::kHidden)}, "Hidden size."),
      key("heads", &C::heads, Optional{up_to(limits::kHeads)}, "Number of attention heads."),
      key("kv_heads", &C::kv_heads, Optional{up_to(limits::kHeads)}, "Number of KV heads (GQA)."),
      key("head_dim", &C::head_dim, Optional{up_to(limits::kHeadDim)}, "Size of each head."),
      key("ffn", &C::ffn, Optional{up_to(limits::kFfn)}, "Intermediate size of the MLP."),
      key("experts", &C::experts, Optional{up_to(limits::kExperts)},
          "Number of experts in each MoE layer."),
      key("experts_per_token", &C::experts_per_token, Optional{up_to(limits::kExpertsPerToken)},
          "Number of experts that each token is routed to (top-k)."),
      key("expert_ffn", &C::expert_ffn, Optional{up_to(limits::kFfn)},
          "Intermediate size of each expert."),
      key("vocab", &C::vocab, Optional{up_to(limits::kVocab)}, "Vocabulary size."),
      key("max_positions", &C::max_positions, Optional{up_to(limits::kPositions)},
          "Maximum sequence length. Defaults to `data.seq_len`."),
      key("tie_embeddings", &C::tie_embeddings, Optional{Boolean{}},
          "Ties the output head's weight to the embedding's."),
      key("dropout", &C::dropout, Optional{kBelowOne}, "Dropout probability."),
      key("norm_eps", &C::norm_eps, Optional{kPositive}, "Epsilon of LayerNorm or RMSNorm."),
      key("rope_theta", &C::rope_theta, Optional{kPositive}, "RoPE base frequency."),
      key("rope_scaling", &C::rope_scaling, Optional{Mapping{}},
          "RoPE scaling, as in a config.json: `{rope_type: linear, factor: 4}`."),
      key("sliding_window", &C::sliding_window, Optional{Integer{0, limits::kPositions}},
          "Attention window in tokens, including the current one. 0 is full causal attention."),
      key("init_std", &C::init_std, Optional{kPositive}, "Standard deviation of initial weights."),
      key("args", &C::args, Mapping{},
          "Arguments for your own model class, or a built-in family's less common settings under "
          "their config.json names."),
      key("freeze", &C::freeze, List{Pattern{}}, "Names of parameters to freeze."),
  };
}

std::vector<Field<RouterConfig>> router_keys() {
  using C = RouterConfig;
  return {
      key("balance_loss", &C::balance_loss, Optional{kNonNegative, "auto"},
          "Coefficient of the auxiliary load-balancing loss. `auto` is 0.01, or 0 with "
          "`model.pretrained` or a router that has a bias."),
      key("balance_over", &C::balance_over, Choice{{"batch", "sequence"}},
          "Where that loss measures expert load: over each sequence, or over the previous step's "
          "global batch."),
      key("z_loss", &C::z_loss, kNonNegative,
          "Coefficient of the router z-loss, the squared log-sum-exp of its logits."),
      key("bias_rate", &C::bias_rate, Optional{kUpToOne, "auto"},
          "Update rate of the expert bias in auxiliary-loss-free balancing. `auto` is 0.001, or "
          "0 with `model.pretrained` or LoRA."),
  };
}

std::vector<Field<LoraConfig>> lora_keys() {
  using C = LoraConfig;
  return {
      key("rank", &C::rank, Optional{up_to(limits::kLoraRank)},
          "Turns on LoRA: freezes the model, and trains an adapter of this rank on each target."),
      key("alpha", &C::alpha, Optional{kPositive},
          "Adapters are scaled by `alpha / rank`. Defaults to the rank."),
      key("dropout", &C::dropout, Optional{kBelowOne}, "Dropout on each adapter's input."),
      key("targets", &C::targets, Optional{List{Pattern{}}},
          "Linear layers to adapt, matched by the end of their Sennit or Hugging Face names. "
          "Defaults to all but the output head."),
      key("dora", &C::dora, Boolean{}, "Uses DoRA, which also trains each row's magnitude."),
      key("adapter", &C::adapter, Optional{Path{"a hub name or a folder"}},
          "PEFT adapter to start from. Its settings fill in the `lora` keys that you leave unset."),
      key("modules_to_save", &C::modules_to_save, List{Pattern{}},
          "Modules to train in full alongside the adapters, such as `lm_head`."),
      key("save_base", &C::save_base, Boolean{},
          "Saves the frozen weights in checkpoints, which otherwise refer to `model.pretrained`."),
  };
}

std::vector<Field<DpoConfig>> dpo_keys() {
  return {
      key("beta", &DpoConfig::beta, Optional{kPositive},
          "DPO's beta. Higher values keep the model closer to the reference, which is the model "
          "at step 0. Defaults to 0.1."),
  };
}

std::vector<Field<DistillConfig>> distill_keys() {
  using C = DistillConfig;
  return {
      key("teacher", &C::teacher, Optional{Path{"a hub name or a folder"}},
          "Frozen teacher model. It must have the same vocabulary."),
      key("temperature", &C::temperature, kPositive, "Softmax temperature for both models."),
      key("weight", &C::weight, kUpToOne,
          "The loss is `weight` times the KL divergence plus `1 - weight` times cross-entropy."),
  };
}

std::vector<Field<DataConfig>> data_keys() {
  using C = DataConfig;
  const Sources sources{{{
      key("path", &SourceConfig::path, Path{}),
      key("weight", &SourceConfig::weight, Optional{kPositive}),
  }}};
  return {
      key("train", &C::train, Optional{sources},
          "Training data. Blend weights are fractions of the tokens, and default to the sizes."),
      key("validation", &C::validation, Optional{Validation{sources}},
          "Validation data. Each named set gets its own loss. A fraction holds out the end of "
          "each training source."),
      key("tokenizer", &C::tokenizer,
          Optional{Path{"bytes, a hub name, a folder or a tokenizer.json"}},
          "Tokenizer for data that does not name its own."),
      key("seq_len", &C::seq_len, up_to(limits::kSeqLen), "Sequence length in tokens."),
      key("format", &C::format, Choice{{"tokens", "chat", "preference"}},
          "`tokens` is tokenized text. `chat` is conversations for SFT, with the loss on the "
          "answers only. `preference` is chosen and rejected answers for DPO, one pair per "
          "sample."),
      key("chat_template", &C::chat_template, Optional{PathOrTemplate{}},
          "Replaces the tokenizer's chat template, in training and in exports."),
      key("add_tokens", &C::add_tokens, List{Text{}},
          "Tokens to add to the vocabulary. Their rows in the embedding and the output head "
          "start at the mean of the other rows."),
      key("dtype", &C::dtype, Optional{Choice{{"uint16", "uint32"}}},
          "Token type of raw files with no index or header, such as nanoGPT's."),
      key("overlong", &C::overlong, Choice{{"error", "truncate", "drop"}},
          "What to do with a conversation that is too long for `seq_len`."),
      key("bad_records", &C::bad_records, Choice{{"error", "skip"}},
          "What to do with a malformed conversation. Skipped ones are counted and reported."),
      key("cache", &C::cache, Optional{Path{}, "auto"},
          "Directory that caches tokenized conversations. All hosts must share it."),
      key("shuffle", &C::shuffle, Boolean{}, "Shuffles the samples, differently in each epoch."),
      key("document_mask", &C::document_mask, Optional{Boolean{}, "auto"},
          "Masks attention between documents, and resets positions at each one. `auto` is false "
          "for `tokens` and true for the other formats."),
      key("skip_steps", &C::skip_steps, List{List<Integer>{kLong, "[first, last]"}, "a list"},
          "Ranges of steps to skip, with no update. All other steps get the same data as before."),
  };
}

std::vector<Field<TrainConfig>> train_keys() {
  using C = TrainConfig;
  const Record<BatchStage> stage{
      {
          key("until", &BatchStage::until, kLong),
          key("global_batch", &BatchStage::global_batch, up_to(limits::kBatch)),
      },
      2};
  return {
      key("steps", &C::steps, Optional{kLong}, "Training length in optimizer steps."),
      key("tokens", &C::tokens, Optional{kLong}, "Training length in tokens."),
      key("epochs", &C::epochs, Optional{kPositive}, "Training length in epochs."),
      key("global_batch", &C::global_batch, up_to(limits::kBatch),
          "Global batch size, in sequences."),
      key("batch_schedule", &C::batch_schedule, List{stage},
          "Batch size ramp-up. Each entry sets a smaller batch up to step `until`, and the steps "
          "after the last entry use `train.global_batch`."),
      key("micro_batch", &C::micro_batch, Optional{up_to(limits::kBatch), "auto"},
          "Micro-batch size, in sequences. It must divide each data-parallel rank's batch. On a "
          "GPU without `run.deterministic`, `auto` is the largest that fits, up to 32,768 "
          "tokens."),
      key("recompute", &C::recompute, Choice{{"none", "selective", "full"}},
          "Activation checkpointing. `selective` recomputes cheap ops, and `full` every layer."),
      key("eval_every", &C::eval_every, kLongOrZero, "Steps between validations. 0 disables them."),
      key("eval_batches", &C::eval_batches, kCount, "Global batches per validation."),
      key("max_skipped_steps", &C::max_skipped_steps, kCountOrZero,
          "The run fails if more steps than this in a row are skipped for non-finite gradients."),
      key("stop_at", &C::stop_at, Optional{kLong},
          "Saves and exits after this step, without changing the learning rate schedule."),
  };
}

std::vector<Field<OptimizerConfig>> optimizer_keys() {
  using C = OptimizerConfig;
  const Record<OptimizerGroup> group{{
      key("match", &OptimizerGroup::match, Pattern{}),
      key("lr_scale", &OptimizerGroup::lr_scale, kNonNegative),
      key("weight_decay", &OptimizerGroup::weight_decay, Optional{kNonNegative}),
      key("betas", &OptimizerGroup::betas, Optional{List{kBelowOne, "a list of two"}}),
      key("eps", &OptimizerGroup::eps, Optional{kPositive}),
  }};
  return {
      key("name", &C::name, Choice{{"adamw", "muon"}},
          "`muon` uses Muon for the layers' weight matrices, and AdamW for everything else."),
      key("lr", &C::lr, kNonNegative, "Peak learning rate."),
      key("betas", &C::betas, List{kBelowOne, "a list of two"}, "AdamW's beta1 and beta2."),
      key("momentum", &C::momentum, kBelowOne, "Muon's Nesterov momentum."),
      key("state", &C::state, Choice{{"fp32", "bf16"}},
          "Dtype of the optimizer's moments. `bf16` rounds stochastically. Master weights stay "
          "fp32."),
      key("eps", &C::eps, kPositive, "AdamW's epsilon."),
      key("weight_decay", &C::weight_decay, kNonNegative,
          "Weight decay. It applies to matrices only, and not to the experts' biases."),
      key("clip_grad_norm", &C::clip_grad_norm, kNonNegative,
          "Clips the global gradient norm, by `min(1, limit / (norm + 1e-6))`. 0 disables "
          "clipping."),
      key("qk_clip", &C::qk_clip, Optional{kPositive},
          "QK-clip threshold. After each step, heads whose attention logits exceeded it have "
          "their query and key weights scaled down."),
      key("ema", &C::ema, Optional{kBelowOne},
          "Decay of an exponential moving average of the weights, for validation and export."),
      key("warmup_steps", &C::warmup_steps, kLongOrZero,
          "Steps of linear warm-up. Step `s` uses `lr * s / warmup_steps`."),
      key("warmup_ratio", &C::warmup_ratio, Optional{kUpToOne},
          "Warm-up as a fraction of the run."),
      key("lr_schedule", &C::lr_schedule,
          Choice{{"constant", "linear", "cosine", "wsd", "inverse_sqrt"}},
          "Schedule after the warm-up. `wsd` is constant until the last `decay_steps`. "
          "`inverse_sqrt` is `lr * sqrt(warm-up steps / step)`, with a floor of `min_lr`."),
      key("decay_steps", &C::decay_steps, Optional{kLong}, "Number of steps in `wsd`'s decay."),
      key("min_lr", &C::min_lr, kNonNegative, "Learning rate at the end of the decay."),
      key("groups", &C::groups, List{group},
          "Overrides by parameter name. The first matching group wins."),
  };
}

std::vector<Field<ParallelConfig>> parallel_keys() {
  using C = ParallelConfig;
  const Choice schedules{
      {"gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble", "zero-bubble-v"}};
  return {
      key("tensor", &C::tensor, up_to(limits::kRanks), "Tensor-parallel size."),
      key("sequence", &C::sequence, Boolean{}, "Uses sequence parallelism if `tensor` is above 1."),
      key("pipeline", &C::pipeline, up_to(limits::kStages),
          "Pipeline-parallel size. Data parallelism takes `ranks / (tensor * pipeline * "
          "context)`."),
      key("context", &C::context, up_to(limits::kRanks), "Context-parallel size."),
      key("expert", &C::expert, up_to(limits::kRanks),
          "Expert-parallel size. It reuses existing ranks, and must divide `ranks / pipeline`."),
      key("expert_transfer", &C::expert_transfer, Choice{{"auto", "all-gather", "all-to-all"}},
          "Token dispatcher. `auto` is `all-gather` within a node, and `all-to-all` across nodes."),
      key("virtual_stages", &C::virtual_stages, up_to(limits::kStages),
          "Virtual pipeline stages per rank."),
      key("schedule", &C::schedule, ChoiceOrFile{schedules, ".csv"}, "Pipeline schedule."),
      key("stage_layers", &C::stage_layers, List{Integer{0, limits::kLayers}},
          "Number of layers in each pipeline stage. If empty, stages are balanced by cost."),
      key("zero", &C::zero, Integer{0, 3},
          "ZeRO stage. 0 is DDP, 1 shards optimizer state, 2 also gradients, 3 also weights "
          "(FSDP)."),
      key("shard_group", &C::shard_group, Optional{up_to(limits::kRanks)},
          "Hybrid sharding (HSDP). Shards within groups of this many data-parallel ranks, "
          "together with their context-parallel ranks, and replicates across the groups."),
      key("window", &C::window, Optional{Size{}, "auto"},
          "Device memory for weights that are all-gathered or fetched from offload. Gradients "
          "get a buffer with the same number of elements."),
      key("reduce_dtype", &C::reduce_dtype, Choice{{"auto", "fp32"}},
          "Dtype in which GPUs reduce bf16 tensors. `auto` is bf16, and `fp32` doubles the "
          "traffic."),
      key("overlap", &C::overlap, Optional{Boolean{}, "auto"},
          "Overlaps tensor- and expert-parallel communication with matmuls, by splitting both."),
      key("two_level", &C::two_level, Optional{Boolean{}, "auto"},
          "Makes gradient reductions and weight all-gathers hierarchical: within and across "
          "nodes."),
      key("keep_in_node", &C::keep_in_node, Boolean{},
          "With ZeRO-3, all-gathers weights across nodes only once a step, and keeps a copy "
          "sharded within each node (ZeRO++'s hpZ)."),
      key("compress", &C::compress, Choice{{"none", "int8"}},
          "`int8` quantises gradients and ZeRO-3's weights between nodes, which changes the "
          "results."),
  };
}

std::vector<Field<IslandsConfig>> islands_keys() {
  using C = IslandsConfig;
  constexpr std::int64_t kMost = 1024;
  return {
      key("count", &C::count, up_to(kMost),
          "Number of DiLoCo replicas (islands). Each is a separate job, and they synchronise "
          "through `run.dir`. Results differ from those of one large job."),
      key("index", &C::index, Optional{Integer{0, kMost - 1}},
          "This job's island. If unset, `sennit train` and `sennit submit` launch all of them."),
      key("every", &C::every, kCount, "Inner steps per round, between two outer steps."),
      key("outer_lr", &C::outer_lr, kPositive, "Learning rate of the outer optimizer."),
      key("outer_momentum", &C::outer_momentum, kBelowOne,
          "Nesterov momentum of the outer optimizer."),
      key("compress", &C::compress, Choice{{"none", "int8"}},
          "`int8` quantises the outer gradients."),
      key("delay", &C::delay, kCountOrZero, "Steps to keep training while a round is exchanged."),
      key("wait", &C::wait, Duration{},
          "How long to wait for the other islands once `min_count` have finished a round."),
      key("min_count", &C::min_count, Optional{up_to(kMost)},
          "Fewest islands that can complete a round. Defaults to a majority."),
      key("replay", &C::replay, Optional{Path{"a run directory"}},
          "Reproduces that run bit for bit, by giving each round the same islands."),
  };
}

std::vector<Field<OffloadConfig>> offload_keys() {
  using C = OffloadConfig;
  const Choice tier{{"none", "cpu", "nvme"}};
  return {
      key("optimizer", &C::optimizer, tier,
          "Offloads master weights and optimizer state. Gradients and the update move to the CPU."),
      key("parameters", &C::parameters, tier,
          "Offloads the weights. The device holds two layers at a time."),
      key("activations", &C::activations, tier, "Offloads activations until the backward pass."),
      key("dir", &C::dir, OneOrList<Path>{}, "Directory for NVMe swap files. A list stripes them."),
      key("host_memory", &C::host_memory, Optional{Size{}, "auto"},
          "Limit on each rank's resident host memory. In a CPU run it includes device memory."),
      key("device_share", &C::device_share, kUpToOne,
          "Fraction of an offloaded optimizer's update that runs on the device."),
      key("early_share", &C::early_share, kUpToOne,
          "Fraction of the CPU's update that runs speculatively during the backward pass. It "
          "needs a second copy of that state, and is redone if the step is clipped or skipped."),
  };
}

std::vector<Field<CheckpointConfig>> checkpoint_keys() {
  using C = CheckpointConfig;
  const Record<LocalLevelConfig> local{{
      key("dir", &LocalLevelConfig::dir, Path{}),
      key("every", &LocalLevelConfig::every, StepsOrDuration{}),
      key("replicas", &LocalLevelConfig::replicas, kCountOrZero),
  }};
  const Record<MemoryLevelConfig> memory{{
      key("every", &MemoryLevelConfig::every, StepsOrDuration{}),
  }};
  return {
      key("every", &C::every, StepsOrDuration{},
          "How often to save to `run.dir`. A run also saves when it ends or is stopped. 0 "
          "disables all saving."),
      key("keep", &C::keep, Optional{kCount, "all"}, "Number of recent checkpoints to keep."),
      key("keep_every", &C::keep_every, Optional{kLong},
          "Also saves at multiples of this step, and never deletes those checkpoints."),
      key("local", &C::local, Optional{local},
          "Also saves to each node's local disk, by default every 10 steps and with 1 replica on "
          "another node. `{node}` in `dir` expands to the node's name."),
      key("memory", &C::memory, Optional{memory}, "Also saves to each node's shared memory."),
      key("load", &C::load, Optional{Path{"a run directory, or DIR@STEP"}},
          "Checkpoint to start from if `run.dir` has none of its own. It is never modified."),
      key("load_only", &C::load_only, Optional{Choice{{"weights"}}},
          "Loads only the weights from `load`, and starts at step 1 with a fresh optimizer."),
  };
}

std::vector<Field<LogConfig>> log_keys() {
  return {
      key("tensorboard", &LogConfig::tensorboard, Boolean{},
          "Also writes metrics for TensorBoard."),
      key("wandb", &LogConfig::wandb, Optional{Path{"a project's name"}},
          "Also logs metrics to this Weights & Biases project."),
      key("parameter_norms_every", &LogConfig::parameter_norms_every, kLongOrZero,
          "Steps between logs of per-parameter weight and gradient norms. 0 disables them."),
      key("samples", &LogConfig::samples, List{Text{"a prompt"}},
          "Prompts whose greedy completions are printed at each validation."),
  };
}

std::vector<Field<DebugConfig>> debug_keys() {
  return {
      key("check_finite", &DebugConfig::check_finite, Boolean{},
          "Checks every kernel's output, and fails at the first NaN or infinity."),
      key("trace_steps", &DebugConfig::trace_steps, List{kLong},
          "Steps to profile, for Perfetto and `sennit report`."),
      key("shuffle_order", &DebugConfig::shuffle_order, Optional{kSeed},
          "Seed for a race check, which runs instructions in a random valid order and fills dead "
          "buffers with NaN. Results must not change."),
  };
}

}  // namespace

const std::vector<SchemaKey>& schema() {
  static const std::vector<SchemaKey> kKeys = [] {
    std::vector<SchemaKey> keys;
    add_section(keys, "run", &Config::run, run_keys());
    add_section(keys, "model", &Config::model, model_keys());
    add_section(keys, "router", &Config::router, router_keys());
    add_section(keys, "lora", &Config::lora, lora_keys());
    add_section(keys, "dpo", &Config::dpo, dpo_keys());
    add_section(keys, "distill", &Config::distill, distill_keys());
    add_section(keys, "data", &Config::data, data_keys());
    add_section(keys, "train", &Config::train, train_keys());
    add_section(keys, "optimizer", &Config::optimizer, optimizer_keys());
    add_section(keys, "parallel", &Config::parallel, parallel_keys());
    add_section(keys, "islands", &Config::islands, islands_keys());
    add_section(keys, "offload", &Config::offload, offload_keys());
    add_section(keys, "checkpoint", &Config::checkpoint, checkpoint_keys());
    add_section(keys, "log", &Config::log, log_keys());
    add_section(keys, "debug", &Config::debug, debug_keys());
    return keys;
  }();
  return kKeys;
}

const std::vector<std::vector<std::string>>& rivals() {
  static const std::vector<std::vector<std::string>> kRivals = {
      {"model.family", "model.pretrained", "model.config"},
      {"train.steps", "train.tokens", "train.epochs"},
      {"optimizer.warmup_steps", "optimizer.warmup_ratio"},
  };
  return kRivals;
}

}  // namespace sennit::config

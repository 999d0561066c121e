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
          "Holds the checkpoints and metrics. `runs/<config's name>` unless set; never inherited."),
      key("seed", &C::seed, kSeed, "Decides initial weights, dropout masks and sample order."),
      key("device", &C::device, Choice{{"auto", "cpu", "cuda"}},
          "`auto` is `cuda` where there is an NVIDIA GPU, even one that cannot be used."),
      key("precision", &C::precision, Choice{{"auto", "fp32", "bf16", "fp8"}},
          "`bf16` keeps fp32 master weights. `fp8` is `bf16` with the layers' matmuls in FP8. "
          "`auto` is `bf16` on a GPU and `fp32` on a CPU."),
      key("fp8_scaling", &C::fp8_scaling, Choice{{"auto", "tensor", "block", "mx"}},
          "What shares an FP8 scale. `auto` is `tensor` on sm_89, `block` (of 128) on sm_90 and on "
          "a CPU, and `mx` (MXFP8) from sm_100 on."),
      key("threads", &C::threads, Optional{Integer{1, 4096}, "auto"},
          "For each rank. `auto` shares the usable cores among a machine's ranks."),
      key("deterministic", &C::deterministic, Boolean{},
          "The same bits in every run on a GPU too. Attention may then be slower, or take more "
          "memory."),
      key("timeout", &C::timeout, Duration{},
          "After so long without progress on any rank, the job ends and says which rank hangs."),
  };
}

std::vector<Field<ModelConfig>> model_keys() {
  using C = ModelConfig;
  const Optional hub{Path{"a hub name or a folder"}};
  return {
      key("family", &C::family, Optional{Path{"a family's name, or file.py:Class"}},
          "Builds a model of the shape below. Each family has its usual defaults."),
      key("pretrained", &C::pretrained, hub,
          "Takes family, shape, weights and tokenizer from a Hugging Face model. Beside a "
          "`model.family` of your own, its weights are loaded into that."),
      key("config", &C::config, hub, "The same, without the weights."),
      key("layers", &C::layers, Optional{up_to(limits::kLayers)}, "Transformer layers."),
      key("hidden", &C::hidden, Optional{up_to(limits::kHidden)}, "Width of the residual stream."),
      key("heads", &C::heads, Optional{up_to(limits::kHeads)}, "Query heads."),
      key("kv_heads", &C::kv_heads, Optional{up_to(limits::kHeads)}, "Key and value heads."),
      key("head_dim", &C::head_dim, Optional{up_to(limits::kHeadDim)}, "Width of a head."),
      key("ffn", &C::ffn, Optional{up_to(limits::kFfn)},
          "Inner width of the feed-forward network."),
      key("experts", &C::experts, Optional{up_to(limits::kExperts)},
          "Experts in each sparse layer of a mixture of experts (MoE)."),
      key("experts_per_token", &C::experts_per_token, Optional{up_to(limits::kExpertsPerToken)},
          "How many of them each token chooses."),
      key("expert_ffn", &C::expert_ffn, Optional{up_to(limits::kFfn)}, "Inner width of an expert."),
      key("vocab", &C::vocab, Optional{up_to(limits::kVocab)}, "Rows of the embedding."),
      key("max_positions", &C::max_positions, Optional{up_to(limits::kPositions)},
          "The longest sequence. `data.seq_len` unless set."),
      key("tie_embeddings", &C::tie_embeddings, Optional{Boolean{}},
          "Whether the head shares the embedding's weight."),
      key("dropout", &C::dropout, Optional{kBelowOne}, "The share of activations dropped."),
      key("norm_eps", &C::norm_eps, Optional{kPositive}, "Added to the variance in each norm."),
      key("rope_theta", &C::rope_theta, Optional{kPositive}, "Base of the rotary frequencies."),
      key("rope_scaling", &C::rope_scaling, Optional{Mapping{}},
          "Stretches them, as in a config.json: `{rope_type: linear, factor: 4}`."),
      key("sliding_window", &C::sliding_window, Optional{Integer{0, limits::kPositions}},
          "The tokens that each token sees, itself included. 0 is all before it."),
      key("init_std", &C::init_std, Optional{kPositive}, "Standard deviation of initial weights."),
      key("args", &C::args, Mapping{},
          "Passed to a model of one's own. For a built-in family, its rarer settings, spelled as "
          "in its config.json."),
      key("freeze", &C::freeze, List{Pattern{}}, "Parameters that are not trained."),
  };
}

std::vector<Field<RouterConfig>> router_keys() {
  using C = RouterConfig;
  return {
      key("balance_loss", &C::balance_loss, Optional{kNonNegative, "auto"},
          "The weight of the loss that evens out the experts' load. `auto` is 0.01, but 0 for "
          "`model.pretrained` and for a router with a bias."),
      key("balance_over", &C::balance_over, Choice{{"batch", "sequence"}},
          "Where that loss takes the experts' shares from: each token's own sequence, or the whole "
          "batch of the step before."),
      key("z_loss", &C::z_loss, kNonNegative,
          "The weight of the squared log-sum-exp of each router's logits."),
      key("bias_rate", &C::bias_rate, Optional{kUpToOne, "auto"},
          "How far each step moves a router's bias towards an even load. `auto` is 0.001, but 0 "
          "for `model.pretrained` and under LoRA."),
  };
}

std::vector<Field<LoraConfig>> lora_keys() {
  using C = LoraConfig;
  return {
      key("rank", &C::rank, Optional{up_to(limits::kLoraRank)},
          "Freezes the model, and trains an update of this rank to each target."),
      key("alpha", &C::alpha, Optional{kPositive},
          "An update is scaled by `alpha / rank`. The rank unless set."),
      key("dropout", &C::dropout, Optional{kBelowOne}, "The share of an update's input dropped."),
      key("targets", &C::targets, Optional{List{Pattern{}}},
          "Linear layers, by the ends of our names or Hugging Face's. All but the head unless "
          "set."),
      key("dora", &C::dora, Boolean{}, "Also trains the length of each row of a target (DoRA)."),
      key("adapter", &C::adapter, Optional{Path{"a hub name or a folder"}},
          "Starts from this PEFT adapter, whose settings are those of the keys that are not set."),
      key("modules_to_save", &C::modules_to_save, List{Pattern{}},
          "Modules that are trained whole beside the adapters, such as `lm_head`."),
      key("save_base", &C::save_base, Boolean{},
          "Copies the frozen weights into each checkpoint, which otherwise names "
          "`model.pretrained`."),
  };
}

std::vector<Field<DpoConfig>> dpo_keys() {
  return {
      key("beta", &DpoConfig::beta, Optional{kPositive},
          "Scales the rewards. A higher one keeps the model nearer its reference, which is the "
          "model at step 0. 0.1 unless set."),
  };
}

std::vector<Field<DistillConfig>> distill_keys() {
  using C = DistillConfig;
  return {
      key("teacher", &C::teacher, Optional{Path{"a hub name or a folder"}},
          "A frozen model with the same vocabulary, whose predictions this one learns."),
      key("temperature", &C::temperature, kPositive, "Divides both models' logits."),
      key("weight", &C::weight, kUpToOne,
          "The share of the loss that is the KL divergence. The rest is cross-entropy's."),
  };
}

std::vector<Field<DataConfig>> data_keys() {
  using C = DataConfig;
  const Sources sources{{{
      key("path", &SourceConfig::path, Path{}, ""),
      key("weight", &SourceConfig::weight, Optional{kPositive}, ""),
  }}};
  return {
      key("train", &C::train, Optional{sources},
          "What to train on. Weights are shares of the tokens; without them, sizes decide."),
      key("validation", &C::validation, Optional{Validation{sources}},
          "What to measure the validation loss on. Named sets are reported apart. A fraction is "
          "taken from the end of each source of `train`."),
      key("tokenizer", &C::tokenizer,
          Optional{Path{"bytes, a hub name, a folder or a tokenizer.json"}},
          "For data that does not name its own."),
      key("seq_len", &C::seq_len, up_to(limits::kSeqLen), "Tokens in a sample."),
      key("format", &C::format, Choice{{"tokens", "chat", "preference"}},
          "`chat` is records of conversations, of which only the answers count. `preference` is "
          "records of a chosen and a rejected answer, a pair to a sample."),
      key("chat_template", &C::chat_template, Optional{PathOrTemplate{}},
          "Stands in for the tokenizer's own, in exports too."),
      key("add_tokens", &C::add_tokens, List{Text{}},
          "New tokens. The embedding and the head get rows for them, which start at the mean of "
          "the others."),
      key("dtype", &C::dtype, Optional{Choice{{"uint16", "uint32"}}},
          "Of token files that have neither an index nor a header, such as nanoGPT's."),
      key("overlong", &C::overlong, Choice{{"error", "truncate", "drop"}},
          "What becomes of a conversation that does not fit a sample."),
      key("bad_records", &C::bad_records, Choice{{"error", "skip"}},
          "What becomes of a conversation that cannot be read. Skipped ones are counted and "
          "named."),
      key("cache", &C::cache, Optional{Path{}, "auto"},
          "The folder in which tokenized conversations are kept. All hosts have to see it."),
      key("shuffle", &C::shuffle, Boolean{}, "Whether each epoch has its own random order."),
      key("document_mask", &C::document_mask, Optional{Boolean{}, "auto"},
          "Whether attention and positions restart at each document. `auto` is false only for "
          "`tokens`."),
      key("skip_steps", &C::skip_steps, List{List<Integer>{kLong, "[first, last]"}, "a list"},
          "Steps that skip their data and change no weight. The others keep their data."),
  };
}

std::vector<Field<TrainConfig>> train_keys() {
  using C = TrainConfig;
  const Record<BatchStage> stage{
      {
          key("until", &BatchStage::until, kLong, ""),
          key("global_batch", &BatchStage::global_batch, up_to(limits::kBatch), ""),
      },
      2};
  return {
      key("steps", &C::steps, Optional{kLong}, "The run's length in optimizer steps."),
      key("tokens", &C::tokens, Optional{kLong}, "The run's length in tokens."),
      key("epochs", &C::epochs, Optional{kPositive}, "The run's length in passes over the data."),
      key("global_batch", &C::global_batch, up_to(limits::kBatch),
          "Samples in a step, over all ranks."),
      key("batch_schedule", &C::batch_schedule, List{stage},
          "Smaller batches for the first steps, each up to its step `until`. The steps after the "
          "last take `train.global_batch`."),
      key("micro_batch", &C::micro_batch, Optional{up_to(limits::kBatch), "auto"},
          "Samples in one forward pass. It divides each replica's share of the batch. On a GPU, "
          "`auto` is the largest that fits, up to 32,768 tokens, unless `run.deterministic` is "
          "set."),
      key("recompute", &C::recompute, Choice{{"none", "selective", "full"}},
          "Which activations are computed again in the backward pass instead of kept."),
      key("eval_every", &C::eval_every, kLongOrZero, "Steps between validations. 0 is never."),
      key("eval_batches", &C::eval_batches, kCount, "Global batches in a validation."),
      key("max_skipped_steps", &C::max_skipped_steps, kCountOrZero,
          "Steps in a row that may be skipped for a non-finite gradient. Then the run fails."),
      key("stop_at", &C::stop_at, Optional{kLong},
          "Save and leave after this step, with the learning rate schedule unchanged."),
  };
}

std::vector<Field<OptimizerConfig>> optimizer_keys() {
  using C = OptimizerConfig;
  const Record<OptimizerGroup> group{{
      key("match", &OptimizerGroup::match, Pattern{}, ""),
      key("lr_scale", &OptimizerGroup::lr_scale, kNonNegative, ""),
      key("weight_decay", &OptimizerGroup::weight_decay, Optional{kNonNegative}, ""),
      key("betas", &OptimizerGroup::betas, Optional{List{kBelowOne, "a list of two"}}, ""),
      key("eps", &OptimizerGroup::eps, Optional{kPositive}, ""),
  }};
  return {
      key("name", &C::name, Choice{{"adamw", "muon"}},
          "The update rule. `muon` takes the layers' matrices, and leaves the rest to AdamW."),
      key("lr", &C::lr, kNonNegative, "The peak learning rate."),
      key("betas", &C::betas, List{kBelowOne, "a list of two"}, "Decay rates of AdamW's moments."),
      key("momentum", &C::momentum, kBelowOne, "Muon's, in Nesterov's form."),
      key("state", &C::state, Choice{{"fp32", "bf16"}},
          "The type of the moments. `bf16` is rounded stochastically. Master weights stay fp32."),
      key("eps", &C::eps, kPositive, "Added to the root of the second moment."),
      key("weight_decay", &C::weight_decay, kNonNegative,
          "Applies to matrices, but not to experts' stacked biases."),
      key("clip_grad_norm", &C::clip_grad_norm, kNonNegative,
          "Gradients are scaled by `min(1, this / (norm + 1e-6))`. 0 turns it off."),
      key("qk_clip", &C::qk_clip, Optional{kPositive},
          "After each step, shrinks the query and key weights of heads whose attention logits "
          "passed this."),
      key("ema", &C::ema, Optional{kBelowOne},
          "Keeps a moving average of the weights, with this decay, for validation and export."),
      key("warmup_steps", &C::warmup_steps, kLongOrZero,
          "Step `s` up to this one runs at `lr * s / warmup_steps`."),
      key("warmup_ratio", &C::warmup_ratio, Optional{kUpToOne},
          "The warm-up as a share of the run."),
      key("lr_schedule", &C::lr_schedule,
          Choice{{"constant", "linear", "cosine", "wsd", "inverse_sqrt"}},
          "The learning rate after the warm-up. `wsd` holds it until the last `decay_steps`. "
          "`inverse_sqrt` is `lr * sqrt(warm-up / step)`, and at least `min_lr`."),
      key("decay_steps", &C::decay_steps, Optional{kLong}, "The length of `wsd`'s decay."),
      key("min_lr", &C::min_lr, kNonNegative, "The learning rate at which the decay ends."),
      key("groups", &C::groups, List{group},
          "A parameter takes the first group whose pattern matches its name."),
  };
}

std::vector<Field<ParallelConfig>> parallel_keys() {
  using C = ParallelConfig;
  const Choice schedules{
      {"gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble", "zero-bubble-v"}};
  return {
      key("tensor", &C::tensor, up_to(limits::kRanks), "Ranks that split each layer's weights."),
      key("sequence", &C::sequence, Boolean{}, "Sequence parallelism, where `tensor` is above 1."),
      key("pipeline", &C::pipeline, up_to(limits::kStages),
          "Ranks that split the layers. The data-parallel size is `ranks / (tensor * pipeline * "
          "context)`."),
      key("context", &C::context, up_to(limits::kRanks), "Ranks that share each sequence."),
      key("expert", &C::expert, up_to(limits::kRanks),
          "Ranks that share out the experts. It adds none, and divides `ranks / pipeline`."),
      key("expert_transfer", &C::expert_transfer, Choice{{"auto", "all-gather", "all-to-all"}},
          "How tokens reach those ranks. `auto` is `all-gather` within a node, and `all-to-all` "
          "beyond one."),
      key("virtual_stages", &C::virtual_stages, up_to(limits::kStages),
          "Stages on each pipeline rank."),
      key("schedule", &C::schedule, ChoiceOrFile{schedules, ".csv"},
          "The order of each pipeline rank's work."),
      key("stage_layers", &C::stage_layers, List{Integer{0, limits::kLayers}},
          "Layers on each stage. Empty balances the stages by cost."),
      key("zero", &C::zero, Integer{0, 3},
          "What the replicas shard: 1 the optimizer state, 2 gradients too, 3 weights too."),
      key("shard_group", &C::shard_group, Optional{up_to(limits::kRanks)},
          "Shard over this many data ranks with their context ranks, and replicate across the "
          "groups."),
      key("window", &C::window, Optional{Size{}, "auto"},
          "Memory for weights that are gathered or fetched. Gradients get as many elements."),
      key("reduce_dtype", &C::reduce_dtype, Choice{{"auto", "fp32"}},
          "How GPUs sum bf16 tensors: `auto` in bf16, and `fp32` at twice the traffic."),
      key("overlap", &C::overlap, Optional{Boolean{}, "auto"},
          "Cut tensor and expert collectives into pieces, which travel beside the matmuls."),
      key("two_level", &C::two_level, Optional{Boolean{}, "auto"},
          "Sum gradients and gather weights in two levels, within nodes and across them."),
      key("keep_in_node", &C::keep_in_node, Boolean{},
          "Under ZeRO-3, gather weights across nodes only once a step, and keep them sharded "
          "within each node (hpZ)."),
      key("compress", &C::compress, Choice{{"none", "int8"}},
          "How gradients, and ZeRO-3's weights, cross between nodes. `int8` changes the numbers."),
  };
}

std::vector<Field<IslandsConfig>> islands_keys() {
  using C = IslandsConfig;
  constexpr std::int64_t kMost = 1024;
  return {
      key("count", &C::count, up_to(kMost),
          "Replicas that are jobs of their own, and meet in `run.dir` (DiLoCo). It changes the "
          "numbers."),
      key("index", &C::index, Optional{Integer{0, kMost - 1}},
          "This job's. Without it, `sennit train` and `sennit submit` start all the islands."),
      key("every", &C::every, kCount, "Steps in a round."),
      key("outer_lr", &C::outer_lr, kPositive, "Of the step that the shared weights take."),
      key("outer_momentum", &C::outer_momentum, kBelowOne, "Nesterov's, in that step."),
      key("compress", &C::compress, Choice{{"none", "int8"}}, "How a change is sent."),
      key("delay", &C::delay, kCountOrZero, "Steps that train on beside each exchange."),
      key("wait", &C::wait, Duration{},
          "For the others, once `min_count` islands have finished a round."),
      key("min_count", &C::min_count, Optional{up_to(kMost)},
          "No round ends with fewer members. A majority unless set."),
      key("replay", &C::replay, Optional{Path{"a run directory"}},
          "Each round gets the members that it had in that run, and so the same bits."),
  };
}

std::vector<Field<OffloadConfig>> offload_keys() {
  using C = OffloadConfig;
  const Choice tier{{"none", "cpu", "nvme"}};
  return {
      key("optimizer", &C::optimizer, tier,
          "Where master weights and moments lie. Gradients and updates then leave the device too."),
      key("parameters", &C::parameters, tier,
          "Where the weights lie. The device then holds two blocks of them at a time."),
      key("activations", &C::activations, tier, "Where activations wait for the backward pass."),
      key("dir", &C::dir, OneOrList<Path>{}, "For swap files. A list stripes them over drives."),
      key("host_memory", &C::host_memory, Optional{Size{}, "auto"},
          "A cap on each rank's resident memory. On the CPU it covers the device's arena too."),
      key("device_share", &C::device_share, kUpToOne,
          "The share of an offloaded optimizer's updates that the device computes."),
      key("early_share", &C::early_share, kUpToOne,
          "The share of the host's updates that start during the backward pass, before the norm is "
          "known. They keep a second copy, and are redone if the step is clipped or skipped."),
  };
}

std::vector<Field<CheckpointConfig>> checkpoint_keys() {
  using C = CheckpointConfig;
  const Record<LocalLevelConfig> local{{
      key("dir", &LocalLevelConfig::dir, Path{}, ""),
      key("every", &LocalLevelConfig::every, StepsOrDuration{}, ""),
      key("replicas", &LocalLevelConfig::replicas, kCountOrZero, ""),
  }};
  const Record<MemoryLevelConfig> memory{{
      key("every", &MemoryLevelConfig::every, StepsOrDuration{}, ""),
  }};
  return {
      key("every", &C::every, StepsOrDuration{},
          "How often to save to `run.dir`, besides at the end or a stop. 0 saves nothing at all."),
      key("keep", &C::keep, Optional{kCount, "all"}, "How many of the newest to keep."),
      key("keep_every", &C::keep_every, Optional{kLong},
          "Multiples of this step are saved as milestones, which are never removed."),
      key("local", &C::local, Optional{local},
          "Also save to each node's own disk (every 10 steps), with copies on other nodes (1). "
          "`{node}` in `dir` is the node's name."),
      key("memory", &C::memory, Optional{memory}, "Also save to each node's shared memory."),
      key("load", &C::load, Optional{Path{"a run directory, or DIR@STEP"}},
          "Start from this checkpoint, which is only read, while `run.dir` has none of its own."),
      key("load_only", &C::load_only, Optional{Choice{{"weights"}}},
          "Take only the weights from `load`, and start at step 1 with a new optimizer."),
  };
}

std::vector<Field<LogConfig>> log_keys() {
  return {
      key("tensorboard", &LogConfig::tensorboard, Boolean{},
          "Also write the metrics as TensorBoard events."),
      key("wandb", &LogConfig::wandb, Optional{Path{"a project's name"}},
          "Also send the metrics to Weights & Biases."),
      key("parameter_norms_every", &LogConfig::parameter_norms_every, kLongOrZero,
          "Steps between logs of each parameter's norm. 0 is never."),
      key("samples", &LogConfig::samples, List{Text{"a prompt"}},
          "At each validation, the model's greedy completions of these are printed."),
  };
}

std::vector<Field<DebugConfig>> debug_keys() {
  return {
      key("check_finite", &DebugConfig::check_finite, Boolean{},
          "Checks the output of every kernel, and fails at the first that is not finite."),
      key("trace_steps", &DebugConfig::trace_steps, List{kLong},
          "Steps whose instructions are timed, for Perfetto and `sennit report`."),
      key("shuffle_order", &DebugConfig::shuffle_order, Optional{kSeed},
          "A seed. Runs instructions in a random order that their waits allow, and poisons dead "
          "buffers. Results must not change."),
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

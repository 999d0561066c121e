#include "fixture.h"

using namespace sennit;

TEST_CASE_METHOD(Configs, "keys that are not set have their defaults") {
  const Config config = load(kLeast);
  CHECK(config.run.dir == "runs/run");
  CHECK(config.data.seq_len == 16);
  CHECK(config.train.steps == 10);
  CHECK(config.optimizer.lr == 3e-4);
  CHECK(config.checkpoint.keep == 3);
  CHECK(!config.train.micro_batch);
  CHECK(!config.model.family);
}

TEST_CASE("overrides alone make a config") {
  const Config config = load_config({}, {"data.seq_len=4", "train={epochs: 1.5, global_batch: 2}"});
  CHECK(config.train.epochs == 1.5);
  CHECK(config.run.dir == "runs/default");
}

TEST_CASE_METHOD(Configs, "every spelling of a number gives the same value") {
  for (const std::string text : {"1e-4", "1.0e-4", "0.0001", "1E-04", ".0001", "+1e-4", "'1e-4'"}) {
    CHECK(load(kLeast + "optimizer: {lr: " + text + "}").optimizer.lr == 0.0001);
    CHECK(load(kLeast, {"optimizer.lr=" + text}).optimizer.lr == 0.0001);
  }
  for (const std::string text : {"3000000000", "3e9", "3_000_000_000", "0.3e+10", "3000000000.0"}) {
    CHECK(load(kLeast, {"train.tokens=" + text}).train.tokens == 3'000'000'000);
  }
  CHECK(load(kLeast, {"run.seed=9007199254740993"}).run.seed == 9007199254740993);
  CHECK(load(kLeast, {"run.seed=010"}).run.seed == 10);
}

TEST_CASE_METHOD(Configs, "durations, sizes and words are understood") {
  const auto with = [&](const std::string& text) { return load(kLeast, {text}); };
  CHECK(with("checkpoint.every=30s").checkpoint.every.seconds == 30);
  CHECK(with("checkpoint.every=10 min").checkpoint.every.seconds == 600);
  CHECK(with("checkpoint.every=1.5h").checkpoint.every.seconds == 5400);
  CHECK(with("checkpoint.every=2h").checkpoint.every.steps == 0);
  CHECK(with("checkpoint.every=1e2").checkpoint.every.steps == 100);
  CHECK(with("checkpoint.every=0").checkpoint.every.steps == 0);
  CHECK(with("parallel.window=4GiB").parallel.window == 4'294'967'296);
  CHECK(with("parallel.window=512MB").parallel.window == 512'000'000);
  CHECK(with("parallel.window=4096").parallel.window == 4096);
  CHECK(!with("checkpoint.keep=all").checkpoint.keep);
  CHECK(!with("run.threads=auto").run.threads);
  CHECK(!with("data.shuffle=False").data.shuffle);
  CHECK(with("run.precision=BF16").run.precision == Precision::bf16);
  CHECK(with("train.recompute=full").train.recompute == Recompute::full);
  CHECK(with("parallel.schedule=My/table.csv").parallel.schedule == "My/table.csv");
}

TEST_CASE_METHOD(Configs, "a bad value is refused with its key and its text") {
  const std::pair<std::string, std::string> cases[] = {
      {"optimizer.lr", "fast"},      {"optimizer.lr", "-1"},          {"optimizer.lr", "nan"},
      {"optimizer.lr", "1e999"},     {"optimizer.lr", "0,001"},       {"optimizer.eps", "0"},
      {"model.dropout", "1"},        {"train.global_batch", "0"},     {"train.global_batch", "1.5"},
      {"train.global_batch", "3e9"}, {"train.tokens", "1e30"},        {"train.steps", "auto"},
      {"train.micro_batch", "0"},    {"parallel.zero", "4"},          {"data.shuffle", "2"},
      {"checkpoint.every", "10m"},   {"checkpoint.every", "-5s"},     {"parallel.window", "4G"},
      {"checkpoint.keep", "0"},      {"optimizer.betas", "[0.9]"},    {"run.dir", "[a, b]"},
      {"model.freeze", "embed"},     {"optimizer.warmup_ratio", "2"}, {"model.args", "3"},
  };
  for (const auto& [key, value] : cases) {
    const std::string message = refusal(kLeast, {key + '=' + value});
    const std::string shown = value[0] == '[' ? value : '\'' + value + '\'';
    CHECK(message.starts_with(fmt::format("override '{}={}': {} is {}", key, value, key, shown)));
  }
  CHECK_THAT(refusal(kLeast + "optimizer:\n  lr:\n  eps: 1\n"),
             mentions(":7: optimizer.lr is empty"));
  CHECK_THAT(refusal(kLeast, {"train.stop_at="}), mentions("train.stop_at is empty"));
  CHECK_THAT(refusal(kLeast, {"train.stop_at"}), mentions("key=value"));
  CHECK_THAT(refusal(kLeast, {"optimizer.betas=[0.9, 1]"}), mentions("optimizer.betas[1] is '1'"));
  CHECK_THAT(refusal(kLeast, {"parallel.schedule=zero_bubble"}),
             mentions("nearest is zero-bubble"));
}

TEST_CASE_METHOD(Configs, "a key that does not exist is refused with the nearest that does") {
  const std::pair<std::string, std::string> cases[] = {
      {"optimizer.wieght_decay", "optimizer.weight_decay"},
      {"optimizer.clip_grad", "optimizer.clip_grad_norm"},
      {"train.lr", "optimizer.lr"},
      {"seed", "run.seed"},
      {"train.optimizer", "optimizer"},
      {"optimiser", "optimizer"},
      {"extend", "extends"},
      {"Data.Seq-Len", "data.seq_len"},
  };
  for (const auto& [typed, meant] : cases) {
    CHECK_THAT(refusal(kLeast, {typed + "=1"}),
               mentions(fmt::format("{} is not a key; the nearest is {}", typed, meant)));
  }
  CHECK_THAT(refusal(kLeast, {"optimizer.learning_rate=1"}), mentions("name, lr, betas"));
  CHECK_THAT(refusal(kLeast, {"parallel.xylophone=2"}),
             mentions("parallel.xylophone is not a key; the keys here are "));
  const std::string group = refusal(kLeast, {"optimizer.groups=[{lr_scal: 2}]"});
  CHECK_THAT(group, mentions("the nearest is optimizer.groups[0].lr_scale"));
  CHECK_THAT(group, mentions("optimizer.groups[0].match is required"));
}

TEST_CASE_METHOD(Configs, "all problems come at once, each with its place") {
  const std::string message = refusal(R"(train:
  steps: 10
  steps: 20
  global_batch: many
  micro_batch: 3
optimizer:
  wieght_decay: 0
  eps: 1
optimizer.eps: 2
run: 3
)",
                                      {"parallel.zero=9"});
  CHECK_THAT(message, mentions("7 problems"));
  CHECK_THAT(message, mentions("run.yaml:3: steps is also given at"));
  CHECK_THAT(message, mentions("run.yaml:4: train.global_batch is 'many'"));
  CHECK_THAT(message, mentions("run.yaml:7: optimizer.wieght_decay is not a key"));
  CHECK_THAT(message, mentions("run.yaml:9: optimizer.eps is also given at"));
  CHECK_THAT(message, mentions("run.yaml:10: run is '3', but takes keys"));
  CHECK_THAT(message, mentions("override 'parallel.zero=9'"));
  CHECK_THAT(message, mentions("data.seq_len is required"));
}

TEST_CASE_METHOD(Configs, "the rules between keys hold") {
  CHECK_THAT(refusal(""), mentions("train.global_batch is required"));
  CHECK_THAT(refusal(kLeast, {"train.steps=null"}), mentions("one of train.steps, train.tokens"));
  CHECK_THAT(refusal(kLeast + "  epochs: 2"),
             mentions(":6: train.steps and train.epochs are both"));
  CHECK_THAT(refusal(kLeast + "model: {family: llama, pretrained: x}"), mentions("both set"));
  CHECK_THAT(refusal(kLeast + "optimizer: {warmup_steps: 1, warmup_ratio: 0.1}"), mentions("both"));
  CHECK_THAT(refusal(kLeast, {"train.micro_batch=3"}), mentions("must divide train.global_batch"));
  CHECK_THAT(refusal(kLeast, {"optimizer.min_lr=1"}), mentions("must not exceed optimizer.lr"));
  CHECK_THAT(refusal(kLeast, {"optimizer.eps=1e-60"}), mentions("is 0 in fp32"));
  const std::string wsd = "optimizer.lr_schedule=wsd";
  CHECK_THAT(refusal(kLeast, {wsd}), mentions("needs optimizer.decay_steps"));
  CHECK_THAT(refusal(kLeast, {"optimizer.decay_steps=2"}), mentions("applies only where"));
  CHECK_THAT(refusal(kLeast, {wsd, "optimizer.decay_steps=11"}), mentions("exceed train.steps"));
  CHECK(load(kLeast, {wsd, "optimizer.decay_steps=10"}).optimizer.decay_steps == 10);
}

TEST_CASE_METHOD(Configs, "data is a path or a blend, and validation also names or a fraction") {
  const auto with = [&](const std::string& validation) {
    const Config config =
        load(kLeast, {"data.train=[{path: a, weight: 3}, {path: '7', weight: 1e-3}]",
                      "data.validation=" + validation});
    CHECK(to_json(load(to_yaml(config))) == to_json(config));
    return config.data;
  };
  CHECK(with("v").train->at(1).weight == 0.001);
  CHECK(with("[v, w]").validation->sets.at(0).sources.at(1).path == "w");
  CHECK(with("1e-2").validation->fraction == 0.01);
  CHECK(with("{web: v, code: [w, x], old: null}").validation->sets.at(1).name == "code");
  const std::pair<std::string, std::string> cases[] = {
      {"data.train=[]", "data.train is []"},
      {"data.train={path: a}", "[brackets]"},
      {"data.train=[0.7, a, 0.3, b]", "write each source as"},
      {"data.train=[a, {path: b, weight: 1}]", "weights for some"},
      {"data.train=[{path: a, weight: 0}]", "data.train[0].weight is '0'"},
      {"data.train=[{path: a, wieght: 1}]", "nearest is data.train[0].weight"},
      {"data.validation={path: a, weight: 1}", "[brackets]"},
      {"data.validation={'a b': v}", "a name is"},
      {"data.validation={a: }", "data.validation.a is empty"},
      {"data.validation=5", "below 1"},
      {"data.validation=0.1", "needs data.train"},
  };
  for (const auto& [text, cause] : cases) CHECK_THAT(refusal(kLeast, {text}), mentions(cause));
}

TEST_CASE_METHOD(Configs, "paths expand variables") {
  setenv("SENNIT_TEST_ROOT", "/a b/$c", 1);
  unsetenv("SENNIT_TEST_UNSET");
  CHECK(load(kLeast, {"run.dir=${SENNIT_TEST_ROOT}/x$$"}).run.dir == "/a b/$c/x$");
  CHECK_THAT(refusal(kLeast, {"data.train=${SENNIT_TEST_UNSET}/x"}),
             mentions("SENNIT_TEST_UNSET is not set"));
  CHECK_THAT(refusal(kLeast, {"run.dir=$SENNIT_TEST_ROOT/x"}), mentions("${NAME}"));
  setenv("HOME", "/home/someone", 1);
  CHECK(load(kLeast, {"run.dir=~/x"}).run.dir == "/home/someone/x");
}

TEST_CASE_METHOD(Configs, "a resolved config loads back to the same config") {
  const Config config = load(R"(
run: {dir: 'runs/$$a: "b" #é\', precision: bf16}
model:
  family: my.py:Model
  pretrained: ~
  freeze: ["*embed*", "no", "null"]
  args: {rate: 1e-5, whole: 2.0, n: 1_000, text: "12", on: yes, deep: {a: [true, null, "x\ny"]}}
data: {train: "1e3", seq_len: 16, shuffle: no}
train: {tokens: 1e12, global_batch: 8}
optimizer:
  lr: 0.30000000000000004
  warmup_ratio: 0.01
  groups: [{match: "*norm*", weight_decay: 0}, {match: head, lr_scale: 0.1}]
parallel: {schedule: zero-bubble, stage_layers: [0, 2], window: 1GiB}
checkpoint: {every: 0.5min, keep: all}
)");
  CHECK(config.model.args == R"({"rate": 1.0e-05, "whole": 2.0, "n": 1000, "text": "12", )"
                             R"("on": "yes", "deep": {"a": [true, null, "x\u000ay"]}})");
  const Config again = load_config(write("resolved.yaml", to_yaml(config)), {});
  CHECK(to_json(again) == to_json(config));
  CHECK(again.run.dir == R"(runs/$a: "b" #é\)");
  CHECK(again.optimizer.lr == 0.1 + 0.2);
  CHECK(again.optimizer.groups.at(0).weight_decay == 0);
  CHECK(!again.optimizer.groups.at(1).weight_decay);
  CHECK(again.checkpoint.every.seconds == 30);
  CHECK(!again.checkpoint.keep);
}

TEST_CASE_METHOD(Configs, "JSON has null for what is unset or auto") {
  const std::string json = to_json(load(kLeast));
  CHECK(json.starts_with(R"({"run": {"dir": "runs/run", "seed": 1, "device": null, )"
                         R"("precision": null, "fp8_scaling": null, "threads": null)"));
  CHECK_THAT(json, mentions(R"(}, "model": {"family": null, )"));
  CHECK(to_json(load(json)) == json);
}

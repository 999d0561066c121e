"""LoRA: its mathematics, its layouts, and what it exports."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from harness import NO_MODEL, files, tiny
from outcomes import assert_matches, observe
from reference import Published, assert_gradients, read_safetensors
from sennit import Refusal, Trainer, nn
from sennit.cli import main
from sennit.hf.export import export
from test_authoring import Around, Layer
from test_hugging_face import FOLDER, TARGETS, TOKENS, pretrained, publish
from test_offload import MODES

pytestmark = pytest.mark.usefixtures("workspace")
LORA = {"lora.rank": 3, "lora.alpha": 5, "optimizer.lr": 0.03}


def tuned(*changes):
    """After a few steps, so that no `b` is zero, and saved."""
    trainer = pretrained(LORA, *changes)
    for _ in range(3):
        trainer.step(TOKENS[:, ::-1], TOKENS)
    trainer.save()
    return trainer


def learning(trainer):
    return {name for name, *_ in trainer._run.held("adam_mean")}


def adapted(base, factors, settings):
    """The weights that PEFT would compute with."""
    weights = dict(base.weights)
    for name, a in factors.items():
        if module := re.fullmatch(r"base_model\.model\.(.*)\.lora_A\.weight", name):
            update = factors[name.replace("_A", "_B")] @ a * settings["lora_alpha"] / settings["r"]
            update = update.T if settings["fan_in_fan_out"] else update
            weights[f"{module[1]}.weight"] = weights[f"{module[1]}.weight"] + update
    return weights


def read_adapter():
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    return read_safetensors("adapter/adapter_model.safetensors"), settings


def test_it_starts_as_the_model_and_only_the_adapters_learn():
    weights = publish()
    with pretrained(LORA, {"lora.targets": ["q_proj", "attention.out", "blocks.1.up"]}) as trainer:
        assert trainer.step(TOKENS, TARGETS).loss == pytest.approx(
            Published(FOLDER).loss(TOKENS, TARGETS)
        )
        layers = [f"blocks.{i}.attention.{part}" for i in (0, 1) for part in ("q", "out")]
        expected = {f"{layer}.lora_{half}" for layer in [*layers, "blocks.1.up"] for half in "ab"}
        assert learning(trainer) == {name for name, *_ in trainer._run.held("gradient")} == expected
        assert all(trainer.parameter(name).any() for name in expected)
        assert all(np.array_equal(trainer.parameter(name), weights[name]) for name in weights)


def test_the_gradients_are_those_of_the_sum():
    publish("qwen3")
    with tuned({"lora.targets": ["k", "down"]}) as trainer:
        trainer.step(TOKENS, TARGETS)
        gradients = {
            f"base_model.model.model.layers.1.{theirs}.lora_{half.upper()}.weight": (
                trainer.gradient(f"blocks.1.{ours}.lora_{half}")
            )
            for ours, theirs in [("attention.k", "self_attn.k_proj"), ("down", "mlp.down_proj")]
            for half in "ab"
        }
    export("tuned", Path("adapter"), None, adapter=True)
    base, (factors, settings) = Published(FOLDER), read_adapter()
    assert_gradients(
        lambda moved: base.loss(TOKENS, TARGETS, adapted(base, moved, settings)), factors, gradients
    )


@pytest.mark.parametrize(
    ("family", "targets", "modules"),
    [
        ("llama", ["q_proj", "v"], ["q_proj", "v_proj"]),
        ("qwen2", ["blocks.1.gate"], ["model.layers.1.mlp.gate_proj"]),
        ("gpt2", None, ["c_attn", "c_fc", "c_proj"]),
        ("gpt2", ["k", "v", "c_proj"], ["c_attn", "c_proj"]),
    ],
)
def test_both_exports_compute_what_was_trained(family, targets, modules):
    publish(family)
    with tuned({"lora.targets": targets}) as trainer:
        loss = trainer.step(TOKENS, TARGETS).loss
    base = Published(FOLDER)
    assert base.loss(TOKENS, TARGETS) != pytest.approx(loss, rel=1e-4)

    assert main(["export", "tuned", "-o", "merged"]) == 0
    assert Published("merged").weights.keys() == base.weights.keys()
    assert Published("merged").loss(TOKENS, TARGETS) == pytest.approx(loss)

    assert main(["export", "tuned", "-o", "adapter", "--adapter"]) == 0
    factors, settings = read_adapter()
    assert (settings["target_modules"], settings["base_model_name_or_path"]) == (
        modules,
        "exported",
    )
    assert base.loss(TOKENS, TARGETS, adapted(base, factors, settings)) == pytest.approx(loss)


def test_a_run_resumes_and_samples_with_its_adapters(capsys):
    publish("llama", None, {"model.vocab": 257, "data.tokenizer": "bytes"})
    settings = {"lora.dropout": 0.2, "data.tokenizer": "bytes"}
    with tuned(settings) as trainer:
        losses = [trainer.step(TOKENS, TARGETS).loss for _ in range(2)]
    with pretrained(LORA, settings) as trainer:
        assert [trainer.step(TOKENS, TARGETS).loss for _ in range(2)] == losses
    with pytest.raises(Refusal, match="lora.alpha is 5.0 there, and 6.0 here"):
        pretrained(LORA, {"lora.alpha": 6})

    export("tuned", Path("merged"), None)
    pretrained({"model.pretrained": "merged", "run.dir": "plain"}).save()
    samples = []
    for run in ("tuned", "plain", "run"):
        options = ["--prompt", "a", "--tokens", "8", "--temperature", "0", "--tokenizer", "bytes"]
        assert main(["generate", run, *options]) == 0
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offload_changes_no_bit_and_a_run_resumes_under_any(precision):
    publish()

    def losses(run, modes):
        found = []
        for mode in modes:
            with pretrained(LORA, MODES[mode], {"run.dir": run, "run.precision": precision}) as t:
                found.append(t.step(TOKENS, TARGETS).loss)
                t.save()
        return found

    modes = [*MODES, "nvme", "none"]
    with pretrained(LORA, {"run.precision": precision}) as trainer:
        assert losses("moved", modes) == [trainer.step(TOKENS, TARGETS).loss for _ in modes]


def test_adapters_may_be_added_to_the_weights_of_a_run():
    with Trainer(tiny()) as trainer:
        trainer.step(TOKENS, TARGETS)
        trainer.save()
        loss = trainer.step(TOKENS, TARGETS).loss
    branch = LORA | {"run.dir": "branch", "checkpoint.load": "run"}
    with Trainer(tiny(branch, {"checkpoint.load_only": "weights"})) as trainer:
        assert trainer.step(TOKENS, TARGETS).loss == pytest.approx(loss)
        assert trainer.gradient("blocks.0.up.lora_b").any()
    with pytest.raises(Refusal, match="lora_a is absent there"):
        Trainer(tiny(branch))


def test_a_model_of_ones_own_is_adapted_and_left_as_it_was():
    model = Around(nn.Linear(8, 8))
    with Trainer(tiny(NO_MODEL, LORA), model) as trainer:
        list(trainer)
        trainer.save()
        w, a, b = (trainer.parameter(f"blocks.0.{end}") for end in ("weight", "lora_a", "lora_b"))
    export("run", FOLDER, None)
    merged = read_safetensors(FOLDER / "model.safetensors")
    assert merged.keys() == model.parameters().keys()
    assert merged["blocks.0.weight"] == pytest.approx(w + 5 / 3 * b @ a, abs=1e-6)
    with pytest.raises(Refusal, match="no such model to adapt"):
        export("run", Path("adapter"), None, adapter=True)


def test_what_cannot_be_adapted_is_refused():
    for change, message in [
        ({"lora.alpha": 4}, "lora.alpha needs lora.rank"),
        (LORA | {"lora.targets": []}, "lora.targets is empty"),
        (LORA | {"lora.targets": ["q", "lm_head"]}, "'lm_head' matches no .* q, k, .*down_proj"),
        (LORA | {"model.freeze": ["*lora*"]}, "every parameter is frozen"),
    ]:
        with pytest.raises(Refusal, match=message):
            Trainer(tiny(change))
    layer = Layer(lambda m, x, y: x + nn.embedding(nn.positions(), m.wide.weight))
    with pytest.raises(Refusal, match="test_lora.py:.* leave it out of lora.targets"):
        Trainer(tiny(NO_MODEL, LORA), Around(layer))


def test_an_adapter_never_replaces_a_model():
    publish()
    tuned().close()
    before = files(FOLDER)
    with pytest.raises(Refusal, match="has the run's frozen weights"):
        export("tuned", FOLDER, None, adapter=True)
    assert files(FOLDER) == before
    export("tuned", Path("merged"), None)
    with pytest.raises(Refusal, match="a model and an adapter need a folder each"):
        export("tuned", Path("merged"), None, adapter=True)
    with pytest.raises(Refusal, match="trained without lora"):
        export("run", Path("adapter"), None, adapter=True)


LAYOUTS = {
    "tensor": {"parallel.tensor": 4},
    "tensor alone": {"parallel.tensor": 4, "parallel.sequence": False, "train.recompute": "full"},
    "ZeRO 2": {"parallel.zero": 2, "parallel.shard_group": 2, "train.micro_batch": 1},
    "tensor and ZeRO 3": {"parallel.tensor": 2, "parallel.zero": 3, "train.recompute": "selective"},
    "pipeline and ZeRO 3": {"parallel.pipeline": 2, "parallel.zero": 3, "train.micro_batch": 1},
    "ZeRO 3 on NVMe": {"parallel.tensor": 2, "parallel.zero": 3} | MODES["nvme"],
    "zero bubble": {
        "parallel.pipeline": 2,
        "parallel.tensor": 2,
        "parallel.schedule": "zero-bubble",
    },
}
MODELS = {
    "qwen3": {"model.family": "qwen3", "lora.dropout": 0.2, "model.tie_embeddings": True},
    "mistral": {"model.family": "mistral", "model.sliding_window": 5, "lora.rank": 1},
    "gpt2": {"model.family": "gpt2", "lora.targets": ["blocks.1.*"], "model.kv_heads": 4},
}


def test_a_layout_changes_nothing():
    publish("qwen3")
    short = {"model.layers": 2, "model.init_std": 0.15, "train.steps": 2, "watch": [2]}
    # With the usual eps, Adam makes a whole step of a gradient that is only rounding.
    short |= LORA | {"optimizer.eps": 1e-3, "optimizer.lr": 0.01}
    short |= {"data.validation": "validation", "train.eval_every": 2, "train.eval_batches": 1}
    short |= {"train.global_batch": 4, "train.micro_batch": 2}
    models = {name: short | model for name, model in MODELS.items()}
    models["published"] = short | NO_MODEL | {"model.pretrained": str(FOLDER)}
    cases = {
        (model, layout): models[model] | LAYOUTS[layout] | {"debug.shuffle_order": 1}
        for model in models
        for layout in LAYOUTS
    }
    exact, ours = observe(1, models), observe(4, cases)
    for model, layout in cases:
        print(model, layout)
        assert_matches(ours[model, layout], exact[model])


def test_a_run_under_zero_3_resumes_under_another_layout():
    publish("qwen3")
    run = NO_MODEL | LORA | {"model.pretrained": str(FOLDER), "optimizer.eps": 1e-3}
    run |= {"train.steps": 3, "watch": [3]}
    moved = run | {"run.dir": "moved", "checkpoint.every": 1}
    cases = {
        "first": moved | {"parallel.zero": 3, "train.stop_at": 2},
        "then": moved | {"parallel.tensor": 2} | MODES["nvme"],
    }
    resumed = observe(2, cases)["then"]
    assert list(resumed.results) == [3]
    assert_matches(resumed, observe(1, {"straight": run})["straight"])

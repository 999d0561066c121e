"""Distillation from a frozen teacher."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, SEQ_LEN, VOCAB, curve, tiny, write_config
from modern_models import FAMILIES, with_every_expert
from outcomes import assert_matches, observe
from published_tokenizers import BYTES, PLAIN, write_files
from sennit import Refusal, Scorer, Trainer, _core
from sennit.cli import main
from sennit.hf.export import export
from test_tokenizer import write_tokenizer
from test_verify import PASSED, verdict

pytestmark = pytest.mark.usefixtures("workspace")
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(BATCH, SEQ_LEN + 1))
DISTILL = {"distill.teacher": "teacher", "distill.temperature": 2, "distill.weight": 0.7}
STUDENT = {"model.layers": 2, "model.init_std": 0.1, "train.steps": 2, "optimizer.eps": 1e-3}


def publish_teacher(*changes):
    sizes = {"model.layers": 3, "model.hidden": 48, "model.init_std": 0.15, "run.dir": "taught"}
    with Trainer(tiny(sizes, *changes)) as trainer:
        trainer.step()
        trainer.save()
    export("taught", Path("teacher"), None)


def log_softmax(scorer, temperature):
    scores = scorer.score(TOKENS[:, :-1], logits=True)
    logits = np.vstack([each.logits[:, :VOCAB] for each in scores]).astype("f8") / temperature
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_5", "deepseek_v3"])
def test_the_loss_is_hintons_whatever_the_teachers_family(family):
    publish_teacher(FAMILIES.get(family, {"model.family": family, "model.kv_heads": None}))
    teacher = log_softmax(Scorer("teacher"), 2)
    with Trainer(tiny(STUDENT, DISTILL)) as trainer:
        student, plain = (log_softmax(Scorer(trainer), temperature) for temperature in (2, 1))
        result = trainer.step(TOKENS[:, :-1], TOKENS[:, 1:])
    divergence = (np.exp(teacher) * (teacher - student)).sum(axis=1).mean()
    cross_entropy = -plain[range(len(plain)), TOKENS[:, 1:].ravel()].mean()
    assert result.metrics == pytest.approx({"kl": divergence}, rel=2e-5)
    assert result.loss == pytest.approx(0.7 * 4 * divergence + 0.3 * cross_entropy, rel=1e-5)


def test_no_layout_changes_it():
    publish_teacher(with_every_expert(FAMILIES["deepseek_v3"]))
    layouts = [
        {
            "parallel.tensor": 2,
            "parallel.context": 2,
            "parallel.expert": 2,
            "train.recompute": "full",
        },
        {"parallel.pipeline": 4, "parallel.schedule": "zero-bubble", "debug.shuffle_order": 1},
        {"parallel.zero": 3, "offload.parameters": "nvme", "offload.dir": "swap"},
    ]
    short = STUDENT | DISTILL | {"train.micro_batch": 2, "model.tie_embeddings": True}
    exact, ours = observe(1, {0: short}), observe(4, dict(enumerate(short | x for x in layouts)))
    for index in range(len(layouts)):
        assert_matches(ours[index], exact[0], 2e-5)


def test_checkpoints_have_the_student_alone(capsys):
    publish_teacher(FAMILIES["deepseek_v3"])
    run = {"checkpoint.every": 9, "train.steps": 4, "data.validation": "validation"}
    config = write_config(
        STUDENT, DISTILL, run, {"optimizer.name": "muon", "optimizer.qk_clip": 50}
    )
    assert main(["train", config, "run.dir=whole"]) == 0
    assert main(["train", config, "train.stop_at=2"]) == 0
    assert main(["train", config]) == 0
    assert curve("run") == curve("whole")
    checkpoint = _core.Checkpoint("run")
    assert not [
        name for name in [*checkpoint.shapes, *checkpoint.router_biases] if "teacher" in name
    ]
    assert json.loads(Path(checkpoint.path, "manifest.json").read_text())["version"] == 1

    capsys.readouterr()
    assert main(["eval", "run", "distill=null"]) == 0
    assert f"loss {curve()[-1]['validation_loss']:.6f}" in capsys.readouterr().out
    assert curve()[-1]["validation/kl"] > 0


def test_neither_models_logits_are_stored_whole():
    sizes = {
        "model.vocab": 20_000,
        "data.seq_len": 8192,
        "train.global_batch": 1,
        "data.train": None,
    }
    publish_teacher({"model.vocab": 20_000, "model.layers": 1})
    with Trainer(tiny(STUDENT, DISTILL, sizes, {"model.layers": 1})) as trainer:
        assert "stored whole" not in trainer.summary
        trainer.step(TOKENS[:1], TOKENS[:1])
    memory = json.loads(Path("run/run.json").read_text())["memory"]["device"]
    assert memory["activations"] < 8192 * 20_000 * 4 / 2


def test_spare_rows_may_differ_but_tokens_may_not():
    write_files("words", BYTES, PLAIN)
    publish_teacher({"data.tokenizer": "words", "model.vocab": 400})
    for vocab in (300, 500):
        student = {"data.tokenizer": "words", "model.vocab": vocab}
        with Trainer(tiny(STUDENT, DISTILL, student)) as trainer:
            assert trainer.step().metrics["kl"] > 0
    write_tokenizer(Path("others"))
    with pytest.raises(Refusal, match="distill.teacher has another vocabulary"):
        Trainer(tiny(STUDENT, DISTILL, {"data.tokenizer": "others"}))
    with pytest.raises(Refusal, match="has 101 tokens, but distill.teacher has 400"):
        Trainer(tiny(STUDENT, DISTILL))


def test_it_is_planned_and_verified(capsys):
    publish_teacher()

    def weights(*changes):
        config = write_config(STUDENT, *changes)
        assert main(["plan", config, "--ranks", "1", "--cluster", "dgx-h100", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["parameters"]

    assert weights(DISTILL) > 2 * weights()
    assert PASSED in verdict(STUDENT, DISTILL)

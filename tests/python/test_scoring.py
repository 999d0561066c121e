"""`Scorer`, and decoding with caches."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import NO_MODEL, VOCAB, on_ranks, tiny, write_config
from modern_models import FAMILIES
from sennit import Refusal, Scorer, Trainer, nn
from sennit.cli import main
from sennit.hf.export import export
from sennit.inference.decoder import Decoder
from sennit.inference.frozen import using_model
from sennit.inference.sampling import GREEDY
from test_authoring import Around

pytestmark = pytest.mark.usefixtures("workspace")
LIVELY = {"model.layers": 2, "model.init_std": 0.15, "train.steps": 2, "checkpoint.every": 2}
ROWS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (5, 16, 1, 9, 2, 13, 7)]
GPT2 = {"model.family": "gpt2", "model.kv_heads": None, "model.max_positions": 40}


def trained(*changes):
    """Gives the logits of each row, by a way that packs nothing and shares no code with scoring."""
    with Trainer(tiny(LIVELY, *changes)) as trainer:
        list(trainer)
        return [trainer.activation("head", [row])[0] for row in ROWS]


def log_probs_of(logits, row):
    logits = logits.astype("f8")
    return (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[
        range(len(row) - 1), row[1:]
    ]


def assert_scores(scores, expected):
    for row, ours, logits in zip(ROWS, scores, expected, strict=True):
        assert np.allclose(ours["log_probs"], log_probs_of(logits, row), atol=2e-5)
        assert np.allclose(ours["logits"], logits, atol=2e-5)
        assert np.array_equal(ours["top_ids"], np.argsort(-logits)[:, :3])
        assert np.allclose(ours["top_logits"], -np.sort(-logits)[:, :3], atol=2e-5)


def score_under(cases):
    settings = {"run.device": "cpu", "run.threads": 1}
    return [
        [vars(each) for each in Scorer(run, settings | layout).score(ROWS, top_k=3, logits=True)]
        for run, layout in cases
    ]


def test_a_run_and_its_exports_score_alike():
    expected = trained({"lora.rank": 2})
    export("run", Path("folder"), None)
    for scores in score_under([("run", {}), ("run@2", {}), ("folder", {})]):
        assert_scores(scores, expected)
    [scores] = Scorer("run").score(ROWS[:1])
    assert (scores.logits, scores.top_ids, scores.top_logits) == (None, None, None)


def test_no_layout_changes_a_score():
    expected = {"dense": trained({"run.dir": "dense", "model.tie_embeddings": True})}
    expected["sparse"] = trained({"run.dir": "sparse"}, FAMILIES["qwen3_5_moe"])
    cases = [
        ("dense", {"parallel.zero": 3, "offload.parameters": "cpu"}),
        ("dense", {"parallel.tensor": 2, "parallel.pipeline": 2}),
        ("dense", {"parallel.context": 2}),
        ("sparse", {"parallel.tensor": 2, "parallel.context": 2, "parallel.expert": 2}),
    ]
    for of_rank in on_ranks(4, score_under, cases):
        for (run, _), scores in zip(cases, of_rank, strict=True):
            assert_scores(scores, expected[run])


def follow_a_trainer(layout):
    gain = "head.norm.weight", np.linspace(0, 2, 32)
    with Trainer(tiny(LIVELY, layout, {"lora.rank": 2})) as trainer, Scorer(trainer) as scorer:
        for change in (lambda: None, trainer.step, lambda: trainer.set_parameter(*gain)):
            change()
            scores = [vars(each) for each in scorer.score(ROWS, top_k=3, logits=True)]
            assert_scores(scores, [trainer.activation("head", [row])[0] for row in ROWS])
        return list(scorer.generate(ROWS[0], 4))


def test_a_live_trainer_is_scored_by_its_newest_weights():
    [alone] = on_ranks(1, follow_a_trainer, {"run.dir": "alone"})
    layout = {"parallel.tensor": 2, "parallel.zero": 3}
    assert on_ranks(4, follow_a_trainer, layout) == [alone] * 4


def test_a_row_may_be_longer_than_any_before():
    trained()
    scorer, long = Scorer("run"), np.random.default_rng(0).integers(VOCAB, size=700)
    [short], [whole] = scorer.score([long[:10]]), scorer.score([long])
    assert len(whole.log_probs) == 699
    assert np.allclose(whole.log_probs[:9], short.log_probs, atol=1e-5)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Scorer("run").score([[]]), "row 0 is"),
        (lambda: Scorer("run").score([1, 2]), "row 0 is"),
        (lambda: Scorer("run").score("text"), "put one in brackets"),
        (lambda: Scorer("run").score(["text"]), "names no tokenizer"),
        (lambda: Scorer("run").score([[1, VOCAB]]), "outside the model's vocabulary"),
        (lambda: Scorer("run").score([[1]], top_k=999), "top_k is from 0 to 256"),
        (lambda: Scorer("run").score([[1]], top_k=200), "only 101 tokens"),
        (lambda: Scorer("run").score([[1] * 41]), "learned positions for only 40"),
        (lambda: Scorer("run", {"optimizer.lr": 1}), "has no setting optimizer.lr"),
        (lambda: Scorer("run", base="elsewhere"), "needs no base"),
        (lambda: Scorer("run/absent"), "does not exist"),
    ],
)
def test_bad_input_is_refused(act, message):
    trained(GPT2)
    with pytest.raises(Refusal, match=message):
        act()


class Recording:
    def __init__(self):
        self.logits = []

    def draw(self, logits, dice):
        self.logits.append(logits)
        return GREEDY.draw(logits, dice)


def decoded_and_scored(run, settings, model=None):
    """The logits of 20 steps of decoding, and those of the same text in one pass."""
    frozen = using_model(run, model, None, lambda it: it)
    decoder, steps = Decoder(frozen, 31, {"run.precision": "fp32"} | settings), Recording()
    decoder.predictor.load(frozen.read)
    list(decoder.generate(ROWS[1], 9, (), GREEDY))  # What it leaves in the caches must not matter.
    text = ROWS[1][:11] + list(decoder.generate(ROWS[1][:11], 20, (), steps))
    [scores] = Scorer(run, {"run.device": "cpu"}, model=model).score([text], logits=True)
    return np.array(steps.logits), scores.logits[10:-1]


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2"])
def test_a_cache_changes_no_logit(name):
    trained(FAMILIES.get(name, GPT2), {"model.max_positions": 40})
    assert np.allclose(*decoded_and_scored("run", {"run.device": "cpu"}), atol=5e-5)


class Prefixed(nn.Module):
    def __init__(self):
        self.keys, self.values = nn.Parameter(3, 8), nn.Parameter(3, 8)

    def forward(self, x):
        return x + nn.attention(x, x, x, 8, prefix=(self.keys, self.values))


def test_attention_with_a_prefix_goes_without_a_cache_and_without_packing():
    model = Around(Prefixed())
    with Trainer(tiny(NO_MODEL, {"train.steps": 1}), model) as trainer:
        trainer.save()
        expected = [trainer.activation("head", [row])[0] for row in ROWS]
    assert np.allclose(*decoded_and_scored("run", {"run.device": "cpu"}, model), atol=2e-5)
    scores = Scorer("run", model=model).score(ROWS, top_k=3, logits=True)
    assert_scores(list(map(vars, scores)), expected)


TEXTS = {"model.vocab": None, "data.tokenizer": "bytes", "data.validation": "validation"}


def test_generate_takes_a_folder_and_an_adapter(capsys):
    trained(TEXTS, {"run.dir": "first"})
    export("first", Path("base"), None)
    lora = {"model.pretrained": "base", "model.init_std": None, "lora.rank": 2, "optimizer.lr": 0.3}
    trained(TEXTS, NO_MODEL, lora)
    export("run", Path("adapter"), None, adapter=True)

    def sample(source):
        assert main(["generate", source, "--prompt", "ab", "--temperature", "0"]) == 0
        return capsys.readouterr().out

    assert sample("first") == sample("base") != sample("run") == sample("adapter")


def test_a_fine_tune_is_validated_and_sampled_before_its_first_step(capsys):
    trained(TEXTS, {"run.dir": "first"})
    export("first", Path("base"), None)
    tuning = {"model.pretrained": "base", "log.samples": ["ab", "c\nd"], "train.eval_every": 2}
    config = write_config(NO_MODEL, TEXTS, tuning, {"train.steps": 2, "checkpoint.every": 2})
    assert main(["train", config]) == 0
    out = capsys.readouterr().out
    for step, source in [(0, "base"), (2, "run")]:
        scorer = Scorer(source)
        for prompt in tuning["log.samples"]:
            completion = scorer.decode(scorer.generate(prompt, 64))
            assert f"step {step} sample  {prompt!r} -> {completion!r}" in out

    first, second = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    before = json.loads(Path("first/metrics.jsonl").read_text().splitlines()[-1])
    assert first["initial_validation_loss"] == pytest.approx(before["validation_loss"], rel=1e-6)
    assert f"step 0/2  validation loss {before['validation_loss']:.4f}" in out
    assert "initial_validation_loss" not in before | second
    assert 0 < second["mfu"] < 1
    assert " MFU " in out

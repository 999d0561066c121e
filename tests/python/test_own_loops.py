"""What a loop of one's own can do with a Trainer, and the schedules of a run."""

from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, SEQ_LEN, VOCAB, curve, files, metrics, on_ranks, tiny, write_config
from outcomes import assert_matches, observe
from reference import IGNORED, log_softmax
from sennit import Refusal, Trainer
from sennit.cli import main
from sennit.hf.export import export

pytestmark = pytest.mark.usefixtures("workspace")
DICE = np.random.default_rng(4)
TOKENS, TARGETS = DICE.integers(VOCAB, size=(2, BATCH, SEQ_LEN))
LIVELY = {"model.init_std": 0.2, "model.layers": 2}


def losses_of(trainer, tokens, targets):
    logits = log_softmax(trainer.activation("head", tokens).astype(float))
    return -np.take_along_axis(logits, targets[..., None], 2)[..., 0]


def after_setting_parameters(layout):
    with Trainer(tiny(LIVELY, {"run.precision": "bf16"}, layout)) as trainer:
        for name, shape in trainer.parameters().items():
            if name.endswith(("embed.weight", "up.weight")):
                trainer.set_parameter(name, np.arange(np.prod(shape)).reshape(shape) % 7 - 3)
        trainer.set_parameter("head.out.weight", np.zeros((VOCAB, 32)))
        return trainer.parameter("blocks.1.up.weight"), trainer.step().loss


def test_parameters_are_listed_and_set_under_any_layout():
    offload = {"offload.optimizer": "nvme", "offload.dir": "swap"}
    layout = {"parallel.tensor": 2, "parallel.zero": 3} | offload
    for values, loss in on_ranks(4, after_setting_parameters, layout):
        assert np.array_equal(values, np.arange(50 * 32).reshape(50, 32) % 7 - 3)
        assert loss == pytest.approx(np.log(VOCAB))
    trainer = Trainer(tiny({"run.dir": "other"}))
    assert next(iter(trainer.parameters().items())) == ("embed.weight", (VOCAB, 32))
    with pytest.raises(Refusal, match=r"of shape \(32,\), not float64 \(3,\)"):
        trainer.set_parameter("head.norm.weight", np.ones(3))
    with pytest.raises(Refusal, match="no parameter 'gain'"):
        trainer.set_parameter("gain", 1)


def test_a_step_takes_a_learning_rate():
    with Trainer(tiny({"optimizer.weight_decay": 0})) as trainer:
        before = trainer.parameter("head.out.weight")
        assert trainer.step(lr=0.25).lr == 0.25
        assert np.median(abs(trainer.parameter("head.out.weight") - before)) == pytest.approx(
            0.25, rel=1e-3
        )
        assert trainer.step().lr < 0.01
        with pytest.raises(Refusal, match="lr is a number from 0 up"):
            trainer.step(lr=float("nan"))


def test_rows_may_be_shorter_and_tokens_may_have_weights():
    lengths, weights = DICE.integers(SEQ_LEN + 1, size=BATCH), DICE.uniform(-1, 2, TOKENS.shape)
    counted = (np.arange(SEQ_LEN) < lengths[:, None]) & (TARGETS % 5 > 0)

    def cut(rows):
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    with Trainer(tiny(LIVELY)) as trainer:
        expected = (losses_of(trainer, TOKENS, TARGETS) * weights)[counted].mean()
        targets = np.where(TARGETS % 5, TARGETS, IGNORED)
        result = trainer.step(cut(TOKENS), cut(targets), weights=cut(weights))
        assert result.loss == pytest.approx(expected, rel=1e-5)
        with pytest.raises(Refusal, match="weights need as many rows as tokens have, each as long"):
            trainer.step(cut(TOKENS), cut(targets), weights=weights)


def step_on_documents(layout):
    documents = np.tile(np.arange(SEQ_LEN) // 6, (BATCH, 1))
    with Trainer(tiny(LIVELY, {"data.document_mask": True, "data.train": None}, layout)) as trainer:
        parts = [
            losses_of(trainer, TOKENS[:, at : at + 6], TARGETS[:, at : at + 6]) for at in (0, 6, 12)
        ]
        result = trainer.step(TOKENS, TARGETS, documents=documents, weights=documents)
        return result.loss, (np.hstack(parts) * documents).mean()


def test_a_batch_may_have_document_boundaries():
    for loss, expected in [
        step_on_documents({"run.dir": "alone"}),
        *on_ranks(2, step_on_documents, {"parallel.context": 2}),
    ]:
        assert loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(Refusal, match="only under data.document_mask"):
        Trainer(tiny()).step(TOKENS, TARGETS, documents=TOKENS)


def test_a_callers_state_is_that_of_the_step_that_was_saved():
    settings = {"checkpoint.every": 2, "data.tokenizer": "bytes", "model.vocab": 257}
    with Trainer(tiny(settings)) as trainer:
        assert trainer.state == {}
        for step in (1, 2, 3):
            trainer.state["seen"] = [step, "ü"]
            trainer.step()
    with Trainer(tiny(settings)) as trainer:
        assert (trainer.steps_done, trainer.state) == (2, {"seen": [2, "ü"]})
        trainer.state["seen"] = 0
        with pytest.raises(Refusal, match="step 2 is saved already"):
            trainer.save()
        for wrong, message in [((1, 2), "would change"), (np.ones(2), "has to be JSON")]:
            trainer.state["seen"] = wrong
            with pytest.raises(Refusal, match=message):
                trainer.step()
    export("run", Path("exported"), None)
    assert not any("state" in file.name for file in files("exported"))


def test_results_have_a_readable_repr():
    with Trainer(tiny({"data.validation": "validation"})) as trainer:
        result, evaluation = trainer.step(), trainer.evaluate()
        assert repr(result).startswith(f"StepResult(step=1, loss={result.loss:.6}, grad_norm=")
        assert repr(evaluation).startswith(f"Evaluation(loss={evaluation.loss:.6}, tokens=")
        assert repr(trainer) == "Trainer(steps_done=1, last_step=6)"


def test_a_group_has_its_own_betas_and_eps():
    groups = [{"match": "head.out.*", "betas": [0.5, 0.6], "eps": 0.01}]
    plain = {"optimizer.weight_decay": 0, "optimizer.clip_grad_norm": 0}
    with Trainer(tiny(plain, {"optimizer.groups": groups})) as trainer:
        own = {"head.out.weight": (0.5, 0.6, 0.01), "head.norm.weight": (0.9, 0.95, 1e-8)}
        state = {name: (trainer.parameter(name).astype(float), 0, 0) for name in own}
        for step in (1, 2, 3):
            lr = trainer.step().lr
            for name, (first, second, eps) in own.items():
                (weight, mean, variance), gradient = state[name], trainer.gradient(name)
                mean = first * mean + (1 - first) * gradient
                variance = second * variance + (1 - second) * gradient.astype(float) ** 2
                root = np.sqrt(variance / (1 - second**step))
                state[name] = weight - lr * mean / (1 - first**step) / (root + eps), mean, variance
                assert np.allclose(trainer.parameter(name), state[name][0], atol=1e-6)


def test_inverse_sqrt():
    schedule = {"optimizer.lr_schedule": "inverse_sqrt", "optimizer.warmup_steps": 2}
    rates = [each.lr for each in Trainer(tiny(schedule, {"optimizer.min_lr": 0.006}))]
    assert rates == pytest.approx([0.005, 0.01, *0.01 * np.sqrt(2 / np.array([3, 4, 5])), 0.006])


GROWING = {
    "train.batch_schedule": [{"until": 2, "global_batch": 2}, {"until": 3, "global_batch": 4}],
    "train.steps": 5,
    "optimizer.eps": 1e-3,
}


def test_a_batch_grows_by_its_schedule_as_if_each_stage_were_a_job(capsys):
    list(Trainer(tiny(GROWING)))
    assert [(line["first_sample"], line["samples"]) for line in metrics()] == [
        *((0, 2), (2, 2), (4, 4), (8, 8), (16, 8))
    ]
    assert metrics()[-1]["tokens"] == 24 * SEQ_LEN
    by_hand = GROWING | {"train.batch_schedule": None, "run.dir": "jobs", "checkpoint.every": 1}
    for last, size in ((2, 2), (3, 4), (5, 8)):
        with Trainer(tiny(by_hand, {"train.stop_at": last, "train.global_batch": size})) as trainer:
            list(trainer)
    assert [x["loss"] for x in curve()] == pytest.approx([x["loss"] for x in curve("jobs")])

    for last in (1, 3, 5):
        resumed = {"run.dir": "resumed", "checkpoint.every": 1, "train.stop_at": last}
        with Trainer(tiny(GROWING, resumed)) as trainer:
            list(trainer)
    assert curve("resumed") == curve()

    by_tokens = {"train.steps": None, "train.tokens": 24 * SEQ_LEN, "run.dir": "tokens"}
    assert Trainer(tiny(GROWING, by_tokens)).last_step == 5
    assert main(["batch", write_config(GROWING, {"run.dir": "new"}), "--step", "3"]) == 0
    assert "samples 4 to 7" in capsys.readouterr().out


def test_a_growing_batch_is_the_same_in_any_layout():
    layouts = {
        "pipeline": {"parallel.pipeline": 2, "parallel.zero": 3, "train.micro_batch": 1},
        "offload": {"parallel.tensor": 2, "offload.optimizer": "nvme", "offload.dir": "swap"},
    }
    ours = observe(4, {name: GROWING | layout for name, layout in layouts.items()})
    for name in layouts:
        assert_matches(ours[name], observe(1, {"alone": GROWING})["alone"], 1e-4)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([(3, 2), (3, 4)], "put the stages in order"),
        ([(3, 16)], "train.global_batch, the largest, is 8"),
        ([(step, 2) for step in range(1, 18)], "17 stages, but the most is 16"),
    ],
)
def test_a_wrong_batch_schedule_is_refused(stages, message):
    schedule = [{"until": until, "global_batch": size} for until, size in stages]
    with pytest.raises(Refusal, match=message):
        tiny({"train.batch_schedule": schedule})

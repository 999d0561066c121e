"""DPO, its records, and the parts that it is built from."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, NO_MODEL, ROOT, SEQ_LEN, VOCAB, curve, tiny, write_config
from outcomes import assert_matches, observe
from published_tokenizers import BYTES, CHATML, PLAIN, write_files
from sennit import Refusal, Scorer, Trainer, nn
from sennit.cli import main
from sennit.data.pairs import split_pair
from test_authoring import Around
from test_verify import PASSED, verdict

pytestmark = pytest.mark.usefixtures("workspace")
DPO = {
    "model.vocab": None,
    "model.layers": 2,
    "model.init_std": 0.1,
    "data.tokenizer": "bytes",
    "data.format": "preference",
    "data.train": "pairs.jsonl",
    "data.validation": "held-out.jsonl",
    "data.seq_len": 32,
    "data.shuffle": False,
    "dpo.beta": 0.3,
    "train.steps": 3,
    "train.eval_every": 3,
    "optimizer.eps": 1e-3,
}


def write_pairs(path, count, seed):
    """The chosen answer is in lower case."""
    random = np.random.default_rng(seed)

    def text(letters):
        return "".join(random.choice(list(letters), random.integers(2, 7)))

    pairs = [
        {"prompt": text("123"), "chosen": text("abc"), "rejected": text("ABC")}
        for _ in range(count)
    ]
    Path(path).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


@pytest.fixture(autouse=True)
def pairs(workspace):
    return write_pairs("pairs.jsonl", 30, 1), write_pairs("held-out.jsonl", 11, 2)


def log_probs_of(scorer, pairs):
    """By pair and side: each token's of the answer, with its end."""

    def of(prompt, answer):
        [scores] = scorer.score([[*(prompt + answer).encode(), 256]])
        return scores.log_probs[len(prompt) - 1 :].astype("f8")

    return [[of(pair["prompt"], pair[side]) for side in ("chosen", "rejected")] for pair in pairs]


def totals_of(scorer, pairs):
    return np.array([[each.sum() for each in pair] for pair in log_probs_of(scorer, pairs)])


def test_the_loss_and_the_metrics_are_means_over_pairs(pairs):
    second_batch, held_out = pairs[0][BATCH : 2 * BATCH], pairs[1]
    with Trainer(tiny(DPO)) as trainer, Scorer(trainer) as scorer:
        references = [totals_of(scorer, each) for each in (second_batch, held_out)]
        first = trainer.step()
        assert first.loss == pytest.approx(math.log(2), rel=1e-6)
        assert first.metrics["margin"] == first.metrics["accuracy"] == 0

        totals = [totals_of(scorer, each) for each in (second_batch, held_out)]
        evaluation = trainer.evaluate()
        assert evaluation.tokens == len(held_out)
        for result, ours, theirs in zip(
            [trainer.step(), evaluation], totals, references, strict=True
        ):
            chosen, rejected = 0.3 * (ours - theirs).T
            expected = {"chosen_reward": chosen, "rejected_reward": rejected}
            expected |= {"margin": chosen - rejected, "accuracy": chosen > rejected}
            assert result.metrics == pytest.approx(
                {k: v.mean() for k, v in expected.items()}, abs=1e-5
            )
            assert result.loss == pytest.approx(np.logaddexp(0, rejected - chosen).mean(), abs=1e-5)
        assert trainer.step().validation_metrics["margin"] > evaluation.metrics["margin"] > 0


def test_no_layout_changes_it():
    layouts = [
        {"parallel.tensor": 2, "parallel.context": 2, "train.recompute": "full"},
        {"parallel.tensor": 4, "parallel.sequence": False, "debug.shuffle_order": 3},
        {"parallel.pipeline": 2, "parallel.schedule": "zero-bubble", "parallel.zero": 3},
        {"parallel.context": 4, "offload.optimizer": "cpu", "offload.activations": "cpu"},
    ]
    short = DPO | {"train.micro_batch": 2, "train.eval_every": 1, "model.tie_embeddings": True}
    exact, ours = observe(1, {0: short}), observe(4, dict(enumerate(short | x for x in layouts)))
    for index in range(len(layouts)):
        outcome, expected = ours[index], exact[0]
        for step in expected.results:
            assert outcome.results[step] == pytest.approx(
                expected.results[step], rel=2e-5, abs=2e-5
            )
            outcome.results[step] = expected.results[step]
        assert_matches(outcome, expected, 2e-5)


def test_a_resume_keeps_the_reference(capfd):
    config = write_config(DPO, {"checkpoint.every": 9, "train.steps": 6})
    assert main(["train", config, "run.dir=whole"]) == 0
    assert main(["train", config, "train.stop_at=2"]) == 0
    capfd.readouterr()
    assert main(["train", config]) == 0
    assert curve("run") == curve("whole")
    assert main(["eval", "run"]) == 0
    out, err = capfd.readouterr()
    assert f"margin {curve()[-1]['validation/margin']:.4f}" in out
    assert "over 11 pairs" in out
    assert "scoring" not in err

    write_pairs("others.jsonl", 9, 3)
    assert main(["train", config, "data.train=others.jsonl", "train.steps=9"]) == 2
    assert "has not seen the pairs of others.jsonl" in capfd.readouterr().err


def test_the_logits_are_never_stored_whole():
    write_pairs("pairs.jsonl", 3, 1)  # Each is scored at the full length.

    def activations(*changes):
        sizes = {
            "model.vocab": 10_000,
            "data.seq_len": 8192,
            "model.layers": 1,
            "train.global_batch": 1,
        }
        with Trainer(tiny(DPO, sizes, *changes)) as trainer:
            assert "stored whole" not in trainer.summary
            trainer.step()
        return json.loads(Path("run/run.json").read_text())["memory"]["device"]["activations"]

    for changes in ({}, {"train.recompute": "full"}, {"parallel.schedule": "zero-bubble"}):
        assert activations(changes, {"data.validation": None}) < 8192 * 10_000 * 4 / 4


def test_simpo_is_a_few_lines_and_scores_no_reference(pairs, capfd):
    simpo = {"model.family": f"{ROOT}/examples/simpo.py:SimPO", "dpo.beta": None}
    with Trainer(tiny(DPO, simpo)) as trainer:
        means = [[x.mean() for x in pair] for pair in log_probs_of(Scorer(trainer), pairs[1])]
        margins = 2 * np.subtract(*np.transpose(means))
        assert trainer.evaluate().loss == pytest.approx(
            np.logaddexp(0, 1 - margins).mean(), rel=1e-5
        )
        assert list(trainer)[-1].validation_metrics["margin"] > margins.mean()
    assert "scoring" not in capfd.readouterr().err
    with pytest.raises(Refusal, match="own loss replaces DPO's"):
        Trainer(tiny(DPO, simpo, {"dpo.beta": 0.1}))


class ByDocument(Around):
    def loss(self, logits):
        return nn.document_sum(nn.cross_entropy(logits) * nn.column("weight")) ** 2


def test_a_caller_gives_columns_and_documents_are_summed_apart():
    random = np.random.default_rng(0)
    tokens, weights = (
        random.integers(VOCAB, size=(BATCH, SEQ_LEN + 1)),
        random.random((BATCH, SEQ_LEN)),
    )
    batch, documents = (tokens[:, :-1], tokens[:, 1:]), np.tile(np.arange(SEQ_LEN) // 6, (BATCH, 1))
    with Trainer(tiny(NO_MODEL, {"data.document_mask": True}), ByDocument()) as trainer:
        scorer, squares = Scorer(trainer), 0
        for first in range(0, SEQ_LEN, 6):
            log_probs = [each.log_probs for each in scorer.score(tokens[:, first : first + 7])]
            weighed = log_probs * weights[:, first : first + 6]
            squares += (weighed.sum(axis=1) ** 2).sum() * weighed.shape[1]
        loss = trainer.step(*batch, documents=documents, columns={"weight": weights}).loss
        assert loss == pytest.approx(squares / weights.size, rel=1e-5)

        for act, message in [
            (trainer.step, "reads the column 'weight', which train does not have"),
            (lambda: trainer.step(*batch), "'weight', which the batch does not have"),
            (lambda: trainer.step(*batch, columns={"wait": weights}), "no nn.column reads"),
            (lambda: trainer.step(*batch, columns={"weight": weights[1:]}), "as many rows"),
        ]:
            with pytest.raises(Refusal, match=message):
                act()


ASKED, YES, NO = (
    {"role": r, "content": c} for r, c in [("user", "q"), ("assistant", "y"), ("assistant", "n")]
)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "y", "rejected": "n"},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": "q", "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"chosen": json.dumps([ASKED, YES]), "rejected": json.dumps([ASKED, NO])},
        {"prompt": "q", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]},
    ],
)
def test_each_of_trls_forms_gives_the_same_pair(record, capsys):
    write_files("words", BYTES, PLAIN | {"chat_template": CHATML})
    Path("pairs.jsonl").write_text(json.dumps(record))
    sizes = {"data.tokenizer": "words", "data.seq_len": 64, "train.global_batch": 1}
    assert main(["batch", write_config(DPO, sizes, {"data.validation": None}), "--step", "1"]) == 0
    out, err = capsys.readouterr()
    prompt = r"prompt '<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n'"
    assert out.splitlines()[-4:] == [
        prompt,
        r"answer 'y<|im_end|>\n'",
        prompt,
        r"answer 'n<|im_end|>\n'",
    ]
    assert not err


def test_plain_texts_may_begin_with_their_prompt():
    chosen, rejected = split_pair({"chosen": "It is blue.", "rejected": "It is green."}, False)
    assert chosen == {"prompt": "It is", "completion": " blue."}
    assert rejected["completion"] == " green."


@pytest.mark.parametrize(
    ("record", "changes", "message"),
    [
        (
            {"prompt": "q", "chosen": "y"},
            {},
            "pairs.jsonl:1: the record needs 'chosen' and 'rejected'",
        ),
        ({"prompt": "q", "chosen": "y", "rejected": ""}, {}, "'rejected' is an answer with no"),
        ({"chosen": "y", "rejected": "n"}, {}, "have to begin alike"),
        (
            {"prompt": "q" * 15, "chosen": "yy", "rejected": "n"},
            {},
            "35 tokens, with its prompt twice",
        ),
        (
            {"prompt": "q" * 17, "chosen": "y", "rejected": "n"},
            {"data.overlong": "truncate"},
            "no pair that fits",
        ),
        (
            {"prompt": "q", "chosen": "y", "rejected": "n"},
            {"data.document_mask": False},
            "must not see",
        ),
        (
            {"prompt": "q", "chosen": "y", "rejected": "n"},
            {"data.format": "chat"},
            "dpo.beta applies only",
        ),
    ],
)
def test_a_pair_that_cannot_be_used_is_refused(record, changes, message):
    Path("pairs.jsonl").write_text(json.dumps(record))
    with pytest.raises(Refusal, match=message):
        Trainer(tiny(DPO, changes))


def test_truncation_takes_from_the_longer_answer(capsys):
    Path("pairs.jsonl").write_text(
        json.dumps({"prompt": "qq", "chosen": "y" * 40, "rejected": "nn"})
    )
    settings = {"data.overlong": "truncate", "train.global_batch": 1, "data.validation": None}
    assert main(["batch", write_config(DPO, settings), "--step", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[-3::2] == [
        f"answer '{'y' * 27}'",
        "answer 'nn<end>'",
    ]


def test_it_is_planned_and_verified():
    config = write_config(DPO, {"lora.rank": 2})
    assert main(["plan", config, "--ranks", "8", "--cluster", "dgx-h100"]) == 0
    assert PASSED in verdict(DPO, {"lora.rank": 2})

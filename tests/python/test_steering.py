"""`data.skip_steps`, `sennit batch` and `debug.check_finite`."""

import re
from pathlib import Path

import numpy as np
import pytest

import sennit
from harness import BATCH, SEQ_LEN, curve, on_ranks, read_tokens, tiny, write_config, write_tokens
from sennit import Refusal, Trainer
from sennit.cli import main

pytestmark = pytest.mark.usefixtures("workspace")


def train(*changes):
    with Trainer(tiny(*changes)) as trainer:
        return [result.loss for result in trainer]


def test_skipped_steps_read_nothing_and_the_others_keep_their_data():
    steady = {"data.shuffle": False, "optimizer.lr_schedule": "constant"}
    tokens, size = read_tokens("train"), BATCH * SEQ_LEN
    tokens[3 * size] = tokens[size]  # a sample's last target is the next one's first token
    write_tokens("without", np.concatenate([tokens[:size], tokens[3 * size :]]))
    tokens[size + 1 : 3 * size] = 60000  # outside the vocabulary
    write_tokens("train", tokens)
    expected = train(steady, {"run.dir": "other", "data.train": "without", "train.steps": 3})

    skipping = {"data.skip_steps": [[2, 3], [6, 9]], "train.max_skipped_steps": 0}
    skipping |= {"checkpoint.every": 1}
    train(steady, skipping, {"train.stop_at": 2})
    train(steady, skipping)
    lines = curve()
    assert [line["loss"] for line in lines] == [expected[0], None, None, *expected[1:], None]
    assert [line["step"] for line in lines if line.get("passed_over")] == [2, 3, 6]
    assert lines[-1]["tokens"] == 3 * size


@pytest.mark.parametrize("steps", [[[5, 4]], [4, 5], [[0, 1]], [[1, 2, 3]]])
def test_bad_ranges_of_steps_are_refused(steps):
    with pytest.raises(Refusal, match=r"data\.skip_steps"):
        tiny({"data.skip_steps": steps})


def printed_batch(capsys, step, *changes):
    assert main(["batch", write_config(*changes), "--step", str(step)]) == 0
    text = capsys.readouterr().out
    return text, np.array([line.split() for line in re.findall(r"(?m)^\d.*", text)], int)


def test_batch_prints_what_was_trained_on_though_the_batch_size_changed(capsys):
    frozen = {"optimizer.lr": 0, "checkpoint.every": 100}
    halved = {"train.global_batch": BATCH // 2}
    losses = train(frozen, {"train.stop_at": 2})
    foretold, fourth = printed_batch(capsys, 4, halved)
    assert "assumes that the run goes on from step 2, in batches of 4" in foretold
    losses += train(frozen, halved)
    assert np.array_equal(printed_batch(capsys, 4)[1], fourth)

    branch = {"run.dir": "branch", "checkpoint.load": "run@2"}
    assert np.array_equal(printed_batch(capsys, 4, halved, branch)[1], fourth)

    for step, size in [(2, {}), (4, halved)]:
        text, ids = printed_batch(capsys, step, halved)
        assert "as run/metrics.jsonl records" in text
        with Trainer(tiny(size, {"run.dir": f"again-{step}"})) as trainer:
            assert trainer.step(ids[:, :-1], ids[:, 1:]).loss == losses[step - 1]


def test_batch_prints_documents_as_quoted_text(capsys):
    write_tokens("text", [*b"one\x1b[2J", 256, *b"two\nlines", *b"." * 200])
    data = {"data.train": "text", "data.tokenizer": "bytes", "data.shuffle": False}
    text, _ = printed_batch(capsys, 1, data)
    assert "sample 0 (epoch 1, from token 0 of text.bin)\n'one\\x1b[2J'\n'two\\nlines'\n" in text


FAULTY_MODEL = """
from sennit.models.llama import Llama

def Faulty(shape):
    model = Llama(shape)
    layer = model.blocks[2]
    forward = layer.forward
    layer.forward = lambda x: forward(x) * 1e30 * 1e30
    return model
"""


def find_fault(layout):
    with pytest.raises(sennit.Error) as failure:
        train(layout, {"model.family": "faulty.py:Faulty", "debug.check_finite": True})
    return str(failure.value)


def check_everywhere(layouts):
    """For each layout: whether checking changes a healthy run, and what it says of a faulty one."""
    checked = {"debug.check_finite": True, "debug.shuffle_order": 1}
    return [(train(layout, checked) == train(layout), find_fault(layout)) for layout in layouts]


def test_check_finite_names_the_first_op_and_changes_nothing_else():
    Path("faulty.py").write_text(FAULTY_MODEL)
    common = {"train.steps": 2, "train.micro_batch": 2}
    layouts = [
        {"parallel.pipeline": 2, "parallel.tensor": 2, "run.precision": "bf16"},
        {"parallel.pipeline": 2, "parallel.zero": 3, "parallel.schedule": "zero-bubble"},
    ]
    first, *others = on_ranks(4, check_everywhere, [common | layout for layout in layouts])
    assert others == [first] * 3
    for same, said in first:
        assert same
        assert re.search(r"of step 1 .* affine \(block 3, F of micro-batch 0, faulty.py:8\)", said)
        assert "in blocks.2 on rank 2 (host" in said

"""Training on token files: formats, blends, validation sets, and data that changes."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from harness import (
    BATCH,
    SEQ_LEN,
    curve,
    learnable_tokens,
    metrics,
    read_tokens,
    tiny,
    write_config,
    write_tokens,
)
from outcomes import assert_matches, observe
from sennit import Refusal, Trainer, load_config
from sennit.cli import main
from sennit.data.prepare import prepare
from test_steering import printed_batch
from test_tokenizer import write_tokenizer

pytestmark = pytest.mark.usefixtures("workspace")
SAVING = {"checkpoint.every": 100}
STILL = {"optimizer.lr": 0, "model.init_std": 0.3}


def blend(**weights):
    return [{"path": path, "weight": weight} for path, weight in weights.items()]


def train(*changes):
    with Trainer(tiny(*changes)) as trainer:
        list(trainer)
        return trainer.summary


def evaluation(validation, *changes):
    return Trainer(tiny(STILL, {"data.validation": validation}, *changes)).evaluate()


def consumed():
    manifest = json.loads(max(Path("run/checkpoints").glob("*/manifest.json")).read_text())
    return {source["path"]: source["samples"] for source in manifest["sources"]}


def test_shards_of_every_kind_train_as_one_file_does():
    llmc, array, bare = np.split(read_tokens("train"), [500, 1001])
    header = np.array([20240520, 1, len(llmc), *[0] * 253], "<i4")
    Path("shard_0.bin").write_bytes(header.tobytes() + llmc.astype("<u2").tobytes())
    np.save("shard_1.npy", array)
    bare.astype("<u2").tofile("shard_2.bin")
    with pytest.raises(Refusal, match=r"shard_2.bin has no header.*data.dtype"):
        train({"data.train": "shard_*"})
    summary = train({"data.train": "shard_*", "data.dtype": "uint16"})
    assert "(1601 tokens in 3 files): 100 samples, 0.48 epochs by the last step" in summary
    train({"run.dir": "whole"})
    assert curve() == curve("whole")


def test_a_trillion_tokens_cost_no_more_to_start_on_than_a_billion():
    def counter(file, name):
        return int(re.search(rf"(?s){name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])

    def cost(documents):
        """The bytes that are read, and the KiB that stay resident, up to the first step's end."""
        lengths, starts = np.full(documents, 10**9, "<i4"), np.arange(documents + 1, dtype="<i8")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
        arrays = lengths, starts[:-1] * 2 * 10**9, starts
        Path("huge.idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
        with Path("huge.bin").open("wb") as data:
            data.truncate(documents * 2 * 10**9)
        config = tiny({"data.train": "huge", "data.validation": 0.01})
        read, resident = counter("io", "rchar"), counter("status", "RssAnon")
        with Trainer(config) as trainer:
            next(iter(trainer))
            assert f"({documents * 10**9} tokens)" in trainer.summary
            assert counter("smaps", r"huge\.idx.*?Rss") == 0
            return counter("io", "rchar") - read, counter("status", "RssAnon") - resident

    (small_read, _), (read, resident) = cost(1), cost(1000)
    Path("huge.bin").unlink()
    assert read < small_read + 10_000
    assert resident < 16_000


def test_a_blend_keeps_its_shares_across_a_resume_and_reports_epochs():
    job = SAVING | {"data.train": blend(train=1, validation=3)}
    summary = train(job, {"run.dir": "unbroken"})
    assert "100 samples, 25% of the blend, 0.12 epochs" in summary
    assert "11 samples, 75% of the blend, 3.27 epochs" in summary
    train(job, {"train.stop_at": 3})
    assert "75% of the blend, 18 consumed, 3.27 epochs" in train(job)
    assert curve() == curve("unbroken")
    assert consumed() == {"train": 12, "validation": 36}
    assert metrics()[-1]["sources"] == [[10, 2], [30, 6]]
    assert metrics()[-1]["epochs"] == 48 / 111


def test_an_epoch_of_a_list_without_weights_has_each_sample_once():
    train(
        SAVING,
        {"data.train": ["train", "validation"], "train.global_batch": 37},
        {"train.steps": None, "train.epochs": 1},
    )
    assert consumed() == {"train": 100, "validation": 11}


def test_a_changed_blend_goes_on_from_the_samples_consumed(capsys):
    write_tokens("third", learnable_tokens(50, seed=3))
    job = SAVING | STILL | {"data.shuffle": False, "data.skip_steps": [[3, 3]]}
    first = job | {"data.train": blend(train=1, validation=1)}
    second = job | {"data.train": blend(third=1, train=3)}
    train(first, {"train.stop_at": 1})
    foretold = printed_batch(capsys, 4, second)[1]
    summary = train(second, {"train.stop_at": 4})
    assert re.search(r"data.train was .*validation.*, and is now .*third", summary)
    assert re.search(r"third .* read from its start", summary)
    train(job, {"data.train": "validation"})
    assert consumed() == {"train": 4 + 18, "validation": 4 + 16, "third": 6}

    def rows(prefix, indices):
        return [read_tokens(prefix)[i * SEQ_LEN :][: SEQ_LEN + 1].tolist() for i in indices]

    fourth = printed_batch(capsys, 4, second)[1]
    assert (
        fourth.tolist() == foretold.tolist() == rows("third", [4, 5]) + rows("train", range(16, 22))
    )
    fifth = printed_batch(capsys, 5, job, {"data.train": "validation"})[1]
    assert fifth.tolist() == rows("validation", [*range(4, 11), 0])
    with Trainer(tiny(STILL, {"run.dir": "again"})) as trainer:
        losses = [trainer.step(ids[:, :-1], ids[:, 1:]).loss for ids in (fourth, fifth)]
    assert losses == [line["loss"] for line in metrics()[3:5]]
    assert main(["batch", write_config(second), "--step", "5"]) == 2
    assert "give the data.train of that step" in capsys.readouterr().err


def test_named_validation_sets_are_reported_apart(capsys):
    sets = {"data.validation": {"held": "validation", "seen": "train"}}
    held, seen = evaluation("validation"), evaluation("train")
    train(STILL, SAVING, sets)
    last = metrics()[-1]
    assert last["validation_losses"] == {"held": held.loss, "seen": seen.loss}
    assert last["validation_loss"] == pytest.approx((11 * held.loss + 100 * seen.loss) / 111)
    assert main(["eval", write_config(STILL, sets)]) == 0
    assert f"held: loss {held.loss:.6f}" in capsys.readouterr().out


def test_a_blend_for_validation_ends_with_its_first_source():
    assert evaluation(blend(train=1, validation=1)).tokens == 22 * SEQ_LEN


def test_a_fraction_is_the_end_of_each_source_and_is_never_trained_on():
    tokens = read_tokens("train")
    write_tokens("start", tokens[: 90 * SEQ_LEN + 1])
    write_tokens("end", tokens[90 * SEQ_LEN :])
    long = {"train.steps": 2 * 90 // BATCH}
    train(long, {"data.validation": 0.1})
    train(long, {"data.train": "start", "data.validation": "end", "run.dir": "apart"})
    assert curve() == curve("apart")
    assert evaluation(0.1, {"data.train": ["train", "validation"]}).tokens == 11 * SEQ_LEN


def test_ranks_share_a_blend_and_its_validation():
    job = {"data.train": blend(train=5, validation=2), "data.validation": 0.1, "train.steps": 3}
    # With the usual eps, Adam makes a whole step of a gradient that is only rounding.
    job["optimizer.eps"] = 1e-3
    assert_matches(observe(2, {0: job})[0], observe(1, {0: job})[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train": ["train", "./train.bin"]}, "train and ./train.bin are the same data"),
        ({"data.train": "validation", "data.validation": 0.99}, "none of the 11 samples"),
        ({"data.validation": {"a": "validation", "b": "absent*"}}, r"no file matches absent\*"),
    ],
)
def test_what_cannot_be_blended_is_refused(change, message):
    with pytest.raises(Refusal, match=message):
        train(change)


def test_a_config_holds_a_blend_of_thousands():
    def sources(count):
        many = blend(**{f"shard-{i}": 0.5 for i in range(count)})
        return load_config(write_config({"data.train": many}))["data.train"]

    assert len(sources(9_900)) == 9_900
    with pytest.raises(Refusal, match="too many values for a config: at most 50000"):
        sources(10_000)


def test_the_files_of_a_glob_agree_on_their_tokenizer():
    Path("a.txt").write_text("to be " * 50)
    prepare(["a.txt"], "part-1")
    prepare(["a.txt"], "part-2", str(write_tokenizer(Path("words"))))
    with pytest.raises(Refusal, match=r"part-1.json\) has the tokenizer bytes, but .*part-2"):
        train({"data.train": "part-*"})
    Path("words").rename("moved")
    with pytest.raises(Refusal, match=r"words does not exist.*data.train \(part-2.json\)"):
        train({"data.train": "part-2"})

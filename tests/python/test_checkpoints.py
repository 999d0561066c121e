"""Saving in the background, the levels, branching, and `sennit checkpoints`."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import curve, files, metrics, on_ranks, tiny
from sennit import Trainer, _core
from sennit._core import Error, Refusal
from sennit.cli import main

pytestmark = pytest.mark.usefixtures("workspace")

EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": "all"}
LEVELS = {
    "checkpoint.every": 5,
    "checkpoint.local.dir": "disks/{node}",
    "checkpoint.local.every": 3,
    "checkpoint.memory.every": 1,
    "train.steps": 12,
}
VERSION_1 = Path(__file__).parent / "version-1"


def train(*changes, steps=None):
    """Leaves after so many steps without saving, as a crash would. Returns the summary."""
    with Trainer(tiny(*changes)) as trainer:
        for _ in itertools.islice(trainer, steps):
            pass
        return trainer.summary


def stored(run="run"):
    return [(it.step, it.level) for it in _core.inspect_steps(run, "disks/{node}", True)]


def shards(run, step):
    folder = Path(run, f"checkpoints/step-{step:08}")
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def remove_memory():
    for report in _core.inspect_steps("run", None, False):
        if report.level == "memory":
            shutil.rmtree(Path(report.path).parents[2])


@pytest.fixture(autouse=True)
def _leave_no_shared_memory(workspace):
    yield
    remove_memory()


def save_both_ways(layouts):
    for name, layout in layouts.items():
        shuffled = {"debug.shuffle_order": 1, "checkpoint.every": 2}
        train(layout, EVERY_STEP, {"run.dir": f"{name}/lazy"})
        train(layout, EVERY_STEP, shuffled, {"run.dir": f"{name}/shuffled"})
        with Trainer(
            tiny(layout, {"run.dir": f"{name}/blocking", "checkpoint.keep": 9})
        ) as trainer:
            for _ in trainer:
                trainer.save()


def test_lazy_saves_hold_what_blocking_ones_do():
    layouts = {
        "zero-0": {"parallel.zero": 0, "data.validation": "validation", "train.eval_every": 3},
        "zero-1": {"parallel.zero": 1},
        "zero-3": {"parallel.zero": 3, "run.precision": "bf16", "model.freeze": ["*embed*"]},
        "tied": {"parallel.pipeline": 2, "model.tie_embeddings": True},
        "tensor": {"parallel.tensor": 2},
    }
    on_ranks(2, save_both_ways, layouts)
    for name, step in itertools.product(layouts, (2, 4, 6)):
        blocking = shards(f"{name}/blocking", step)
        assert len(blocking) == 2
        assert shards(f"{name}/lazy", step) == blocking, (name, step)
        assert shards(f"{name}/shuffled", step) == blocking, (name, step)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_state_of_several_tiles_is_saved_exactly(precision):
    wide = {"model.vocab": 20_011, "model.hidden": 64, "model.layers": 1, "train.steps": 1}
    with Trainer(tiny(wide, {"run.precision": precision, "model.freeze": ["*embed*"]})) as trainer:
        list(trainer)
        trainer.save()
        checkpoint = _core.Checkpoint("run")
        for name in checkpoint.shapes:
            values = np.atleast_2d(trainer.parameter(name))
            saved = checkpoint.read(name, (0, values.shape[0]), (0, values.shape[1]))
            assert np.array_equal(saved, values), name


def resident_bytes_while_saving():
    two_tiles = {"model.vocab": 8000, "model.layers": 1, "train.global_batch": 1}
    sizes = []
    with Trainer(tiny(LEVELS, two_tiles, {"train.steps": 50})) as trainer:
        for _ in trainer:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(pages * os.sysconf("SC_PAGE_SIZE"))
    return sizes


def test_saving_at_every_step_takes_no_more_memory_as_it_goes():
    sizes = on_ranks(1, resident_bytes_while_saving)[0]
    # Each save is 6 MB. Two drains may be under way, with a buffer of 4 MiB each.
    assert max(sizes[20:]) - max(sizes[:20]) < 10 * 2**20
    assert stored()[0] == (50, "shared")


def test_each_level_keeps_its_interval_and_a_resume_takes_the_newest():
    train(LEVELS, {"run.dir": "unbroken"})
    train(LEVELS, steps=7)
    assert stored() == [(7, "memory"), (6, "local"), (5, "shared")]
    assert "of step 7, from the memory level" in train(LEVELS, steps=3)
    assert stored() == [(10, "shared"), (9, "local"), (5, "shared")]
    train(LEVELS, steps=1)
    memory = Path(_core.inspect_steps("run", None, False)[0].path).parents[2]
    assert "of step 11, from the memory level" in train(LEVELS)
    assert not memory.exists()
    assert curve() == curve("unbroken")
    assert shards("run", 12) == shards("unbroken", 12)


def lose_a_node():
    node = os.environ["SENNIT_NODE"] = "ab"[_core.rank()]
    train(LEVELS, {"run.dir": "unbroken"})
    train(LEVELS, steps=7)
    remove_memory()
    if node == "b":
        shutil.rmtree("disks/b")
    return train(LEVELS)


def test_a_lost_node_is_recovered_from_its_partner():
    summary = on_ranks(2, lose_a_node)[0]
    assert "of step 6, from the local level" in summary
    assert "fetched from other nodes" in summary
    assert curve() == curve("unbroken")
    assert shards("run", 12) == shards("unbroken", 12)


def test_an_earlier_run_in_the_same_directory_is_not_resumed():
    train(LEVELS, steps=4)
    shutil.rmtree("run")
    assert "of step" not in train(LEVELS, steps=1)
    assert stored() == [(1, "memory")]


def test_a_duration_is_an_interval():
    train({"checkpoint.every": "1h", "checkpoint.memory": {"every": "0.000001s"}}, steps=1)
    assert stored() == [(1, "memory")]


def test_milestones_are_saved_and_stay():
    settings = {"checkpoint.every": 2, "checkpoint.keep": 1, "train.steps": 10}
    train(settings, {"checkpoint.keep_every": 3, "train.stop_at": 7})
    train(settings)
    assert [step for step, _ in stored()] == [10, 6, 3]


def fail_to_save():
    with Trainer(tiny({"checkpoint.every": 2, "train.steps": 10**6})) as trainer:
        next(iter(trainer))
        trainer.save()
        if trainer.rank == 0:
            Path("run/checkpoints").rename("run/kept")
            Path("run/checkpoints").write_text("in the way")
        with pytest.raises(Error) as failure:
            list(trainer)
        return str(failure.value), trainer.steps_done


def test_a_failed_save_stops_all_ranks_at_one_step():
    first, second = on_ranks(2, fail_to_save)
    assert first == second
    assert "run/checkpoints/step-00000002" in first[0]
    assert first[1] <= 4
    assert Path("run/kept/step-00000001/manifest.json").exists()


@pytest.mark.parametrize("stop", [3, 5, 12])
def test_a_resume_keeps_the_rate_schedule(stop):
    schedule = {"optimizer.warmup_steps": 5, "train.steps": 20, "checkpoint.every": 100}
    train(schedule, {"run.dir": "unbroken"})
    train(schedule, {"train.stop_at": stop})
    train(schedule)
    assert curve() == curve("unbroken")


def test_a_new_rate_schedule_is_applied_and_printed():
    train(EVERY_STEP, {"optimizer.lr_schedule": "constant", "train.stop_at": 3})
    summary = train(EVERY_STEP, {"optimizer.lr_schedule": "linear", "optimizer.min_lr": 0.001})
    assert "optimizer.lr_schedule was constant, and is now linear" in summary
    assert [metrics()[i]["lr"] for i in (2, 5)] == pytest.approx([0.01, 0.001])


def test_a_branch_goes_on_from_its_step_and_then_from_its_own():
    train(EVERY_STEP)
    before = files("run")
    branch = {"run.dir": "branch", "checkpoint.load": "run@2"}
    assert "of step 2, from run/" in train(EVERY_STEP, branch, {"train.stop_at": 4})
    assert "of step 4, from branch/" in train(EVERY_STEP, branch)
    assert curve("branch") == curve()[2:]
    assert shards("branch", 6) == shards("run", 6)
    assert files("run") == before


def test_load_only_takes_the_weights_and_starts_at_step_1():
    with Trainer(tiny(EVERY_STEP, {"model.freeze": ["*embed*"]})) as trainer:
        list(trainer)
        weights = {name: trainer.parameter(name) for name in _core.Checkpoint("run").shapes}
    branch = {"run.dir": "branch", "checkpoint.load": "run", "checkpoint.load_only": "weights"}
    with Trainer(tiny(branch)) as trainer:
        assert all(np.array_equal(trainer.parameter(name), weights[name]) for name in weights)
        assert next(iter(trainer)).step == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"checkpoint.load": "run@9"}, "checkpoint.load: run holds no checkpoint of step 9"),
        ({"checkpoint.load": "absent"}, "checkpoint.load: absent does not exist"),
        ({"checkpoint.load": "run", "model.ffn": 60}, "model.ffn is 50 there"),
        ({"checkpoint.load": "./run@1", "run.dir": "run"}, "set a new run.dir"),
        ({"checkpoint.load_only": "weights"}, "needs checkpoint.load"),
        ({"checkpoint.memory.every": 1}, "checkpoint.every is 0"),
        ({"checkpoint.every": 1, "checkpoint.local.every": 1}, "checkpoint.local.dir is required"),
        ({"checkpoint.every": 1, "checkpoint.local.dir": "train.bin"}, "check checkpoint.local"),
    ],
)
def test_refusals(changes, words):
    train(EVERY_STEP, steps=1)
    with pytest.raises(Refusal, match=words):
        train({"run.dir": "other"}, changes)


def test_the_command_lists_and_verifies(capsys):
    train(LEVELS, {"checkpoint.keep_every": 5}, steps=7)
    assert main(["checkpoints", "run", "--verify"]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[:2] for row in rows] == [["7", "memory"], ["6", "local"], ["5", "shared"]]
    assert rows[2].endswith("(milestone, verified)")

    victim = Path("run/checkpoints/step-00000005/rank-00000.safetensors")
    raw = bytearray(victim.read_bytes())
    raw[len(raw) // 2] ^= 1
    victim.write_bytes(raw)
    assert main(["checkpoints", "run"]) == 0
    assert main(["checkpoints", "run", "--verify"]) == 1
    assert f"{victim} is damaged" in capsys.readouterr().err
    assert main(["checkpoints", "absent"]) == 2


def test_training_resumes_from_format_version_1():
    """Two ranks saved step 3 of this run, and then logged the steps that follow."""
    shutil.copytree(VERSION_1, "run")
    small = {"model.layers": 1, "model.hidden": 8, "model.heads": 2, "model.ffn": 12}
    summary = train(small)
    assert "of step 3" in summary
    assert "read from its start" not in summary
    for key in ("step", "tokens", "lr", "loss", "grad_norm"):
        expected = [line[key] for line in metrics(VERSION_1)]
        assert [line[key] for line in metrics()] == pytest.approx(expected, rel=1e-5)

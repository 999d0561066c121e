"""Islands (DiLoCo): jobs of their own that meet in the run directory."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, ROOT, SEQ_LEN, finish, metrics, read_tokens, run_sennit, start, tiny
from harness import write_config as write_tiny
from modern_models import FAMILIES, with_every_expert
from sennit import Refusal, Trainer, _core
from sennit.cli import main
from sennit.planner.plan import predict

pytestmark = pytest.mark.usefixtures("workspace")
INNER = {"model.layers": 2, "data.shuffle": False, "optimizer.eps": 1e-2, "train.steps": 5}
INNER |= {"checkpoint.every": 100}
ISLANDS = {"islands.count": 2, "islands.every": 2}
# One process can then play each island in its turn.
ALONE = ISLANDS | {"islands.min_count": 1, "islands.wait": "0.05s"}


def write_config(*changes):
    return write_tiny(INNER, ISLANDS, *changes)


def island(index, *overrides, ranks=1):
    words = "train", "run.yaml", f"islands.index={index}", *overrides
    return start("-m", "sennit", *words, ranks=ranks)


def train_alone(index, *changes):
    with Trainer(tiny(INNER, ALONE, {"islands.index": index}, *changes)) as trainer:
        return list(trainer)


def weights(run):
    saved = _core.Checkpoint(run)
    shapes = {name: (1, *shape)[-2:] for name, shape in saved.shapes.items()}
    return {x: saved.read(x, (0, r), (0, c)).ravel() for x, (r, c) in shapes.items()}


def rounds(run="run"):
    return [json.loads(file.read_text()) for file in sorted(Path(run, "rounds").iterdir())]


def members(run="run"):
    return [[each["island"] for each in round_["members"]] for round_ in rounds(run)]


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


def assert_near(ours, theirs, first, tolerance):
    for name, wanted in theirs.items():
        moved = np.linalg.norm(wanted - first[name])
        rounding = np.finfo(np.float32).eps * np.linalg.norm(wanted)
        assert np.linalg.norm(ours[name] - wanted) <= tolerance * moved + rounding, name


def diloco(delay):
    """The first and the last anchor, by ordinary runs and NumPy."""
    trainers = [Trainer(tiny(INNER, {"run.dir": f"plain-{index}"})) for index in range(2)]
    tokens, shapes = read_tokens("train"), trainers[0].parameters()

    def weights_of(trainer):
        return {name: trainer.parameter(name).ravel().astype("f8") for name in shapes}

    def take_up(kept):
        for trainer in trainers:
            for name, own in weights_of(trainer).items():
                mixed = kept * own + (1 - kept) * anchor[name]
                trainer.set_parameter(name, mixed.reshape(shapes[name]))

    first, anchor = weights_of(trainers[0]), weights_of(trainers[0])
    momentum = dict.fromkeys(shapes, 0)
    for step in range(1, 6):
        for index, trainer in enumerate(trainers):
            samples = range(((step - 1) * 2 + index) * BATCH, ((step - 1) * 2 + index + 1) * BATCH)
            rows = np.array([tokens[i * SEQ_LEN :][: SEQ_LEN + 1] for i in samples])
            trainer.step(rows[:, :-1], rows[:, 1:])
        if delay and step in (3, 5):
            take_up(0.5)
        if step in (2, 4, 5):
            local = [weights_of(trainer) for trainer in trainers]
            for name in shapes:
                change = anchor[name] - (local[0][name] + local[1][name]) / 2
                momentum[name] = 0.9 * momentum[name] + change
                anchor[name] -= 0.7 * (change + 0.9 * momentum[name])
            if not delay:
                take_up(0)
    return first, anchor


@pytest.mark.parametrize("delay", [0, 1])
def test_islands_take_nesterovs_step_on_their_mean_change_and_resume_to_the_bit(delay):
    config = write_config({"islands.delay": delay})
    output = run_sennit("train", config).stdout
    assert "island 1: done at step 5" in output
    first, last = diloco(delay)
    assert_near(weights("run"), last, first, 1e-4)
    assert members() == 3 * [[0, 1]]
    for index in range(2):
        assert_same_bits(weights(f"run/island-{index}"), weights("run"))

    for stop in (2, 3):
        run_sennit("train", config, "run.dir=again", f"train.stop_at={stop}")
    run_sennit("train", "again")
    assert_same_bits(weights("again"), weights("run"))
    assert rounds("again") == rounds()


def test_int8_moves_a_quarter_of_the_bytes_as_planned_and_nearly_the_same_weights():
    config = write_config({"islands.compress": "int8"})
    run_sennit("train", config)
    first, last = diloco(0)
    assert_near(weights("run"), last, first, 0.02)
    assert_same_bits(weights("run/island-0"), weights("run/island-1"))

    cluster = (ROOT / "python/sennit/planner/clusters/dgx-h100.yaml").read_text()
    Path("slow.yaml").write_text(
        cluster.replace("links:\n", "links:\n  storage: {bandwidth: 1MB, latency_us: 0}\n")
    )
    int8 = INNER | ISLANDS | {"islands.compress": "int8", "run.device": None}
    plan, count = predict(tiny(int8), 1, "slow.yaml"), sum(map(len, first.values()))
    planned, moved = plan["islands"]["round_bytes"], metrics("run/island-0")[1]["round_bytes"]
    assert 2 * count < planned < 2.15 * count
    assert planned < moved < planned + 6000  # two indices
    idle = planned / 1e6
    assert plan["islands_idle_fraction"] == pytest.approx(idle / (idle + 2 * plan["step_seconds"]))


def test_islands_of_different_layouts_agree_on_each_anchor():
    model = with_every_expert(FAMILIES["deepseek_v3"]) | {"router.bias_rate": 0.01}
    write_tiny(INNER, ISLANDS, {"model.tie_embeddings": True, "train.micro_batch": 2})
    sparse = [f"{key}={json.dumps(value)}" for key, value in model.items()]
    first = "parallel.tensor=2", "parallel.zero=3", "parallel.expert=2", "offload.optimizer=cpu"
    jobs = [
        island(0, *sparse, *first, ranks=4),
        island(1, *sparse, "parallel.pipeline=2", "parallel.zero=0", ranks=4),
    ]
    for job in jobs:
        finish(job)
    run_sennit("train", "run.yaml", *sparse, "run.dir=single")
    assert_near(weights("run"), weights("single"), weights("single@0"), 1e-3)
    assert_same_bits(weights("run/island-0"), weights("run/island-1"))


def test_the_mean_is_weighted_by_counted_tokens():
    Path("own.py").write_text(f"""
import sys, numpy as np, sennit
index = int(sys.argv[1])
rows = np.arange({BATCH * SEQ_LEN}).reshape({BATCH}, -1) % (50 + index)
targets = np.where(np.arange({SEQ_LEN}) < (4, 12)[index], rows, -100)
alone = {{"islands": None, "run.dir": str(index)}}
settings = {{"islands.index": index}} if sys.argv[2:] else alone
with sennit.Trainer(sennit.load_config("run.yaml", settings)) as trainer:
    trainer.step(rows, targets)
""")
    write_config({"train.steps": 1, "islands.outer_lr": 1, "islands.outer_momentum": 0})
    for job in [start("own.py", k, *more) for k in "01" for more in ([], ["island"])]:
        finish(job)
    mean = {name: 0.25 * each + 0.75 * weights("1")[name] for name, each in weights("0").items()}
    assert_near(weights("run"), mean, weights("run@0"), 1e-4)


@pytest.mark.parametrize("delay", [0, 1])
def test_an_island_joins_from_the_newest_anchor_and_a_replay_has_the_same_bits(delay):
    long = {"train.steps": 30, "islands.delay": delay, "checkpoint.keep": 2}
    results = train_alone(0, long, {"train.stop_at": 7})
    results += train_alone(1, long, {"train.stop_at": 27})
    results += train_alone(0, long)
    assert [each.step for each in results] == [*range(1, 8), *range(7, 28), *range(27, 31)]
    assert results[7].first_sample == (6 * 2 + 1) * BATCH
    assert len({each.first_sample for each in results}) == len(results)
    assert members() == 3 * [[0]] + 10 * [[1]] + 2 * [[0]]
    joined = [each["members"][0].get("joined_at") for each in rounds()]
    assert [step for step in joined if step is not None] == [0, 6, 26]
    assert [each.name for each in Path("run/changes").iterdir()] == ["00000015"]
    assert len(list(Path("run/checkpoints").iterdir())) == 2

    run_sennit("train", write_config(long), "run.dir=again", "islands.replay=run")
    assert rounds("again") == rounds()
    assert_same_bits(weights("again"), weights("run"))
    run_sennit("train", "run.yaml", "run.dir=part", "islands.replay=run", "train.stop_at=3")
    other = run_sennit("train", "part", "train.steps=3", status=2)
    assert "round 2 cannot be as in run" in other.stderr


def test_an_island_that_falls_behind_catches_up_from_the_changes():
    settings = INNER | ALONE | {"train.steps": 8}
    with Trainer(tiny(settings, {"islands.index": 0})) as fast:
        with Trainer(tiny(settings, {"islands.index": 1})) as frozen:
            for _ in range(4):
                result = fast.step()
            assert result.round_members == [0]
            assert frozen.step().step == 1
            assert frozen.steps_done == 4
            for name in fast.parameters():
                assert np.array_equal(frozen.parameter(name), fast.parameter(name))

        fast.step(), fast.step()
        [file] = Path("run/changes/00000003").glob("*/rank-00000.bin")
        file.write_bytes(file.read_bytes()[::-1])
        with pytest.raises(_core.Error, match=r"changes of round 3.*rank-00000.bin.*checksum"):
            Trainer(tiny(settings, {"islands.index": 1}))


def test_too_few_islands_save_and_wait_and_a_signal_still_stops_them():
    write_config({"islands.wait": "0.1s", "run.timeout": "1s", "train.steps": 2})
    job = island(0, ranks=2)
    assert "waits at step 2, until islands.min_count, 2," in job.stderr.readline()
    time.sleep(5)  # for which a hang would have ended it
    assert _core.Checkpoint("run/island-0").step == 2
    job.send_signal(signal.SIGUSR1)
    finish(job, 75)

    finish(island(1))
    finish(island(0))
    assert members() == [[0, 1]]
    assert_same_bits(weights("run/island-0"), weights("run"))


def test_a_run_may_grow_while_an_island_waits_at_its_old_end():
    write_config({"islands.wait": "0.1s", "train.steps": 1})
    job = island(0)
    assert "waits at step 1" in job.stderr.readline()
    job.send_signal(signal.SIGUSR1)
    finish(job, 75)
    run_sennit("train", "run.yaml", "train.steps=4")
    assert [each["members"][0]["tokens"] for each in rounds()] == 2 * [2 * BATCH * SEQ_LEN]


def test_frozen_weights_tie_the_islands_to_one_precision():
    train_alone(0, {"model.freeze": ["embed.*"], "train.stop_at": 1})
    with pytest.raises(Refusal, match=r"run\.precision is fp32 there, and bf16 here"):
        train_alone(1, {"model.freeze": ["embed.*"], "run.precision": "bf16"})


def test_a_change_that_is_not_finite_is_never_a_member():
    with Trainer(tiny(INNER, ALONE, {"islands.index": 0})) as trainer:
        trainer.step()
        trainer.set_parameter("head.norm.weight", np.full(32, np.inf))
        with pytest.raises(_core.Error, match=r"head\.norm\.weight is not finite"):
            trainer.step()
    train_alone(1)
    assert members() == 3 * [[1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"islands.every": 3}, "islands.every is 2 there, and 3 here"),
        ({"islands.outer_lr": 1}, "islands.outer_lr is 0.7 there"),
        ({"data.train": "documents"}, "data.train is 100 samples with the fingerprint"),
        ({"train.global_batch": 4}, "train.global_batch is 8 there"),
        ({"model.hidden": 16}, "holds another model: .*model.hidden is 32 there"),
        ({"islands.index": None}, "one of 2 islands; set islands.index"),
        ({"islands.index": 2}, "islands.index is 2, but must be below islands.count"),
        ({"islands.delay": 2}, "must be below islands.every"),
        ({"islands.count": 1}, "islands.every needs an islands.count above 1"),
        ({"checkpoint.load": "run"}, "set checkpoint.load_only"),
        ({"islands.replay": "nowhere"}, "nowhere has no rounds"),
    ],
)
def test_an_island_that_does_not_fit_is_refused_by_name(change, message):
    train_alone(0, {"train.stop_at": 2})
    with pytest.raises(Refusal, match=message):
        train_alone(1, change)


def test_a_run_without_islands_or_without_its_anchors_is_refused():
    with Trainer(tiny(INNER, {"run.dir": "plain"})) as trainer:
        trainer.save()
    with pytest.raises(Refusal, match="plain holds a run without islands"):
        train_alone(0, {"run.dir": "plain"})
    train_alone(0, {"train.stop_at": 3})
    shutil.rmtree("run/checkpoints")
    with pytest.raises(Refusal, match="run/checkpoints has no anchor"):
        train_alone(0)


def test_the_commands_take_a_run_of_islands(capsys):
    settings = {"data.validation": "validation", "lora.rank": 2, "model.vocab": 257}
    settings |= {"data.tokenizer": "bytes"}
    train_alone(0, settings, {"train.stop_at": 3})
    last = train_alone(1, settings)[-1]
    shutil.copytree("run/island-1", "best")
    assert main(["eval", "run"]) == main(["eval", "best"]) == 0
    assert capsys.readouterr().out.count(f"loss {last.validation_loss:.6f}") == 2
    assert main(["export", "run", "-o", "shared"]) == 0
    assert "exported step 5" in capsys.readouterr().out

    assert main(["report", "run"]) == 0
    page = Path("report.html").read_text()
    assert "run/island-0" in page
    assert '"text":[["member","absent","absent"],["absent","joined","member"]]' in page

    assert main(["train", "best"]) == 2
    assert main(["train", "run/island-0"]) == 0
    assert "joins after round 3, at step 5" in capsys.readouterr().out

    config = write_config(settings, {"run.dir": "new"})
    assert main(["batch", config, "islands.index=1", "--step", "3"]) == 0
    assert f"{5 * BATCH} to {6 * BATCH - 1}" in capsys.readouterr().out
    assert main(["submit", config, "--nodes", "1", "--dry-run"]) == 0
    scripts = capsys.readouterr().out
    assert all(f"--job-name=new-island-{index}" in scripts for index in range(2))
    assert main(["verify", config]) == 0

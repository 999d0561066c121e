"""TensorBoard, Weights & Biases, and what `sennit train` prints as it goes."""

import math
import struct
import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from harness import metrics, run_sennit, tiny, write_config
from sennit import Refusal, Trainer, trackers
from sennit.cli import progress

pytestmark = pytest.mark.usefixtures("workspace")

BOARD = {"log.tensorboard": True}


def train(*changes):
    with Trainer(tiny(*changes)) as trainer:
        list(trainer)


def read_events(file):
    content = file.read_bytes()
    while content:
        [size] = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


def as_tensorboard_shows():
    """Scalars by step, for a reader that forgets what a restart replaces."""
    shown = {}
    for file in sorted(Path("run/tensorboard").iterdir()):
        for event in read_events(file):
            if event.session_log.status == SessionLog.START:
                shown = {step: values for step, values in shown.items() if step < event.step}
            elif event.HasField("summary"):
                assert event.step not in shown
                shown[event.step] = {v.tag: v.simple_value for v in event.summary.value}
    return shown


def test_tensorboard_has_each_step_once_across_a_crash():
    settings = BOARD | {"checkpoint.every": 2, "data.validation": "validation"}
    settings |= {"log.parameter_norms_every": 3, "data.skip_steps": [[4, 4]]}
    settings |= {
        "data.train": [{"path": "train", "weight": 3}, {"path": "validation", "weight": 1}]
    }
    with Trainer(tiny(settings)) as trainer:
        assert not Path("run/tensorboard").exists()
        next(result for result in trainer if result.step == 3)
        assert 1 in as_tensorboard_shows()  # while it runs
    assert list(as_tensorboard_shows()) == [1, 2, 3]
    run_sennit("train", write_config(settings, {"optimizer.lr": 0.02}), ranks=2)

    shown, lines = as_tensorboard_shows(), metrics()
    assert list(shown) == [1, 2, 3, 4, 5, 6]
    assert "sources" in lines[0] and "sources" not in shown[1]
    for field in ("loss", "grad_norm", "lr", "tokens_per_second"):
        logged = [math.nan if line[field] is None else line[field] for line in lines]
        assert [values[field] for values in shown.values()] == pytest.approx(logged, nan_ok=True)
    assert shown[6]["validation_loss"] == pytest.approx(lines[5]["validation_loss"])
    norm = lines[5]["gradient_norms"]["blocks.0.up.weight"]
    assert shown[6]["gradient_norms/blocks.0.up.weight"] == pytest.approx(norm)


def test_a_tracker_that_fails_is_dropped_and_training_goes_on(monkeypatch, capsys):
    def fill_the_disk(writer):
        raise OSError("No space left on device")

    monkeypatch.setattr(EventsWriter, "flush", fill_the_disk)
    train(BOARD)
    assert len(metrics()) == 6
    assert capsys.readouterr().err.count("log.tensorboard has failed") == 1


def test_a_missing_package_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(Refusal, match="log.wandb needs .* `pip install wandb`"):
        train({"log.wandb": "project"})
    assert not Path("run/metrics.jsonl").exists()


def test_a_tracker_that_cannot_start_does_not_end_the_run(capsys):
    Path("run").mkdir()
    Path("run/tensorboard").touch()
    train(BOARD)
    assert len(metrics()) == 6
    assert "log.tensorboard could not start" in capsys.readouterr().err


def mock_wandb(monkeypatch, init):
    module = SimpleNamespace(init=init, Settings=dict, __spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", module)


def test_a_service_that_is_down_gets_every_step_once_it_is_back(monkeypatch, capsys):
    is_back, has_started, tries, logged = threading.Event(), threading.Event(), [], []

    def init(**settings):
        tries.append(settings["id"])
        if len(tries) < 3:
            is_back.wait()
            raise ConnectionError("503 Service Unavailable")
        has_started.set()
        return SimpleNamespace(step=0, log=lambda _, step, commit: logged.append(step), finish=int)

    mock_wandb(monkeypatch, init)
    monkeypatch.setattr(trackers, "_SECONDS_BETWEEN_STARTS", 0)
    with Trainer(tiny({"log.wandb": "project"})) as trainer:
        assert len(list(trainer)) == 6
        is_back.set()
        assert has_started.wait(600)
    assert logged == [1, 2, 3, 4, 5, 6] and len(set(tries)) == 1
    assert capsys.readouterr().err.count("will keep trying: 503") == 1


def test_a_service_that_never_answers_holds_up_neither_a_step_nor_the_end(monkeypatch, capsys):
    is_over = threading.Event()
    mock_wandb(monkeypatch, lambda **settings: is_over.wait())
    monkeypatch.setattr(trackers, "_SECONDS_TO_CLOSE", 0)
    train({"log.wandb": "project"})
    is_over.set()
    assert len(metrics()) == 6
    assert "log.wandb has failed" in capsys.readouterr().err


def steps_that_take(*seconds):
    same = {"loss": 1.5, "grad_norm": 1, "lr": 0.1, "tokens_per_second": 9000}
    same |= {"skipped": False, "passed_over": False, "validation_loss": 2.5}
    same |= {"validation_losses": {}, "validation_loss_ema": None, "validation_metrics": {}}
    same |= {"initial_validation_loss": None, "mfu": None, "metrics": {}}
    return [SimpleNamespace(step=i, step_seconds=s, **same) for i, s in enumerate(seconds, 1)]


@pytest.mark.parametrize("columns", [None, 100])
def test_progress_tells_the_time_left_however_long_a_step_takes(columns, monkeypatch, capsys):
    monkeypatch.setattr(progress, "terminal_columns", lambda: columns)
    monkeypatch.setenv("TERM", "xterm")
    progress.show_progress(steps_that_take(999, 60, 120), 0, 1003)
    said = capsys.readouterr().out
    assert "step 2/1003  loss 1.5000  grad norm 1  lr 0.1  9,000 tokens/s  16:41:00 left" in said
    assert ("\x1b[" in said) == ("━" in said) == (columns is not None)
    assert "1d 1h left" in said.rstrip().splitlines()[2 if columns is None else -2]

"""TensorBoard and Weights & Biases, which get copies of the lines of metrics.jsonl."""

import importlib.util
import json
import math
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from sennit._core import Refusal, rank
from sennit.config import Config

# These locate a step's data, and make no curve.
_UNPLOTTED = ("step", "first_sample", "samples", "sources")
_SECONDS_BETWEEN_FLUSHES = 10


class _Tracker(Protocol):
    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    """Writes in the caller's thread, where a full disk is an error and not a queue that hangs."""

    def __init__(self, config: Config, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder = Path(config["run.dir"], "tensorboard").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self._new_event, self._flush_due = Event, 0.0
        # The name has the time in seconds, and a later start within that second must sort last.
        self._file = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # TensorBoard then forgets what a job that crashed had logged from this step on.
        restart = SessionLog(status=SessionLog.START)
        self._file.write_event(Event(wall_time=time.time(), step=first_step, session_log=restart))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        event = self._new_event(wall_time=time.time(), step=step, summary={"value": values})
        self._file.write_event(event)
        if time.monotonic() >= self._flush_due:
            self._file.flush()  # which syncs
            self._flush_due = time.monotonic() + _SECONDS_BETWEEN_FLUSHES

    def close(self) -> None:
        self._file.close()


class _WeightsAndBiases:
    """One run of theirs for each run directory, however often the job starts."""

    def __init__(self, config: Config, first_step: int) -> None:
        import wandb

        folder = Path(config["run.dir"]).absolute()
        id_file = folder / "wandb" / "run-id"
        # A run that starts afresh would find all its steps taken.
        if first_step == 1 or not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(secrets.token_hex(8))
        self._run = wandb.init(
            project=config["log.wandb"],
            name=folder.name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=folder,
            config=config._sections,
            settings=wandb.Settings(console="off"),
        )
        self._next_step = self._run.step

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if step >= self._next_step:  # it would warn of each that a job that crashed had logged
            self._run.log(dict(scalars), step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, tuple[Callable[[Config, int], _Tracker], str, str]] = {
    "log.tensorboard": (_TensorBoard, "tensorboardX", "check run.dir"),
    "log.wandb": (
        _WeightsAndBiases,
        "wandb",
        "run `wandb login`, or set WANDB_MODE=offline where there is no network",
    ),
}


class Trackers:
    """Those that a config asks for, on rank 0. One that fails is dropped, and training goes on."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._wanted = {key: kind for key, kind in _KINDS.items() if config[key] and rank() == 0}
        self._open: dict[str, _Tracker] = {}
        for key, (_, package, _) in self._wanted.items():
            if importlib.util.find_spec(package) is None:
                raise Refusal(f"{key} needs a package that is missing; run `pip install {package}`")

    def start(self, first_step: int) -> None:
        for key, (kind, _, remedy) in self._wanted.items():
            try:
                self._open[key] = kind(self._config, first_step)
            except Exception as error:  # These libraries' errors share no narrower base.
                self.close()
                raise Refusal(f"{key} could not start: {error}; {remedy}") from None

    def log(self, line: str) -> None:
        if not self._open:
            return
        fields = json.loads(line)
        scalars = dict(_flatten({k: v for k, v in fields.items() if k not in _UNPLOTTED}))
        self._each(lambda tracker: tracker.log(fields["step"], scalars))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())
        self._open.clear()

    def _each(self, call: Callable[[_Tracker], None]) -> None:
        for key, tracker in list(self._open.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._open[key]
                warning = f"{key} has failed, and gets no more of metrics.jsonl: {error}"
                print(f"sennit: warning: {warning}", file=sys.stderr, flush=True)


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, math.nan if value is None else float(value)

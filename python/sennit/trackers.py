"""TensorBoard and Weights & Biases, which get copies of the lines of metrics.jsonl."""

import importlib.util
import itertools
import json
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from sennit._core import Refusal, rank
from sennit.config import Config
from sennit.output import warn

# These locate a step's data, and make no curve.
_UNPLOTTED = ("step", "first_sample", "samples", "sources")
_SECONDS_BETWEEN_FLUSHES = 10
_SECONDS_BETWEEN_STARTS = 60
_SECONDS_TO_CLOSE = 45  # The job's srun waits a minute for its last rank.
_MOST_WAITING_LINES = 10_000


class _Tracker(Protocol):
    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    """Writes in the caller's thread, where a full disk is an error and not a queue that hangs."""

    def __init__(self, config: Config, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder = Path(config._job_dir, "tensorboard").absolute()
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
    """One run of theirs for each run directory, however often the job starts.

    A thread of its own makes the calls, so that no step waits for the service.
    """

    def __init__(self, config: Config, first_step: int) -> None:
        self._config, self._folder = config, Path(config._job_dir).absolute()
        id_file = self._folder / "wandb" / "run-id"
        # A run that starts afresh would find all its steps taken.
        if first_step == 1 or not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(secrets.token_hex(8))
        self._id = id_file.read_text().strip()
        self._lines: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self._thread.start()

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._failure:
            raise self._failure
        self._lines.put((step, dict(scalars)))
        if self._lines.qsize() > _MOST_WAITING_LINES:
            with suppress(queue.Empty):
                self._lines.get_nowait()

    def close(self) -> None:
        self._lines.put(None)
        self._closing.set()
        self._thread.join(_SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            raise TimeoutError(f"it has not answered for {_SECONDS_TO_CLOSE} seconds")
        if self._failure:
            raise self._failure

    def _serve(self) -> None:
        try:
            if (run := self._start()) is None:
                return
            next_step = run.step
            for step, scalars in iter(self._lines.get, None):
                if step >= next_step:  # It would warn of each that a job that crashed had logged.
                    run.log(scalars, step=step, commit=True)
            run.finish()
        except Exception as error:
            self._failure = error

    def _start(self) -> Any:
        """Tries until the service answers, or gives None when training ends first."""
        import wandb

        settings = wandb.Settings(console="off")
        if hasattr(settings, "finish_timeout"):  # Else Python's exit waits for the last upload.
            settings.finish_timeout = _SECONDS_TO_CLOSE
        for attempt in itertools.count():
            try:
                return wandb.init(
                    project=self._config["log.wandb"],
                    name=self._folder.name,
                    id=self._id,
                    resume="allow",
                    dir=self._folder,
                    config=self._config._sections,
                    settings=settings,
                )
            except Exception as error:
                if attempt == 0:
                    warn(
                        f"log.wandb could not start, and will keep trying: {error}; run `wandb "
                        "login`, or set WANDB_MODE=offline where there is no network"
                    )
            if self._closing.wait(_SECONDS_BETWEEN_STARTS):
                break
        return None


_KINDS: dict[str, tuple[Callable[[Config, int], _Tracker], str]] = {
    "log.tensorboard": (_TensorBoard, "tensorboardX"),
    "log.wandb": (_WeightsAndBiases, "wandb"),
}


def check_trackers(config: Config) -> None:
    """A missing package is the one fault of a tracker that never passes."""
    for key, (_, package) in _KINDS.items():
        if config[key] and importlib.util.find_spec(package) is None:
            raise Refusal(f"{key} needs a package that is missing; run `pip install {package}`")


class Trackers:
    """Those that a config asks for, on rank 0. One that fails is dropped, and training goes on."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._wanted = {key: kind for key, (kind, _) in _KINDS.items() if config[key]}
        self._open: dict[str, _Tracker] = {}
        if rank() == 0:
            check_trackers(config)

    def start(self, first_step: int) -> None:
        for key, kind in self._wanted.items() if rank() == 0 else ():
            try:
                self._open[key] = kind(self._config, first_step)
            except Exception as error:  # These libraries' errors share no narrower base.
                warn(f"{key} could not start, and gets none of metrics.jsonl: {error}")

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
                warn(f"{key} has failed, and gets no more of metrics.jsonl: {error}")


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, math.nan if value is None else float(value)

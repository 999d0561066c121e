"""What a run directory holds for a report. It may belong to a job that is still running."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sennit._core import Refusal
from sennit.files import read_json

Column: TypeAlias = NDArray[np.float64]
Rounds: TypeAlias = dict[int, dict[int, bool]]
"""By round, its members, and whether each had joined afresh after the run's start."""

_FIELDS = {
    *("step", "tokens", "skipped", "loss", "grad_norm", "lr", "tokens_per_second"),
    *("validation_loss", "validation_loss_ema", "attention_peak", "clipped_heads"),
}
_PREFIXES = ("model/", "validation/")
_GROUPS = {"validation_losses", "expert_load", "idle_experts", "weight_norms", "gradient_norms"}


@dataclass(frozen=True)
class Series:
    """A field on the steps that log it, with NaN where it is not finite."""

    steps: Column
    values: Column

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, kept: NDArray[np.bool_]) -> "Series":
        return Series(self.steps[kept], self.values[kept])

    def finite(self) -> "Series":
        return self.where(np.isfinite(self.values))


@dataclass(frozen=True)
class Job:
    """What run.json says of a run's latest start, and each trace of the start that made it."""

    ranks: int
    pipeline: int
    device: str
    summary: str
    config: str
    model: dict[str, Any]
    memory: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Trace:
    path: Path
    step: int
    job: Job
    events: list[dict[str, Any]]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    metrics: dict[str, Series]
    """By field. The members of an object are FIELD/NAME, as the trackers have them."""
    job: Job | None
    trace: Trace | None
    """The latest."""

    def __getitem__(self, field: str) -> Series:
        return self.metrics.get(field, Series(np.empty(0), np.empty(0)))

    def group(self, field: str) -> dict[str, Series]:
        return {
            name.removeprefix(f"{field}/"): series
            for name, series in self.metrics.items()
            if name.startswith(f"{field}/")
        }

    def tokens_at(self, steps: Column) -> Column:
        known = self["tokens"].finite()
        if not known:
            return np.full(len(steps), math.nan)
        return np.asarray(np.interp(steps, np.append(0, known.steps), np.append(0, known.values)))


def read_run(folder: Path, name: str) -> Run:
    about = folder / "run.json"
    metrics = _read_metrics(folder / "metrics.jsonl")
    job = _job(read_json(about), about) if about.exists() else None
    return Run(name, folder, metrics, job, _read_trace(folder))


def island_folders(run: Path) -> list[Path]:
    """Those that have logged a step, by their indices."""
    return list(_numbered(log.parent for log in run.glob("island-*/metrics.jsonl")).values())


def read_rounds(run: Path) -> Rounds:
    rounds = {}
    for file in sorted(run.glob("rounds/*.json")):
        fields = read_json(file)
        with reading(file):
            members = {int(m["island"]): m.get("joined_at", 0) > 0 for m in fields["members"]}
            rounds[int(fields["round"])] = members
    return rounds


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """JSON of the wrong shape becomes an error that names its file."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        fault = f"{file} is not as Sennit wrote it ({error!r})"
        raise Refusal(f"{fault}; move it away to go without") from None


def _numbered(paths: Iterable[Path]) -> dict[int, Path]:
    """Those that are named WORD-NUMBER, in the order of their numbers."""
    named = ((path.name.removesuffix(".json").partition("-")[2], path) for path in paths)
    return dict(sorted((int(digits), path) for digits, path in named if digits.isdecimal()))


def _read_metrics(file: Path) -> dict[str, Series]:
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    for field, step, value in _parse(line):
                        pairs[field].extend((step, value))
                except (ValueError, TypeError, OverflowError, RecursionError) as error:
                    if line.strip() and line.endswith(b"\n"):  # or a job is still writing it
                        raise Refusal(f"{file}:{number} is not a step's line: {error}") from None
    except (FileNotFoundError, NotADirectoryError):
        raise Refusal(f"{file.parent} is not a run directory: it has no {file.name}") from None
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None
    return {field: Series(*np.frombuffer(each).reshape(-1, 2).T) for field, each in pairs.items()}


def _parse(line: bytes) -> list[tuple[str, float, float]]:
    """Each field that the page shows, with its step and value."""
    fields = json.loads(line)
    if not isinstance(fields, dict) or not isinstance(fields.get("step"), int):
        raise ValueError("it has no whole number as its step")
    step, found = float(fields["step"]), []
    if fields.get("passed_over"):  # Such a step computes nothing, so it has measured nothing.
        for field in ("loss", "grad_norm", "tokens_per_second"):
            fields.pop(field, None)
    if "initial_validation_loss" in fields:
        found.append(("validation_loss", step - 1, _number(fields["initial_validation_loss"])))
    for field, value in fields.items():
        if field in _FIELDS or field.startswith(_PREFIXES):
            found.append((field, step, _number(value)))
        elif field in _GROUPS:
            found += [(f"{field}/{name}", step, _number(v)) for name, v in dict(value).items()]
    return found


def _number(value: Any) -> float:
    return float(value) if value is not None and math.isfinite(value) else math.nan


def _job(fields: Any, file: Path) -> Job:
    with reading(file):
        if (version := fields["version"]) != 1:
            raise Refusal(f"{file} is of version {version}, and this Sennit reads 1; upgrade it")
        memory = {
            tier: {category: int(size) for category, size in sizes.items()}
            for tier, sizes in fields["memory"].items()
        }
        ranks, pipeline = int(fields["ranks"]), int(fields["pipeline"])
        if not 1 <= pipeline <= ranks:
            raise ValueError("its ranks make no pipeline")
        device, summary, config = (str(fields[key]) for key in ("device", "summary", "config"))
        return Job(ranks, pipeline, device, summary, config, dict(fields["model"]), memory)


def _read_trace(folder: Path) -> Trace | None:
    if not (found := _numbered(folder.glob("traces/step-*.json"))):
        return None
    step, file = found.popitem()
    content = read_json(file, most=None)  # A trace grows with its job.
    return Trace(file, step, _job(content.get("otherData"), file), content.get("traceEvents", []))

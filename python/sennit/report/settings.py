"""What the runs' configs say: the settings that differ, and where a branch began."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sennit.config import load_config
from sennit.report.runs import Run

_REQUIRED = {"data.seq_len": 1, "train.global_batch": 1, "train.steps": 1}
_SHOWN_BY_NAME = ("run.dir", "islands.index", "checkpoint.load", "checkpoint.load_only")


@dataclass(frozen=True)
class Parent:
    name: str
    run: Run | None
    """If the report has it."""
    step: int | None
    weights_only: bool

    def __str__(self) -> str:
        step = "" if self.step is None else f" at step {self.step:,}"
        return f"{'weights ' * self.weights_only}from {self.name}{step}"


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each key's value in each run. What was swept comes first, since it has the most values."""
    settings = [_settings(run) for run in runs]
    known = [each for each in settings if each]
    variety = {
        key: len({each.get(key) for each in known})
        for key in dict.fromkeys(key for each in known for key in each)
        if key not in _SHOWN_BY_NAME
    }
    keys = sorted((key for key in variety if variety[key] > 1), key=lambda key: -variety[key])
    return {key: [each.get(key, "unset") if each else "" for each in settings] for key in keys}


def parent_of(run: Run, runs: Sequence[Run]) -> Parent | None:
    settings = _settings(run)
    if (load := settings.get("checkpoint.load")) is None:
        return None
    folder, at, digits = load.rpartition("@")
    step = int(digits) if at and digits.isdecimal() else None
    folder = os.path.normpath(load if step is None else folder)
    weights_only = "checkpoint.load_only" in settings
    if step is None and not weights_only and run["step"]:
        step = int(run["step"].steps[0]) - 1
    # The path is from where the job ran, and the runs may have been moved since.
    found = [each for each in runs if each.folder == Path(folder).absolute()] or [
        each for each in runs if os.path.normpath(_settings(each).get("run.dir", "")) == folder
    ]
    parent = found[0] if len(found) == 1 else None
    if parent is run:  # It was rolled back, not branched.
        return None
    return Parent(parent.name if parent else folder, parent, step, weights_only)


def _settings(run: Run) -> dict[str, str]:
    """An older release knew fewer keys, and ran as if the others had their defaults."""
    return _defaults() | _parse(run.job.config) if run.job else {}


@cache
def _defaults() -> dict[str, str]:
    defaults = _parse(str(load_config(None, _REQUIRED)))
    return {key: value for key, value in defaults.items() if key not in _REQUIRED}


@cache
def _parse(config: str) -> dict[str, str]:
    """A resolved config has a line for each key. As text, it may come from any release."""
    settings, section = {}, ""
    for line in config.split("\n"):
        name, _, value = (part.strip() for part in line.partition(":"))
        if not line.startswith(" "):
            section = name
            continue
        if value.startswith('"'):
            with suppress(ValueError):  # An escape that only YAML has is shown as it is.
                value = json.loads(value)
        settings[f"{section}.{name}"] = value.replace("$$", "$")
    return settings

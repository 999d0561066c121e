"""The config of a command that takes a run directory, or one of its steps, in place of a file."""

from collections.abc import Sequence
from pathlib import Path

from sennit._core import Refusal
from sennit.config import Config, as_overrides, literal, read_config
from sennit.models.families import FAMILIES


def read_for_training(name: str, overrides: Sequence[str]) -> Config:
    if _run_of_step(name) is not None:
        raise Refusal(
            f"{name} is one step of a run; to go on from it, give a config, a new run.dir and "
            f"checkpoint.load={name}"
        )
    config = _read(name, {"run.dir": name}, overrides)
    if config["islands.index"] is None or not _is_one_jobs(name) or config["run.dir"] != name:
        return config
    folder, own_name = Path(name).resolve(), Path(config._job_dir).name
    if folder.name != own_name:
        raise Refusal(
            f"{name} is an island's directory; to train it, put it in its run.dir as {own_name}"
        )
    return _read(name, {"run.dir": str(folder.parent)}, overrides)


def read_for_evaluation(name: str, overrides: Sequence[str]) -> Config:
    run = _run_of_step(name)
    if _is_one_jobs(run or name):
        overrides = ["islands=null", *overrides]
    if run is None:
        return _read(name, {"run.dir": name}, overrides)
    # No directory has that name, so this is a branch without checkpoints of its own.
    return _read(run, {"run.dir": name, "checkpoint.load": name}, overrides)


def _is_one_jobs(name: str) -> bool:
    """The directory that islands share has no record of a job."""
    return Path(name, "run.json").exists()


def _run_of_step(name: str) -> str | None:
    """The DIR of DIR@STEP. A file's or a directory's own name may end like that too."""
    run, _, step = name.rpartition("@")
    is_step = run and step.isdecimal() and Path(run).is_dir() and not Path(name).exists()
    return run if is_step else None


def _read(name: str, paths: dict[str, str], overrides: Sequence[str]) -> Config:
    """`paths` replace those that a run recorded, since it may have been moved."""
    if not Path(name).is_dir():
        return read_config(name, overrides)
    if not (file := Path(name, "config.yaml")).is_file():
        raise Refusal(f"{name} is a directory without a config.yaml; name a run.dir or a YAML file")
    # The step to stop at was one job's, and not the run's.
    settings = {key: literal(path) for key, path in paths.items()} | {"train.stop_at": None}
    config = read_config(str(file), [*as_overrides(settings), *overrides])
    family = config["model.family"]
    is_named = any(word.startswith("model.family=") for word in overrides)
    if family not in (None, *FAMILIES) and not is_named:
        # A run directory is data, and never chooses code to run.
        raise Refusal(f"this run's model is defined by a file; add model.family={family} to run it")
    return config

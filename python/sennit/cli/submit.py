"""`sennit submit`: a Slurm job that saves before its time limit, and goes on in the next."""

import os
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from sennit import _core
from sennit._core import Refusal
from sennit.blueprint import make_blueprint
from sennit.cli.allocation import Allocation
from sennit.config import Config, as_overrides, literal, read_config
from sennit.data.additions import is_template_file
from sennit.data.sources import tokenize
from sennit.files import read_bytes
from sennit.hf.folder import find_folder
from sennit.models.families import FAMILIES
from sennit.output import warn
from sennit.planner.plan import read_table
from sennit.trackers import check_trackers

_SCRIPT = "job.sbatch"
# These say where the hub's cache is, which the job has to find even under `--export=NONE`.
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")
# In an allocation's shell these describe that job, and the new job's srun would heed them.
_OUTER_JOB = ("SLURM_CPU", "SLURM_MEM", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_GPU", "SLURM_TRES")


@dataclass(frozen=True)
class Request:
    nodes: int
    ranks_per_node: int | None
    setup: Path | None
    restarts: int
    notice: int
    """Seconds between the signal and the time limit."""
    sbatch_options: Sequence[str]


def submit(path: str, overrides: Sequence[str], request: Request, dry_run: bool) -> str:
    """Returns what to tell the user."""
    config = read_config(path, overrides)
    allocation = Allocation(request.nodes, request.ranks_per_node, request.sbatch_options)
    _check(config, allocation)
    if config["islands.count"] == 1 or config["islands.index"] is not None:
        return _queue(path, overrides, request, allocation, dry_run)
    answers: list[str] = []
    for index in range(config["islands.count"]):
        own = [*overrides, f"islands.index={index}"]
        try:
            answers.append(_queue(path, own, request, allocation, dry_run))
        except Refusal as refusal:
            queued = f"; the {index} islands before it are queued" if index else ""
            raise Refusal(f"island {index}: {refusal}{queued}") from None
    return "\n".join(answers)


def _queue(
    path: str, overrides: Sequence[str], request: Request, allocation: Allocation, dry_run: bool
) -> str:
    config = read_config(path, overrides)
    run_dir, index = Path(config._job_dir).absolute(), config["islands.index"]
    name = run_dir.name if index is None else f"{run_dir.parent.name}-{run_dir.name}"
    folder = run_dir / "jobs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    files, pins = _freeze(config, folder)
    if allocation.has_gpus and config["run.device"] in (None, "auto"):
        pins.append("run.device=cuda")  # or a node whose GPUs have failed would train on its CPUs
    files["config.yaml"] = str(read_config(path, [*overrides, *pins])).encode()
    if request.setup is not None:
        files["setup.sh"] = read_bytes(request.setup)
    script = _script(request, allocation, run_dir, folder, index)
    files[_SCRIPT] = script.encode(errors="surrogateescape")

    # What comes from the user goes in as arguments, since an #SBATCH line has no safe quoting.
    log = str(folder).replace("%", "%%") + "/slurm-%j.out"
    command = ["sbatch", f"--job-name={name}", f"--output={log}"]
    command += [*request.sbatch_options, str(folder / _SCRIPT)]
    if dry_run:
        return f"{script}\n" + "\n".join(f"# {line}" for line in shlex.join(command).split("\n"))
    if shutil.which("sbatch") is None:
        raise Refusal("there is no sbatch in PATH; submit from a login node, or use --dry-run")
    _write(folder, files)
    outer = _OUTER_JOB if "SLURM_JOB_ID" in os.environ else ()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    answer = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if answer.returncode != 0:
        shutil.rmtree(folder)
        raise Refusal(f"sbatch refused the job: {answer.stderr.strip()}")
    return f"{answer.stderr}{answer.stdout}its config, script and log are in {folder}"


def _check(config: Config, allocation: Allocation) -> None:
    """Finds now what would otherwise fail after hours in the queue."""
    if config["checkpoint.every"] == 0:
        raise Refusal("checkpoint.every is 0, so a requeued job would start afresh; set it")
    if "\\" in str(Path(config["run.dir"]).absolute()):
        raise Refusal("Slurm cannot write a log under a path with a backslash; change run.dir")
    check_trackers(config)
    # This also fills the hub's cache, for the compute nodes, which may be offline.
    blueprint = make_blueprint(config, None, runs=False)
    for warning in blueprint.warnings:
        warn(warning)
    if allocation.ranks is not None:
        try:
            _core.check_layout(config._core, blueprint.model, allocation.ranks, read_table(config))
        except Refusal as refusal:
            count = f"{allocation.ranks} rank{'s' * (allocation.ranks > 1)}"
            raise Refusal(f"{refusal} (--nodes and --ranks-per-node give {count})") from None
    allocation.check_gpus(config["run.device"])
    _core.TrainingData(config._core, tokenize(config, blueprint.tokenizer, training=True))


def _freeze(config: Config, folder: Path) -> tuple[dict[str, bytes], list[str]]:
    """Copies of the files that define the run, and the overrides that point to them."""
    files: dict[str, bytes] = {}
    pins: dict[str, str] = {}
    for key in ("model.pretrained", "model.config", "lora.adapter", "distill.teacher"):
        if config[key]:  # one revision, whatever the hub has later
            pins[key] = str(find_folder(config[key], key, key != "model.config").absolute())
    if is_template_file(template := config["data.chat_template"] or ""):
        files["chat_template.jinja"] = read_bytes(Path(template))
        pins["data.chat_template"] = str(folder / "chat_template.jinja")
    if (family := config["model.family"]) and family not in FAMILIES:
        file, _, class_name = family.rpartition(":")
        source = Path(file).absolute()
        for module in {source, *_imported_from(source.parent)}:
            files[f"model/{module.relative_to(source.parent)}"] = read_bytes(module)
        pins["model.family"] = f"{folder / 'model' / source.name}:{class_name}"
    if table := read_table(config):
        files["schedule.csv"] = table
        pins["parallel.schedule"] = str(folder / "schedule.csv")
    return files, as_overrides({key: literal(path) for key, path in pins.items()})


def _imported_from(folder: Path) -> list[Path]:
    """The files of the modules that were imported as neighbours of a model's file."""
    found = []
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__file__", None), name.partition(".")[0]
        if not isinstance(file, str) or top == "sennit":
            continue
        if Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top):
            found.append(Path(file))
    return found


def _script(
    request: Request, allocation: Allocation, run_dir: Path, folder: Path, island: int | None
) -> str:
    options = [f"--nodes={request.nodes}", f"--signal=USR1@{request.notice}", "--requeue"]
    if request.ranks_per_node is not None:
        options.append(f"--ntasks-per-node={request.ranks_per_node}")
    options += [*allocation.default_options(), "--open-mode=append"]
    variables = {
        "work": Path.cwd(),
        "run": run_dir,
        "job": folder,
        "python": sys.executable,
        "restarts": request.restarts,
    }
    if island is not None:
        variables["island"] = island
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in options),
        "",
        *(f"sennit_{name}={shlex.quote(str(value))}" for name, value in variables.items()),
        *(f"export {x}={shlex.quote(os.environ[x])}" for x in _CACHE_VARIABLES if x in os.environ),
        "",
    ]
    return "\n".join([*lines, resources.files("sennit.cli").joinpath("job.sh").read_text()])


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        for name, contents in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)
    except OSError as error:
        raise Refusal(f"cannot write {error.filename}: {error.strerror}; check run.dir") from None

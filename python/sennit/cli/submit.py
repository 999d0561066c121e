"""`sennit submit`: a Slurm job that saves before its time limit, and goes on in the next."""

import json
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
from sennit.config import Config, read_config
from sennit.data.sources import tokenize
from sennit.files import read_bytes
from sennit.hf.folder import find_folder
from sennit.models.families import FAMILIES

_SCRIPT = "job.sbatch"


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
    _check(config)
    run_dir = Path(config["run.dir"]).absolute()
    folder = run_dir / "jobs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    files, pins = _freeze(config, folder)
    files["config.yaml"] = str(read_config(path, [*overrides, *pins])).encode()
    if request.setup is not None:
        files["setup.sh"] = read_bytes(request.setup)
    script = _script(request, run_dir, folder)
    files[_SCRIPT] = script.encode(errors="surrogateescape")

    # What comes from the user goes in as arguments, since an #SBATCH line has no safe quoting.
    log = str(folder).replace("%", "%%") + "/slurm-%j.out"
    command = ["sbatch", f"--job-name={run_dir.name}", f"--output={log}"]
    command += [*request.sbatch_options, str(folder / _SCRIPT)]
    if dry_run:
        return f"{script}\n" + "\n".join(f"# {line}" for line in shlex.join(command).split("\n"))
    if shutil.which("sbatch") is None:
        raise Refusal("there is no sbatch in PATH; submit from a login node, or use --dry-run")
    _write(folder, files)
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if answer.returncode != 0:
        shutil.rmtree(folder)
        raise Refusal(f"sbatch refused the job: {answer.stderr.strip()}")
    return f"{answer.stderr}{answer.stdout}its config, script and log are in {folder}"


def _check(config: Config) -> None:
    """Finds now what would otherwise fail after hours in the queue."""
    if config["checkpoint.every"] == 0:
        raise Refusal("checkpoint.every is 0, so a requeued job would start afresh; set it")
    if "\\" in str(Path(config["run.dir"]).absolute()):
        raise Refusal("Slurm cannot write a log under a path with a backslash; change run.dir")
    # This also fills the hub's cache, for the compute nodes, which may be offline.
    tokenizer = make_blueprint(config, None).tokenizer
    _core.TrainingData(config._core, tokenize(config, tokenizer, training=True))


def _freeze(config: Config, folder: Path) -> tuple[dict[str, bytes], list[str]]:
    """Copies of the files that define the run, and the overrides that point to them."""
    files: dict[str, bytes] = {}
    pins: dict[str, str] = {}
    for key in ("model.pretrained", "model.config"):
        if config[key]:  # one revision, whatever the hub has later
            pins[key] = str(find_folder(config[key], key, key == "model.pretrained").absolute())
    if (family := config["model.family"]) and family not in FAMILIES:
        file, _, class_name = family.rpartition(":")
        source = Path(file).absolute()
        for module in {source, *_imported_from(source.parent)}:
            files[f"model/{module.relative_to(source.parent)}"] = read_bytes(module)
        pins["model.family"] = f"{folder / 'model' / source.name}:{class_name}"
    if config["parallel.schedule"].endswith(".csv"):
        files["schedule.csv"] = read_bytes(Path(config["parallel.schedule"]))
        pins["parallel.schedule"] = str(folder / "schedule.csv")
    spelled = {k: json.dumps(v.replace("$", "$$"), ensure_ascii=False) for k, v in pins.items()}
    return files, [f"{key}={value}" for key, value in spelled.items()]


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


def _script(request: Request, run_dir: Path, folder: Path) -> str:
    options = [f"--nodes={request.nodes}", f"--signal=USR1@{request.notice}", "--requeue"]
    if request.ranks_per_node is not None:
        options.append(f"--ntasks-per-node={request.ranks_per_node}")
    options.append("--open-mode=append")
    variables = {
        "work": Path.cwd(),
        "run": run_dir,
        "job": folder,
        "python": sys.executable,
        "restarts": request.restarts,
    }
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in options),
        "",
        *(f"sennit_{name}={shlex.quote(str(value))}" for name, value in variables.items()),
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

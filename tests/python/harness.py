"""What the end-to-end tests share: tiny data, a tiny config, and ways to start a job."""

import importlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

from sennit import _core, load_config
from sennit.launch import mpirun_command

ROOT = Path(__file__).parents[2]
VOCAB, SEQ_LEN, BATCH = 101, 16, 8
TINY = {
    "run.dir": "run",
    "run.device": "cpu",
    "run.threads": 1,
    "model.family": "llama",
    "model.layers": 4,
    "model.hidden": 32,
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.ffn": 50,
    "model.vocab": VOCAB,
    "data.train": "train",
    "data.seq_len": SEQ_LEN,
    "train.global_batch": BATCH,
    "train.steps": 6,
    "optimizer.lr": 0.01,
    "checkpoint.every": 0,
}
# With heads of 8 or more, some pairs of features keep their rate, some slow, and one is between.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
# For a run whose model is not a family and a shape.
NO_MODEL = dict.fromkeys(key for key in TINY if key.startswith("model."))

IS_OPEN_MPI = _core.mpi_library().startswith("Open MPI")
RANK_VARIABLE = "OMPI_COMM_WORLD_RANK" if IS_OPEN_MPI else "PMI_RANK"
# In a path of a config, this is the rank.
RANK = f"${{{RANK_VARIABLE}}}"

_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_orte_execute_quiet": "1",
    # Probing for network hardware is most of a short job's time.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
_PATIENCE_SECONDS = 600


def write_tokens(prefix, tokens, cuts=()):
    """A token file that names no tokenizer. A new document begins at each of `cuts`."""
    tokens, bounds = np.asarray(tokens, "<u2"), np.array([0, *cuts, len(tokens)], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(bounds) - 1, len(bounds))
    arrays = np.diff(bounds).astype("<i4"), 2 * bounds[:-1], np.arange(len(bounds), dtype="<i8")
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    Path(f"{prefix}.bin").write_bytes(tokens.tobytes())


def read_tokens(prefix):
    return np.fromfile(f"{prefix}.bin", "<u2").astype(np.int64)


def learnable_tokens(samples, seed):
    """A walk through the vocabulary in steps of 1 to 3."""
    return np.cumsum(np.random.default_rng(seed).integers(1, 4, samples * SEQ_LEN + 1)) % VOCAB


def write_data():
    """`train` is 100 samples and `validation` is 11, so that neither is whole batches."""
    write_tokens("train", learnable_tokens(100, seed=1))
    write_tokens("validation", learnable_tokens(11, seed=2))
    write_tokens("documents", learnable_tokens(50, seed=4), cuts=range(3, 50 * SEQ_LEN, 7))


def _settings(changes):
    merged = TINY.copy()
    for change in changes:
        merged |= change
    return {key: value for key, value in merged.items() if value is not None}


def tiny(*changes):
    """The config TINY, with each mapping of `changes` laid over it. None removes a key."""
    return load_config(None, _settings(changes))


def write_config(*changes, path="run.yaml"):
    """The same as a file, for the command line."""
    sections = {}
    for key, value in _settings(changes).items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    Path(path).write_text(json.dumps(sections, indent=1))
    return path


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def curve(run="run"):
    """The metrics without their timings: what a second run has to repeat exactly."""
    lines = metrics(run)
    return [{k: v for k, v in x.items() if "second" not in k and k != "mfu"} for x in lines]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*words, ranks=1, node=None, env=None, **options):
    """Starts Python with these arguments, under mpirun if there are several ranks.

    `node` is arithmetic, such as "/ 2", from a rank to the number of its host. It takes root.
    """
    command = [sys.executable, *words]
    if node:
        rename = f'hostname node$(({RANK} {node})) && exec "$@"'
        command = ["unshare", "--uts", "sh", "-c", rename, "sh", *command]
    if ranks > 1:
        launcher, _ = mpirun_command(ranks, [], "a test")
        command = launcher[: launcher.index(sys.executable)] + command
    env = os.environ | _MPI_SETTINGS | {"OPENBLAS_NUM_THREADS": "1"} | (env or {})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, errors="replace", **streams | options)


def finish(job, status=0):
    """Waits for a job, which has to end with `status`, or with any if that is None."""
    try:
        out, err = job.communicate(timeout=_PATIENCE_SECONDS)
    finally:
        job.terminate()
    assert status in (None, job.returncode), f"status {job.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def _descendants(process):
    lists = Path(f"/proc/{process}/task").glob("*/children")
    for child in " ".join(file.read_text() for file in lists).split():
        yield int(child)
        yield from _descendants(child)


def process_of(job, rank):
    for process in _descendants(job.pid):
        if f"\0{RANK_VARIABLE}={rank}\0" in "\0" + Path(f"/proc/{process}/environ").read_text():
            return process
    raise LookupError(rank)


def run_python(*words, status=0, **options):
    return finish(start(*words, **options), status)


def run_sennit(*words, **options):
    """The `sennit` command. Takes `ranks`, `status` and `env`."""
    return run_python("-m", "sennit", *words, **options)


def on_ranks(ranks, function, *arguments, **options):
    """Calls a module's function on each rank of a new job, and lists what the ranks return.

    Arguments and results travel as JSON. Starting costs far more than a tiny run, so give one job
    many cases.
    """
    with tempfile.TemporaryDirectory() as folder:
        call = [function.__module__, function.__name__, arguments]
        Path(folder, "call").write_text(json.dumps(call))
        run_python(__file__, folder, ranks=ranks, **options)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def _be_a_rank(folder):
    try:
        module, name, arguments = json.loads((folder / "call").read_text())
        result = getattr(importlib.import_module(module), name)(*arguments)
        (folder / str(_core.rank())).write_text(json.dumps(result, default=lambda x: x.tolist()))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        _core.abort(1)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))

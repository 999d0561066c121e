"""Times `sennit train`, and its peer, on a workload."""

import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    """Of the median step after the warm-up."""
    peak_mib: float
    """The resident memory of the largest process."""
    planned_mib: float = 0
    """The fullest rank's arena."""
    overhead_seconds: float = 0
    """All but the steps: starting, compiling and ending."""
    stall_seconds: float = 0
    losses: tuple[float, ...] = ()
    step_seconds: tuple[float, ...] = ()


def write_random_tokens(prefix: Path, vocabulary: int, count: int) -> None:
    """One document, in Megatron's format."""
    tokens = np.random.default_rng(0).integers(vocabulary, size=count, dtype="<i4")
    prefix.with_suffix(".bin").write_bytes(tokens.tobytes())
    index = struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 4, 1, 2, count, 0, 0, 1)
    prefix.with_suffix(".idx").write_bytes(index)


def sennit(folder: Path, *words: str | Path) -> str:
    """Runs the command in `folder`, and returns what it printed."""
    command = [sys.executable, "-m", "sennit", *words]
    return subprocess.check_output(command, cwd=folder, text=True)


def metrics_of(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def prepare_text(path: Path, folder: Path) -> None:
    """Writes its bytes as the token files `held-out`, the first 2%, and `train`."""
    text = path.read_text(encoding="utf-8-sig")
    cut = len(text) // 50
    for part, content in (("held-out", text[:cut]), ("train", text[cut:])):
        (folder / f"{part}.txt").write_text(content, encoding="utf-8")
        sennit(folder, "prepare", f"{part}.txt", "-o", part)


def config_of(w: Workload, folder: Path, steps: int) -> dict[str, dict[str, object]]:
    keys = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
    model = {"family": w.family, "dropout": 0, "args": w.delta_settings if w.delta_heads else {}}
    keys += ("experts", "experts_per_token") if w.experts else ()
    return {
        "run": {"dir": str(folder / "run"), "device": "cpu"},
        "model": model | {key: getattr(w, key) for key in keys},
        "data": {"train": str(folder / "tokens"), "seq_len": w.seq},
        "train": {"steps": steps, "global_batch": w.batch},
        "checkpoint": {"every": 0},
    }


def measure(
    w: Workload, ranks: int, overrides: list[str], steps: int = 4, tokens_below: int | None = None
) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_tokens(folder / "tokens", tokens_below or w.vocab, 64 * w.batch * w.seq)
        (folder / "run.yaml").write_text(json.dumps(config_of(w, folder, WARM_UP_STEPS + steps)))
        command = [sys.executable, "-m", "sennit", "train", str(folder / "run.yaml"), *overrides]
        started = time.perf_counter()
        with (folder / "output").open("w") as output:
            job = subprocess.Popen([*command, "-n", str(ranks)], stdout=output, stderr=output)
        _, job.returncode, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - started
        if job.returncode:
            sys.exit(f"the run failed:\n{(folder / 'output').read_text()}")
        arena = json.loads((folder / "run" / "run.json").read_text())["memory"]["device"]
        lines = metrics_of(folder / "run")
    throughput, stall = (
        statistics.median(line[key] for line in lines[WARM_UP_STEPS:])
        for key in ("tokens_per_second", "checkpoint_stall_seconds")
    )
    return Measurement(
        tokens_per_second=throughput,
        peak_mib=usage.ru_maxrss / 1024,
        planned_mib=sum(arena.values()) / 2**20,
        overhead_seconds=seconds - sum(line["step_seconds"] for line in lines),
        stall_seconds=stall,
        losses=tuple(line["loss"] for line in lines),
        step_seconds=tuple(line["step_seconds"] for line in lines),
    )


def run_peer(
    python: str, workload: str, ranks: int, *options: str, script: str = "torch_peer.py"
) -> dict[str, float]:
    command, environment = [python], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1"]
        environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    command += [str(Path(__file__).with_name(script)), workload, *options, "--steps=4"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"the peer failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def median_and_range(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")

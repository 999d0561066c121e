"""Islands under random failures, beside one job that restarts, and beside data parallelism."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from runs import metrics_of, prepare_text, print_header, print_row, sennit

from sennit.launch import mpirun_command

TINY: dict[str, dict[str, object]] = {
    "run": {"dir": "run", "device": "cpu", "threads": 1},
    "model": {"family": "llama", "layers": 2, "hidden": 32, "heads": 2, "vocab": 256},
    "data": {"train": "tokens.npy", "seq_len": 16},
    "train": {"steps": 1_000_000, "global_batch": 4, "micro_batch": 2},
    "optimizer": {"lr_schedule": "constant"},
}
# Each step takes a set time, as on a device of its own, however many jobs share the cores.
PACED = """
import sys, time, sennit
from sennit.config import read_config
with sennit.Trainer(read_config("run.yaml", sys.argv[2:])) as trainer:
    while trainer.steps_done < trainer.last_step:
        time.sleep(float(sys.argv[1]))
        trainer.step()
"""
VARIANTS = ["", "delay=5", "outer_lr=1 outer_momentum=0.5"]
Fields = dict[str, Any]


class Job:
    def __init__(self, folder: Path, pace: float, overrides: Sequence[str], ranks: int = 1) -> None:
        words = ["-c", PACED, str(pace), *overrides]
        self.command, self.env = mpirun_command(ranks, words, "this benchmark")
        self.command = self.command if ranks > 1 else [sys.executable, *words]
        self.folder, self.wakes_at = folder, 0.0
        self.process: subprocess.Popen[bytes] | None = None

    def send(self, number: int) -> None:
        """To mpirun and its ranks at once, as when their machine is lost."""
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self.process and os.getsid(int(entry.name)) == self.process.pid:
                    os.kill(int(entry.name), number)

    def kill(self, seconds: float = 0) -> None:
        while self.process and self.process.poll() is None:
            self.send(signal.SIGKILL)
        self.send(signal.SIGKILL)
        self.process, self.wakes_at = None, time.monotonic() + seconds

    def freeze(self, seconds: float) -> None:
        self.send(signal.SIGSTOP)
        self.wakes_at = time.monotonic() + seconds

    def tend(self) -> None:
        if self.process and self.process.poll():
            raise SystemExit(
                f"a job failed by itself:\n{(self.folder / 'log').read_text()[-2000:]}"
            )
        if self.process is None and time.monotonic() >= self.wakes_at:
            with (self.folder / "log").open("a") as log:
                options: Fields = {"cwd": self.folder, "env": self.env, "stderr": log}
                self.process = subprocess.Popen(self.command, start_new_session=True, **options)
        elif 0 < self.wakes_at <= time.monotonic():
            self.send(signal.SIGCONT)
            self.wakes_at = 0


def tend(jobs: Sequence[Job], seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for job in jobs:
            job.tend()
        time.sleep(0.01)


def write_job(folder: Path, **sections: Fields) -> None:
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(256, size=1 << 20, dtype="u2"))
    (folder / "run.yaml").write_text(json.dumps(TINY | sections))


def rounds_of(run: Path) -> list[Fields]:
    return [json.loads(file.read_text()) for file in sorted(run.glob("rounds/*.json"))]


def failures(folder: Path, arguments: argparse.Namespace) -> None:
    """Up to two of three islands are out at a time. One that finds another anchor fails."""
    islands = {"count": 3, "every": 4, "delay": arguments.delay, "compress": "int8"}
    write_job(folder, islands=islands | {"wait": "0.3s", "min_count": 1}, checkpoint={"every": 7})
    layouts = [(1, "offload.optimizer=cpu"), (2, "parallel.zero=3"), (2, "parallel.tensor=2")]

    def start(pace: float, *overrides: str) -> list[Job]:
        return [
            Job(folder, pace, [f"islands.index={index}", layout, *overrides], ranks)
            for index, (ranks, layout) in enumerate(layouts)
        ]

    jobs, dice = start(0.03), np.random.default_rng(arguments.seed)
    try:
        for _ in range(arguments.count):
            tend(jobs, dice.uniform(0, 2))
            job = jobs[dice.integers(3)]
            # The others are not both struck, until one of them is in a round again.
            while not any(_is_training(folder, jobs, other) for other in jobs if other is not job):
                tend(jobs, 0.05)
            (job.kill if dice.random() < 0.5 else job.freeze)(dice.uniform(0, 1))
    finally:
        for job in jobs:
            job.kill()
    logged = rounds_of(folder / "run")
    times = sorted(file.stat().st_mtime for file in folder.glob("run/rounds/*.json"))

    jobs = start(0, "run.dir=replay", "islands.replay=run", f"train.steps={logged[-1]['step']}")
    while any(job.process is None or job.process.poll() != 0 for job in jobs):
        tend(jobs, 0.1)
    members = [member for each in logged for member in each["members"]]
    print_header("failures", "rounds", "mean members", "joins", "longest round", "replay's bits")
    print_row(
        str(arguments.count),
        str(len(logged)),
        f"{len(members) / len(logged):.2f}",
        str(sum("joined_at" in member for member in members)),
        f"{max(np.diff(times)):.1f} s",
        "the same" if rounds_of(folder / "replay") == logged else "DIFFER",
    )


def _is_training(folder: Path, jobs: list[Job], job: Job) -> bool:
    log = folder / f"run/island-{jobs.index(job)}/metrics.jsonl"
    is_up = job.process is not None and job.wakes_at <= time.monotonic()
    return is_up and log.exists() and time.time() - log.stat().st_mtime < 0.1


def useful(folder: Path, arguments: argparse.Namespace) -> None:
    """As in FT-HSDP, a machine fails every 54 steps and takes 30 to return."""
    pace, every, period, repair = 0.2, 4, 54, 30
    print_header("run", "useful share")
    for count in (1, arguments.islands):
        place = folder / str(count)
        place.mkdir()
        islands = {
            "count": count,
            "every": every,
            "wait": f"{3 * pace:g}s",
            "delay": arguments.delay,
        }
        write_job(place, islands=islands if count > 1 else {}, checkpoint={"every": every})
        jobs = [Job(place, pace, [f"islands.index={k}"] * (count > 1)) for k in range(count)]

        def steps_done(place: Path = place, count: int = count) -> float:
            if count == 1:
                return float(metrics_of(place / "run")[-1]["step"])
            return every * sum(len(each["members"]) for each in rounds_of(place / "run")) / count

        try:
            tend(jobs, 3 + count)
            before, began, dice = steps_done(), time.monotonic(), np.random.default_rng(1)
            for _ in range(arguments.count):
                jobs[dice.integers(arguments.islands) % count].kill(repair * pace)
                tend(jobs, period * pace)
            share = (steps_done() - before) * pace / (time.monotonic() - began)
        finally:
            for job in jobs:
                job.kill()
        print_row(f"{count} islands" if count > 1 else "one job", f"{share:.1%}")


def text(folder: Path, arguments: argparse.Namespace) -> None:
    """Data parallelism would send and receive an fp32 gradient in each step."""
    batch, every = 4, 100
    config = {
        "run": {"device": "cpu"},
        "model": {"family": "llama", "layers": 3, "hidden": 128, "heads": 4, "ffn": 256},
        "data": {"train": "train", "validation": "held-out", "seq_len": 64},
        "train": {"steps": arguments.steps, "global_batch": batch, "eval_batches": 1000},
        "optimizer": {"lr": 2e-3, "min_lr": 2e-4, "warmup_steps": 100},
    }
    config["train"] |= {"eval_every": arguments.steps}
    (folder / "run.yaml").write_text(json.dumps(config))
    prepare_text(arguments.text, folder)
    sennit(folder, "train", "run.yaml", "run.dir=plain", f"train.global_batch={2 * batch}", "-n2")
    plain = metrics_of(folder / "plain")[-1]["validation_loss"]
    parameters = json.loads(sennit(folder, "plan", "run.yaml", "--ranks=1", "--json"))["parameters"]
    print_header("run", "validation loss", "gap", "fewer bytes")
    print_row("data parallel", f"{plain:.4f}", "", "")
    for index, variant in enumerate(arguments.variants):
        settings = "count=2", f"every={every}", "compress=int8", *variant.split()
        overrides = [f"islands.{each}" for each in settings]
        sennit(folder, "train", "run.yaml", f"run.dir={index}", *overrides)
        lines = metrics_of(folder / f"{index}/island-0")
        loss, moved = lines[-1]["validation_loss"], sum(x.get("round_bytes", 0) for x in lines)
        fewer = 2 * 4 * parameters * arguments.steps / moved
        print_row(f"islands {variant}", f"{loss:.4f}", f"{loss / plain - 1:+.1%}", f"{fewer:.0f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    of = {run: commands.add_parser(run.__name__) for run in (failures, useful, text)}
    of[failures].add_argument("--count", type=int, default=100)
    of[failures].add_argument("--delay", type=int, default=1)
    of[failures].add_argument("--seed", type=int, default=1)
    of[useful].add_argument("--count", type=int, default=6, help="of failures")
    of[useful].add_argument("--islands", type=int, default=12)
    of[useful].add_argument("--delay", type=int, default=2)
    of[text].add_argument("text", type=Path)
    of[text].add_argument("variants", nargs="*", default=VARIANTS, help="keys of islands")
    of[text].add_argument("--steps", type=int, default=4000)
    for run, command in of.items():
        command.set_defaults(run=run)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments.run(Path(name), arguments)


if __name__ == "__main__":
    main()

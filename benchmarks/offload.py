"""Offload beside its peers and beside training in memory, as Markdown tables.

It needs fio, and `make configure-tests && cmake --build build --target bench_offload`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from runs import measure, median_and_range, print_header, print_row
from workloads import WORKLOADS, Workload

HERE = Path(__file__).parent
BENCH = HERE.parent / "build/tests/cpp/bench_offload"
PARAMETERS, STREAMED_BYTES = 100_000_000, 2**31
# Enough tokens in one micro-batch that the drive's time is under a quarter of the step's.
BUSY = replace(WORKLOADS["llama-32m"], batch=16)
LARGE = Workload(True, 44, 2048, 16, 4, 5632, 8192, seq=128, batch=2)


def last_number(*command: object) -> float:
    said = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return float(said.stdout.split()[-1])


def compare(
    what: str, unit: float, ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> None:
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ratios = [a / b for a, b in pairs]
    print_row(
        what,
        *(f"{statistics.median(side) / unit:.2f}" for side in zip(*pairs, strict=True)),
        median_and_range(ratios),
    )


def fio(direction: str, directory: str) -> float:
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        # Huge pages, like ours: through small ones it gets a third as much.
        command = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "fio"]
        command += ["--name=peer", f"--size={STREAMED_BYTES}", "--output-format=json"]
        command += ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=32"]
        # Like ours, the timed passes follow one that has written the file.
        for options in (["--rw=write"], [f"--rw={direction}", "--loops=3"]):
            done = subprocess.run([*command, *options], cwd=folder, capture_output=True, check=True)
    return json.loads(done.stdout)["jobs"][0][direction]["bw_bytes"]


def on_nvme(directory: str) -> list[str]:
    return ["offload.optimizer=nvme", "offload.parameters=nvme", f"offload.dir={directory}"]


@contextmanager
def passes_of(*command: object) -> Iterator[Callable[[], float]]:
    """Starts a program that answers each line with a pass, and gives the way to ask for one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as job:

        def ask() -> float:
            print(file=job.stdin, flush=True)
            throughput = float(job.stdout.readline())
            time.sleep(0.25)  # until its threads stop spinning
            return throughput

        ask()
        yield ask


def adam(arguments: argparse.Namespace) -> None:
    """Memory's speed can change by the second, so the two take turns pass by pass."""
    with (
        passes_of(BENCH, "adam", PARAMETERS) as ours,
        passes_of(arguments.python, HERE / "deepspeed_peer.py", PARAMETERS) as theirs,
    ):
        title = "AdamW beside DeepSpeed's, billion parameters/s"
        compare(title, 1e9, ours, theirs, 15 * arguments.rounds)


def drive(arguments: argparse.Namespace) -> None:
    for way in ("read", "write"):
        compare(
            f"{way}s beside fio's, GB/s",
            1e9,
            lambda way=way: last_number(BENCH, way, STREAMED_BYTES, arguments.directory),
            lambda way=way: fio(way, arguments.directory),
            arguments.rounds,
        )


def step(arguments: argparse.Namespace) -> None:
    def seconds(*overrides: str) -> float:
        run = measure(BUSY, 1, [f"train.micro_batch={BUSY.batch}", *overrides], steps=2)
        return BUSY.batch * BUSY.seq / run.tokens_per_second

    compare(
        "a step on NVMe beside one in memory, s",
        1,
        lambda: seconds(*on_nvme(arguments.directory)),
        seconds,
        arguments.rounds,
    )


def large(arguments: argparse.Namespace) -> None:
    overrides = [*on_nvme(arguments.directory), "offload.host_memory=3GiB", "train.recompute=full"]
    # Its tokens are drawn from a few of the vocabulary's, so there is something to learn.
    run = measure(LARGE, 1, [*overrides, "optimizer.lr=2e-4"], steps=3, tokens_below=64)
    print()
    print_header("losses", "step", "peak resident memory")
    seconds = LARGE.batch * LARGE.seq / run.tokens_per_second
    losses = ", ".join(f"{loss:.2f}" for loss in run.losses)
    print_row(losses, f"{seconds:.1f} s", f"{run.peak_mib / 1024:.2f} GiB")


def main() -> None:
    parts = {part.__name__: part for part in (adam, drive, step, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has DeepSpeed")
    parser.add_argument("directory", help="on the drive; `large` takes 32 GB of it")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_header("", "Sennit", "peer", "ratio")
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()

"""Sennit's speed and memory beside PyTorch's, on the CPU, as a Markdown table.

A machine's speed drifts, so each ratio is of two adjacent runs, and a row gives their median.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from runs import Measurement, measure, print_header, print_row
from workloads import WORKLOADS


class Row(NamedTuple):
    workload: str
    layout: str
    ranks: int
    overrides: list[str]
    peers: list[str]


_ZERO_BUBBLE = ["parallel.pipeline=2", "parallel.schedule=zero-bubble", "train.micro_batch=1"]
ROWS = [
    *(Row(name, "1 rank", 1, [], ["eager", "compile"]) for name in WORKLOADS),
    Row("llama-32m", "2 ranks, ZeRO-1", 2, ["parallel.zero=1"], ["ddp"]),
    Row("llama-32m", "2 ranks, ZeRO-3", 2, ["parallel.zero=3"], ["fsdp"]),
    Row("llama-32m", "2 ranks, tensor", 2, ["parallel.tensor=2"], ["tp"]),
    Row("llama-32m", "2 ranks, zero-bubble", 2, _ZERO_BUBBLE, ["pp"]),
]


def run_peer(python: str, row: Row, mode: str) -> Measurement:
    command, environment = [python], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if row.ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={row.ranks}"]
        command += ["--master-addr=127.0.0.1"]
        environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // row.ranks))
    command += [str(Path(__file__).with_name("torch_peer.py")), row.workload, mode, "--steps=4"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"the peer failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    return Measurement(result["tokens_per_s"], result["peak_rss_mib"])


def compare(python: str, row: Row, rounds: int) -> None:
    def ours() -> Measurement:
        return measure(WORKLOADS[row.workload], row.ranks, row.overrides)

    # Our first run lies between the peer's modes; later ones run beside the fastest of them.
    first, *others = row.peers
    trials = {first: run_peer(python, row, first)}
    opening = ours()
    trials |= {mode: run_peer(python, row, mode) for mode in others}
    fastest = max(trials, key=lambda mode: trials[mode].tokens_per_second)
    pairs = [(opening, trials[fastest])]
    pairs += [(ours(), run_peer(python, row, fastest)) for _ in range(rounds - 1)]

    ratios = [a.tokens_per_second / b.tokens_per_second for a, b in pairs]
    rate = statistics.median(a.tokens_per_second for a, _ in pairs)
    print_row(
        row.workload,
        row.layout,
        f"{rate:,.0f}",
        f"{rate * WORKLOADS[row.workload].flops_per_token / 1e9:.0f}",
        fastest,
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{opening.peak_mib / min(trial.peak_mib for trial in trials.values()):.2f}x",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has PyTorch")
    parser.add_argument("--only", default="", help="the rows whose workload or layout holds this")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_header("workload", "layout", "tokens/s", "GFLOP/s", "peer", "speed", "peak memory")
    for row in ROWS:
        if arguments.only in f"{row.workload} {row.layout}":
            compare(arguments.python, row, arguments.rounds)


if __name__ == "__main__":
    main()

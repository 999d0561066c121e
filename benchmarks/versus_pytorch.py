"""Sennit's speed and memory beside PyTorch's, on the CPU, as a Markdown table.

A machine's speed drifts, so each ratio is of two adjacent runs, and a row gives their median.
"""

import argparse
import statistics
from typing import NamedTuple

from runs import Measurement, measure, median_and_range, print_header, print_row, run_peer
from workloads import WORKLOADS


class Row(NamedTuple):
    workload: str
    layout: str
    ranks: int
    overrides: list[str]
    peers: list[str]
    script: str = "torch_peer.py"


_MODES = ["eager", "compile"]
_ZERO_BUBBLE = ["parallel.pipeline=2", "parallel.schedule=zero-bubble", "train.micro_batch=1"]
ROWS = [
    *(Row(name, "1 rank", 1, [], _MODES) for name in ("llama-1m", "llama-32m", "gpt2-124m")),
    Row("llama-32m", "2 ranks, ZeRO-1", 2, ["parallel.zero=1"], ["ddp"]),
    Row("llama-32m", "2 ranks, ZeRO-3", 2, ["parallel.zero=3"], ["fsdp"]),
    Row("llama-32m", "2 ranks, tensor", 2, ["parallel.tensor=2"], ["tp"]),
    Row("llama-32m", "2 ranks, zero-bubble", 2, _ZERO_BUBBLE, ["pp"]),
    Row("moe-60m", "1 rank", 1, [], ["grouped_mm", *_MODES], "transformers_peer.py"),
    Row("long-8k", "1 rank", 1, [], _MODES, "transformers_peer.py"),
    Row("hybrid-25m", "1 rank", 1, [], _MODES, "transformers_peer.py"),
]


def compare(python: str, row: Row, rounds: int) -> None:
    def ours() -> Measurement:
        return measure(WORKLOADS[row.workload], row.ranks, row.overrides)

    def theirs(mode: str) -> Measurement:
        result = run_peer(python, row.workload, row.ranks, mode, script=row.script)
        return Measurement(result["tokens_per_s"], result["peak_rss_mib"])

    # Our first run lies between the peer's modes; later ones run beside the fastest of them.
    first, *others = row.peers
    trials = {first: theirs(first)}
    opening = ours()
    trials |= {mode: theirs(mode) for mode in others}
    fastest = max(trials, key=lambda mode: trials[mode].tokens_per_second)
    pairs = [(opening, trials[fastest])]
    pairs += [(ours(), theirs(fastest)) for _ in range(rounds - 1)]

    ratios = [a.tokens_per_second / b.tokens_per_second for a, b in pairs]
    throughput = statistics.median(a.tokens_per_second for a, _ in pairs)
    print_row(
        row.workload,
        row.layout,
        f"{throughput:,.0f}",
        f"{throughput * WORKLOADS[row.workload].flops_per_token / 1e9:.0f}",
        fastest,
        median_and_range(ratios),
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

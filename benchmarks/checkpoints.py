"""What a checkpoint at every step costs, beside PyTorch's distributed checkpoints."""

import argparse
import statistics
import tempfile

from runs import measure, print_header, print_row, run_peer
from workloads import WORKLOADS

WORKLOAD, RANKS, LAYOUT = "gpt2-124m", 2, ["parallel.zero=3"]
SAVES = 40


def cost_within_a_run() -> list[float]:
    """Of each step that saves the one before it, beside its two neighbours, which do not."""
    saving = [*LAYOUT, "checkpoint.every=2", "checkpoint.keep=1"]
    s = measure(WORKLOADS[WORKLOAD], RANKS, saving, steps=2 * SAVES + 4).step_seconds
    return [2 * s[i] / (s[i - 1] + s[i + 1]) - 1 for i in range(4, 4 + 2 * SAVES, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    costs, stalls = [], []
    for _ in range(arguments.rounds):
        plain, saving = (
            measure(WORKLOADS[WORKLOAD], RANKS, [*LAYOUT, *more])
            for more in ([], ["checkpoint.every=1", "checkpoint.keep=1"])
        )
        costs.append(plain.tokens_per_second / saving.tokens_per_second - 1)
        stalls.append(saving.stall_seconds)
    low, middle, high = statistics.quantiles(cost_within_a_run())
    with tempfile.TemporaryDirectory() as folder:
        peer = run_peer(arguments.python, WORKLOAD, RANKS, "fsdp", "--checkpoint", folder)

    print_header("run by run", "step by step", "stall", "PyTorch's async_save", "PyTorch's save")
    print_row(
        f"{statistics.median(costs):+.1%} ({min(costs):+.1%} to {max(costs):+.1%})",
        f"{middle:+.1%} (quartiles {low:+.1%} and {high:+.1%})",
        f"{statistics.median(stalls):.4f} s",
        f"{peer['async_save_stall_s']} s",
        f"{peer['save_stall_s']} s",
    )


if __name__ == "__main__":
    main()

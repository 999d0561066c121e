"""A step with the optimizer on a drive, with and without early updates.

One thread computes, so that the other core is the host's.
"""

import argparse
import statistics
from dataclasses import replace

from runs import WARM_UP_STEPS, measure, median_and_range, print_header, print_row
from workloads import WORKLOADS

# So few tokens that the update is a large part of the step, as it is beside a GPU.
WORKLOAD = replace(WORKLOADS["llama-32m"], seq=128, batch=2)
CLIPS = {"never": 1e9, "always": 1e-9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="on the drive")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.5, 1])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    common = ["offload.optimizer=nvme", f"offload.dir={arguments.directory}", "run.threads=1"]
    print_header("the clip binds", "early share", "step", "beside none", "the losses' bits")
    for binds, clip in CLIPS.items():
        settings = [*common, f"optimizer.clip_grad_norm={clip}", *arguments.overrides]
        shares = [0, *arguments.shares] if binds == "never" else [0, arguments.shares[-1]]
        rounds = [
            [measure(WORKLOAD, 1, [*settings, f"offload.early_share={s}"], steps=8) for s in shares]
            for _ in range(arguments.rounds)
        ]
        for index, share in enumerate(shares):
            seconds = [statistics.median(r[index].step_seconds[WARM_UP_STEPS:]) for r in rounds]
            ratios = [r[0].tokens_per_second / r[index].tokens_per_second for r in rounds]
            print_row(
                binds,
                share,
                f"{statistics.median(seconds):.3f} s",
                median_and_range(ratios),
                "same" if all(r[index].losses == r[0].losses for r in rounds) else "DIFFER",
            )


if __name__ == "__main__":
    main()

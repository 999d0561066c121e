"""The planner's step time beside the measured one on this machine, as a Markdown table.

The last row of each workload is the layout that `sennit plan --search` picks for two ranks.
The layouts are run in turn, several times, and each counts by its fastest run.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from runs import config_of, measure, print_header, print_row, sennit
from workloads import WORKLOADS

PIPELINE = "2 parallel.pipeline=2 train.micro_batch=1"
LAYOUTS = [
    "1",
    "1 train.micro_batch=1 train.recompute=full",
    "1 run.precision=bf16",
    "2 parallel.zero=0",
    "2 parallel.zero=1",
    "2 parallel.zero=2 train.micro_batch=1",
    "2 parallel.zero=3 train.recompute=full",
    "2 parallel.tensor=2",
    "2 parallel.tensor=2 parallel.sequence=false train.recompute=selective",
    PIPELINE,
    f"{PIPELINE} parallel.schedule=zero-bubble",
    f"{PIPELINE} parallel.schedule=interleaved parallel.virtual_stages=2",
]


def compare(name: str, cluster: Path, steps: int, rounds: int, folder: Path) -> None:
    workload = WORKLOADS[name]
    config = folder / "run.yaml"
    config.write_text(json.dumps(config_of(workload, folder, steps)))

    def plan(ranks: str, *words: str) -> dict[str, Any]:
        return json.loads(
            sennit(Path(), "plan", config, *words, "--ranks", ranks, "--cluster", cluster, "--json")
        )

    pick = " ".join(["2", *plan("2", "--search")["overrides"]])
    layouts = {each: each.split() for each in LAYOUTS} | {f"search: {pick}": pick.split()}
    throughputs = dict.fromkeys(layouts, 0.0)
    for _ in range(rounds):
        for label, (ranks, *overrides) in layouts.items():
            run = measure(workload, int(ranks), overrides, steps)
            throughputs[label] = max(throughputs[label], run.tokens_per_second)
    for label, words in layouts.items():
        planned = plan(*words)["step_seconds"]
        seconds = workload.batch * workload.seq / throughputs[label]
        error = f"{planned / seconds - 1:+.1%}"
        print_row(name, f"`{label}`", f"{planned:.3f}", f"{seconds:.3f}", error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["llama-32m"], help=", ".join(WORKLOADS))
    parser.add_argument("--cluster", type=Path, help="of this machine; else it is calibrated first")
    parser.add_argument("--steps", type=int, default=4, help="timed in each run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = arguments.cluster or Path(folder, "cluster.yaml")
        if arguments.cluster is None:
            sennit(Path(), "calibrate", "-o", cluster, "--nvme", folder)
        print_header("workload", "ranks and layout", "planned s", "measured s", "error")
        for name in arguments.workloads:
            compare(name, cluster, arguments.steps, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()

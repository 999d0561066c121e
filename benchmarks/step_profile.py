"""Each kernel's share of a step on one rank, and how near it is to its limit, as a Markdown table.

A kernel with FLOPs is held to the fastest matmul of a model with large matrices, and any other
to the fastest stream through that model's memory. One that runs from the caches may pass 100%.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runs import config_of, print_header, print_row
from workloads import WORKLOADS, Workload

import sennit
from sennit import _core
from sennit.blueprint import make_blueprint

LARGE = Workload(True, 1, 2048, 16, 16, 4096, 2048, seq=512, batch=4)
PASSES = 4
SMALLEST_SHARE = 0.005


@dataclass
class Cost:
    flops: float = 0
    size: float = 0
    seconds: float = 0


Launches = list[tuple[str, Cost]]


def time_step(w: Workload, precision: str) -> Launches:
    sections = config_of(w, Path(), steps=1)
    settings = {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}
    config = sennit.load_config(None, settings | {"run.precision": precision})
    model = make_blueprint(config, None).model
    timed = _core.Calibrator(config._core).time_kernels(model, config._core, 2)
    return [(name, Cost(flops, size, min(s))) for name, flops, size, _, s in timed]


def at_best(passes: Sequence[Launches]) -> Launches:
    """Whatever else runs on the machine can only slow a launch down."""
    return [min(each, key=lambda launch: launch[1].seconds) for each in zip(*passes, strict=True)]


def limits(launches: Launches) -> tuple[float, float]:
    """FLOPs and bytes a second."""
    costs = [cost for _, cost in launches]
    largest = max(cost.size for cost in costs if not cost.flops)
    return (
        max(cost.flops / cost.seconds for cost in costs),
        max(c.size / c.seconds for c in costs if not c.flops and c.size >= largest / 2),
    )


def profile(w: Workload, launches: Launches, peak: float, bandwidth: float) -> dict[str, str]:
    """A cell for each kernel, and for the whole step."""
    spent: dict[str, float] = defaultdict(float)
    least: dict[str, float] = defaultdict(float)
    for name, cost in launches:
        spent[name] += cost.seconds
        least[name] += cost.flops / peak if cost.flops else cost.size / bandwidth
    step = sum(spent.values())
    cells = {
        f"`{name}`": f"{spent[name] / step:.1%} at {least[name] / spent[name]:.0%}"
        for name in sorted(spent, key=spent.get, reverse=True)
        if spent[name] >= SMALLEST_SHARE * step
    }
    share = w.flops_per_token * w.batch * w.seq / peak / step
    return {"the step": f"{1e3 * step:,.0f} ms at {share:.0%}"} | cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    arguments = parser.parse_args()
    workloads = [LARGE, *(WORKLOADS[name] for name in arguments.workloads)]
    passes = [[time_step(w, arguments.precision) for w in workloads] for _ in range(PASSES)]
    best = dict(zip(workloads, map(at_best, zip(*passes, strict=True)), strict=True))
    peak, bandwidth = limits(best[LARGE])
    print(f"The limits are {peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n")
    columns = [profile(w, best[w], peak, bandwidth) for w in workloads[1:]]
    print_header("kernel", *arguments.workloads)
    for row in dict.fromkeys(row for column in columns for row in column):
        print_row(row, *(column.get(row, "") for column in columns))


if __name__ == "__main__":
    main()

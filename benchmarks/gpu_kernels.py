"""Each kernel's time on one GPU against its limit, in two real layers of several models.

A kernel's limit is the longer of its FLOPs at the GPU's peak and its bytes at the memory's.
"""

import argparse
import json
import subprocess
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from gpu_jobs import FP8, GPT2, HYBRID, MISTRAL, MUON, QWEN, Check, Settings
from runs import print_header, print_row

from sennit import _core
from sennit.verification.speeds import Cost, time_kernels

# The least share of its limit that a kernel has to reach, by the first pattern that fits its name.
# They are low enough that only a wrong path or a bad launch should miss them. A new kernel needs a
# row here, and a job below that runs it.
FLOORS = {
    "linear*": 0.45,
    "attention_peaks": 0.005,
    "attention*dropout*": 0.08,
    "attention*": 0.20,
    "activation*": 0.45,
    "adamw": 0.55,
    "add": 0.45,
    "affine": 0.45,
    "average": 0.45,
    "causal_conv*": 0.15,
    "column_sum": 0.30,
    "combine*": 0.25,
    "copy": 0.45,
    "count_experts": 0.001,
    "cross_entropy*": 0.25,
    "delta_rule*": 0.03,
    "dispatch": 0.25,
    "dropout": 0.25,
    "embedding*": 0.05,
    "exp": 0.45,
    "expert_shares": 0.05,
    "fill": 0.45,
    "fp8_*": 0.60,  # of the peak in bf16
    "grouped_linear*": 0.25,
    "*_heads": 0.25,
    "multiply": 0.45,
    "muon*": 0.45,
    "norm*": 0.30,
    "order_chunks": 0.30,
    "orthogonalize": 0.20,
    "quantize*": 0.20,
    "rotary": 0.30,
    "sort_by_*": 0.005,
    "sum": 0.45,
    "take*": 0.05,
    "top_k": 0.02,
}
JOBS: dict[str, Settings] = {
    "Qwen2.5-1.5B": QWEN | {"train.global_batch": 16, "train.micro_batch": 16},
    "Mistral 7B, with its window": MISTRAL | {"train.global_batch": 4, "train.micro_batch": 4},
    "GPT-2, with dropout": GPT2 | {"train.global_batch": 64, "train.micro_batch": 64},
    "Qwen3.5-0.8B": HYBRID | {"train.global_batch": 16, "train.micro_batch": 16},
    "Mistral 7B, in FP8 with Muon": MISTRAL
    | FP8
    | MUON
    | {"optimizer.qk_clip": 100, "optimizer.ema": 0.99, "train.global_batch": 4},
}
# In a launch that is shorter than this, filling the GPU and draining it weigh too much.
SHORTEST_JUDGED_SECONDS = 100e-6
# A round without rows has no limit. It takes a launch, and at most a pass over the tokens' places.
LONGEST_EMPTY_ROUND_SECONDS = 50e-6


def judge(check: Check, name: str, device: str, costs: dict[str, Cost]) -> None:
    limits, total = check.limits(device), sum(cost.seconds for cost in costs.values())
    print(f"\n{name}\n{device}\n")
    print_header("kernel", "share of the time", "a launch", "speed", "of its limit", "floor")
    failures = []
    for kernel, cost in costs.items():
        launch = cost.seconds / cost.launches
        cells = [kernel, f"{cost.seconds / total:.1%}", f"{launch * 1e6:,.0f} us"]
        if kernel.endswith(", empty round"):
            print_row(*cells, "", "", "")
            if launch > LONGEST_EMPTY_ROUND_SECONDS and not check.arguments.rehearse:
                failures.append(f"{kernel} takes {launch * 1e6:,.0f} us in {name}")
            continue
        reached = max(cost.flops / limits.flops, cost.size / limits.bandwidth) / cost.seconds
        floor = next((each for match, each in FLOORS.items() if fnmatchcase(kernel, match)), None)
        is_judged = launch >= SHORTEST_JUDGED_SECONDS and not check.arguments.rehearse
        least = f"{floor:.1%}" if floor and is_judged else ""
        print_row(*cells, cost.speed, f"{reached:.1%}", least)
        if floor is None:
            failures.append(f"{kernel} has no row in FLOORS")
        elif is_judged and reached < floor:
            failures.append(f"{kernel} reaches {reached:.1%} of its limit in {name}")
    check.require(not failures, "; ".join(failures))


def time_job(check: Check, name: str, job: Settings) -> None:
    config = check.config(Path(), job, {"model.layers": 2})
    calibrator = _core.Calibrator(config._core)
    costs = time_kernels(calibrator, config)
    judge(check, name, calibrator.description, costs)
    check.require_tensor_cores(name, calibrator.description)


def time_experts(check: Check, program: Path) -> None:
    """One GPU has no peers to bring it tokens, so a program of its own makes up their rows."""
    command = [str(program), *["tiny"] * check.arguments.rehearse]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    head, *samples = map(json.loads, lines.splitlines())
    layers: dict[str, dict[str, Cost]] = defaultdict(dict)
    for sample in samples:
        cost = Cost(1, sample["flops"], sample["bytes"], sample["seconds"])
        layers[sample["layer"]][sample["kernel"]] = cost
    for name, costs in layers.items():
        judge(check, name, head["device"], costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=Path, metavar="PROGRAM", help="a built bench_experts")
    check = Check(parser)
    if check.arguments.experts:
        time_experts(check, check.arguments.experts)
    for name, job in JOBS.items():
        if check.can_run(name, job):
            time_job(check, name, job)
    check.finish()


if __name__ == "__main__":
    main()

"""Muon beside AdamW: what its update costs, and how soon each reaches one loss on real text."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from runs import (
    config_of,
    metrics_of,
    prepare_text,
    print_header,
    print_row,
    sennit,
    write_random_tokens,
)
from step_profile import LARGE, limits, time_step
from workloads import WORKLOADS, Workload

UPDATE_KERNELS = {"adamw", "muon_direction", "orthogonalize", "muon"}
TRACED_STEPS = [2, 3, 4, 5, 6]
SHARE_OF_MATMUL_RATE = 0.8

DEMO = Path(__file__).parents[1] / "configs/demo.yaml"
LEARNING_RATES = {"adamw": (1.25e-3, 2.5e-3, 5e-3), "muon": (2.5e-3, 5e-3, 1e-2)}
SHORTER = (0.75, 0.55, 0.5, 0.4, 0.3)


def iteration_flops(w: Workload) -> float:
    """Of five iterations of three matmuls on each matrix of a Llama."""
    kv = w.hidden // w.heads * w.kv_heads
    sides = [sorted((w.hidden, other)) for other in 2 * [w.hidden, kv] + 3 * [w.ffn]]
    return w.layers * sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in sides)


def trace_update(w: Workload, optimizer: str, ranks: int) -> tuple[float, list[float]]:
    """Seconds from the update's first kernel to its last, and those that each rank iterates."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_tokens(folder / "tokens", w.vocab, 64 * w.batch * w.seq)
        (folder / "run.yaml").write_text(json.dumps(config_of(w, folder, TRACED_STEPS[-1])))
        overrides = [f"optimizer.name={optimizer}", f"debug.trace_steps={TRACED_STEPS}"]
        sennit(folder, "train", "run.yaml", *overrides, "-n", str(ranks))
        traces = [json.loads(path.read_text()) for path in (folder / "run/traces").iterdir()]
    updates = []
    for trace in traces:
        spans = [each for each in trace["traceEvents"] if each["name"] in UPDATE_KERNELS]
        iterating: dict[int, float] = defaultdict(float)
        for span in spans:
            iterating[span["pid"]] += (span["name"] == "orthogonalize") * span["dur"] / 1e6
        lasted = max(s["ts"] + s["dur"] for s in spans) - min(s["ts"] for s in spans)
        updates.append((lasted / 1e6, [iterating[rank] for rank in sorted(iterating)]))
    return statistics.median_low(updates)


def cost(_: argparse.Namespace) -> None:
    print_header("workload", "ranks", "AdamW", "allowed", "Muon", "iterating, by rank")
    for name in ("llama-1m", "llama-32m"):
        w = WORKLOADS[name]
        peak, _bandwidth = limits(time_step(LARGE, "fp32"))
        for ranks in (1, 2):
            adamw, _idle = trace_update(w, "adamw", ranks)
            muon, iterating = trace_update(w, "muon", ranks)
            allowed = adamw + iteration_flops(w) / (SHARE_OF_MATMUL_RATE * peak)
            shares = " and ".join(f"{each / sum(iterating):.0%}" for each in iterating)
            times = (f"{1e3 * each:,.1f} ms" for each in (adamw, allowed, muon))
            print_row(name, ranks, *times, shares)


@dataclass(frozen=True)
class Result:
    loss: float
    lr: float
    steps: int
    tokens: int
    seconds: float


def race(arguments: argparse.Namespace) -> None:
    """Each run has its whole schedule, so a shorter one is no prefix of a longer."""

    def train(optimizer: str, lr: float, steps: int) -> Result:
        run = f"{optimizer}-{lr}-{steps}"
        settings = {"run.dir": run, "run.device": "cpu", "checkpoint.every": 0}
        settings |= {"data.train": "train", "data.validation": "held-out"}
        settings |= {"train.steps": steps, "train.eval_every": steps, "train.eval_batches": 32}
        settings |= {"optimizer.name": optimizer, "optimizer.lr": lr}
        words = [f"{key}={value}" for key, value in settings.items()]
        sennit(folder, "train", str(DEMO), *words, *arguments.overrides, "-n", "2")
        lines = metrics_of(folder / run)
        seconds = sum(line["step_seconds"] for line in lines)
        result = Result(lines[-1]["validation_loss"], lr, steps, lines[-1]["tokens"], seconds)
        print_row(optimizer, lr, f"{result.tokens:,}", f"{seconds:.1f}", f"{result.loss:.4f}")
        return result

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare_text(arguments.text, folder)
        print_header("optimizer", "learning rate", "tokens", "seconds", "validation loss")
        best = {
            optimizer: min(
                (train(optimizer, lr, arguments.steps) for lr in rates), key=lambda it: it.loss
            )
            for optimizer, rates in LEARNING_RATES.items()
        }
        winner, loser = sorted(best, key=lambda optimizer: best[optimizer].loss)
        for share in SHORTER:
            if (
                train(winner, best[winner].lr, round(share * arguments.steps)).loss
                > best[loser].loss
            ):
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("cost").set_defaults(part=cost)
    of_race = parts.add_parser("race")
    of_race.set_defaults(part=race)
    of_race.add_argument("text", type=Path, help="a megabyte of it, or more")
    of_race.add_argument("overrides", nargs="*", help="for all the runs, such as run.seed=2")
    of_race.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    arguments.part(arguments)


if __name__ == "__main__":
    main()

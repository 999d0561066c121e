"""The planner's step time beside that of published runs, as a Markdown table.

The CSV has a row for each run, with the columns name, gpu, gpus, layers, hidden, ffn, heads,
kv_heads, vocab, seq_len, tp, pp, cp, chunks_per_rank, schedule, zero_stage, recompute, micro_batch,
global_batch, precision and note, and one of step_seconds, tokens_per_s_per_gpu and tflops_per_gpu.
Every third model of a cluster is held out: --fit does not see it.
"""

import argparse
import csv
import re
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from runs import print_header, print_row

import sennit
from sennit.plan import predict

SHIPPED = Path(sennit.__file__).with_name("clusters")
CLUSTERS = {
    "A100-80GB": "dgx-a100",
    "H100": "dgx-h100",
    "H100-80GB": "dgx-h100",
    "H200": "dgx-h200",
}
SCHEDULES = {
    "none": "1f1b",
    "1f1b": "1f1b",
    "": "interleaved",
    "interleaved-1f1b": "interleaved",
    "interleaved-flexible": "interleaved",
    "zb-1p": "zero-bubble",
    "zb-v": "zero-bubble-v",
}
# What --fit moves in a cluster file: the number that follows each of these.
CONSTANTS = {
    "products, TFLOP/s": r'"linear\*", tflops: ',
    "attention, TFLOP/s": r'"attention\*", tflops: ',
    "other kernels, GB/s": r"\n +bandwidth: ",
    "inside a node, GB/s": r"  node: \{bandwidth: ",
    "between nodes, GB/s": r"network: \{bandwidth: ",
    "spread of the devices": r"spread: ",
}


@dataclass(frozen=True)
class Run:
    name: str
    cluster: str
    ranks: int
    config: sennit.Config
    seconds: float
    held_out: bool

    def error(self, cluster: str) -> float:
        return float(predict(self.config, self.ranks, cluster)["step_seconds"] / self.seconds - 1)


def settings_of(row: dict[str, str]) -> dict[str, object]:
    """Where a source is silent, the usual choice stands in."""

    def number(column: str, default: int | None = None) -> int | None:
        return int(row[column]) if row[column] else default

    layers, pipeline = int(row["layers"]), int(row["pp"])
    schedule = SCHEDULES[row["schedule"]] if pipeline > 1 else "1f1b"
    stages = number("chunks_per_rank", min(4, layers // pipeline))
    recompute = row["recompute"] or "none"
    return {
        "model.family": "llama" if row["kv_heads"] else "gpt2",
        **{f"model.{key}": number(key) for key in ("layers", "hidden", "ffn", "heads", "kv_heads")},
        "model.vocab": number("vocab", 50304),
        "model.dropout": 0,
        "data.seq_len": number("seq_len"),
        "train.steps": 1,
        "train.global_batch": number("global_batch"),
        "train.micro_batch": number("micro_batch"),
        "train.recompute": recompute if recompute in ("none", "full") else "selective",
        "parallel.tensor": number("tp"),
        "parallel.sequence": "no sequence parallelism" not in row["note"].lower(),
        "parallel.pipeline": pipeline,
        "parallel.schedule": schedule,
        "parallel.virtual_stages": stages if schedule == "interleaved" else 1,
        "parallel.zero": number("zero_stage", 1),
    }


def published_seconds(row: dict[str, str]) -> float:
    if row["step_seconds"]:
        return float(row["step_seconds"])
    tokens = int(row["global_batch"]) * int(row["seq_len"]) / int(row["gpus"])
    if row["tokens_per_s_per_gpu"]:
        return tokens / float(row["tokens_per_s_per_gpu"])
    # The sources count all of attention, and not its causal half.
    hidden = int(row["hidden"])
    ffn = (3 if row["kv_heads"] else 2) * int(row["ffn"] or 4 * hidden)
    kv = hidden * int(row["kv_heads"] or row["heads"]) / int(row["heads"])
    layer = hidden * (2 * hidden + 2 * kv + ffn + 2 * int(row["seq_len"]))
    passes = 4 if "count recomputation" in row["note"].lower() else 3
    flops = 2 * (passes * int(row["layers"]) * layer + 3 * hidden * int(row["vocab"]))
    return tokens * flops / (float(row["tflops_per_gpu"]) * 1e12)


def read_runs(file: Path) -> tuple[list[Run], int]:
    """The runs that Sennit can express on a shipped cluster, and the number of the others."""
    with file.open(newline="", encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    models: dict[str, list[tuple[str, str]]] = {}
    runs = []
    for row in rows:
        is_known = row["gpu"] in CLUSTERS and row["schedule"] in SCHEDULES
        if not is_known or row["precision"] == "fp8" or row["cp"] not in ("", "1"):
            continue
        cluster, model = CLUSTERS[row["gpu"]], (row["layers"], row["hidden"])
        seen = models.setdefault(cluster, [])
        if model not in seen:
            seen.append(model)
        config = sennit.load_config(None, settings_of(row))
        held_out = seen.index(model) % 3 == 2
        runs.append(
            Run(row["name"], cluster, int(row["gpus"]), config, published_seconds(row), held_out)
        )
    return runs, len(rows) - len(runs)


def fit(cluster: str, runs: list[Run], rounds: int = 3) -> None:
    """Gauss-Newton on the absolute errors, with a pull towards the file's present values."""
    text = (SHIPPED / f"{cluster}.yaml").read_text()
    patterns = [re.compile(f"({before})([0-9.]+)") for before in CONSTANTS.values()]
    start = np.log([float(pattern.findall(text)[0][1]) for pattern in patterns])

    def errors(values: np.ndarray) -> np.ndarray:
        changed = text
        for pattern, value in zip(patterns, np.exp(values), strict=True):
            changed = pattern.sub(rf"\g<1>{value:.4f}", changed, count=1)
        with tempfile.NamedTemporaryFile("w") as file:
            print(changed, file=file, flush=True)
            return np.log1p([run.error(file.name) for run in runs])

    values, pull, nudge = start.copy(), np.eye(len(start)), 0.05
    for _ in range(rounds):
        now = errors(values)
        slopes = np.array([errors(values + nudge * unit) - now for unit in pull]).T / nudge
        step = np.zeros_like(values)
        for _ in range(20):
            weighted = slopes.T / np.maximum(np.abs(now + slopes @ step), 0.02)
            step = np.linalg.solve(weighted @ slopes + pull, start - values - weighted @ now)
        values += step
    for name, value in zip(CONSTANTS, np.exp(values), strict=True):
        print_row(cluster, name, f"{value:.3g}" if value < 1 else f"{value:.0f}")


def report(runs: list[Run], left_out: int) -> None:
    print_header("run", "cluster", "held out", "published s", "error")
    errors = []
    for run in runs:
        errors.append((run, run.error(run.cluster)))
        held = "yes" if run.held_out else ""
        print_row(run.name, run.cluster, held, f"{run.seconds:.3g}", f"{errors[-1][1]:+.1%}")

    def summary(cluster: str, *kinds: bool) -> str:
        found = [abs(e) for r, e in errors if cluster in (r.cluster, "all") and r.held_out in kinds]
        return f"{statistics.median(found):.1%} of {len(found)}" if found else ""

    print(f"\n{left_out} runs cannot be expressed. The median error of the others:\n")
    print_header("cluster", "all runs", "fitted", "held out")
    for name in [*sorted({run.cluster for run in runs}), "all"]:
        print_row(name, summary(name, False, True), summary(name, False), summary(name, True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("csv", type=Path)
    parser.add_argument("--fit", metavar="CLUSTER", help="print the constants that fit best")
    arguments = parser.parse_args()
    runs, left_out = read_runs(arguments.csv)
    if arguments.fit:
        fit(arguments.fit, [r for r in runs if r.cluster == arguments.fit and not r.held_out])
    else:
        report(runs, left_out)


if __name__ == "__main__":
    main()

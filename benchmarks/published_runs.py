"""The planner's step time beside that of published runs, as Markdown tables.

The CSV has a row for each run, with the columns source_url, name, gpu, gpus, layers, hidden, ffn,
heads, kv_heads, vocab, seq_len, tp, pp, cp, chunks_per_rank, schedule, zero_stage, recompute,
micro_batch, global_batch, precision and note, and one of step_seconds, tokens_per_s_per_gpu and
tflops_per_gpu.

A series is the runs of one model from one source. Of each cluster's series, every third is held out
of the fit, beginning with the first. So are all runs on the H200, which follows the H100.
"""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from runs import print_header, print_row

import sennit
from sennit import _core
from sennit.blueprint import make_blueprint

SHIPPED = Path(sennit.__file__).parent / "planner" / "clusters"
# An H100 with slower memory and a power cap, on which only torchtitan's runs were made. Its share
# of the H100's FLOP rates is fitted, and for attention apart, which they spend far longer on.
CAPPED_GPU, CAPPED_MEMORY = "H100-96GB-HBM2e-500W", 2.4 / 3.35
CAPPED = {
    "capped H100, matmuls": (r'"(?:linear|fp8_)\*", tflops: (\d+)', 0.71),
    "capped H100, attention": (r'"attention\w*\*", tflops: (\d+)', 0.33),
}
CLUSTERS = {
    "A100-80GB": "dgx-a100",
    "H100": "dgx-h100",
    "H100-80GB": "dgx-h100",
    CAPPED_GPU: "dgx-h100",
    "H200": "dgx-h200",
}
# The clusters that are fitted, each with the files that take its fit.
FITTED = {"dgx-a100": ["dgx-a100"], "dgx-h100": ["dgx-h100", "dgx-h200"]}
SCHEDULES = {
    "none": "1f1b",
    "1f1b": "1f1b",
    "": "interleaved",
    "interleaved-1f1b": "interleaved",
    "interleaved-flexible": "interleaved",
    "zb-1p": "zero-bubble",
    "zb-v": "zero-bubble-v",
}
# What a fit moves in a cluster file: the numbers in each group. A speed's cost is its inverse.
CONSTANTS = {
    "matmuls, TFLOP/s": (r'"linear\*", tflops: (\d+)', -1),
    "matmuls, half lengths": (r'"linear\*".*half: (\[.*\])', 1),
    "FP8 matmuls, TFLOP/s": (r'"fp8_\*", tflops: (\d+)', -1),
    "attention, TFLOP/s": (r'"attention\*", tflops: ([\d.]+).*# fitted', -1),
    "other kernels, GB/s": (r"\n +bandwidth: (\d+)", -1),
    "quantisation, GB/s": (r'"quantize\*", bandwidth: (\d+)', -1),
    "spread of the devices": (r"spread: ([\d.]+)", 1),
}

# How many times as long as now the work takes that each constant governs.
Costs = Mapping[str, float]


@dataclass(frozen=True)
class Run:
    name: str
    gpu: str
    ranks: int
    config: sennit.Config
    model: _core.Model
    seconds: float
    is_fitted: bool

    def error(self, costs: Costs) -> float:
        text = cluster_file(CLUSTERS[self.gpu], costs)
        if self.gpu == CAPPED_GPU:
            for name, (pattern, share) in CAPPED.items():
                text = scale(text, pattern, share / costs.get(name, 1), count=0)
            device, node, rest = text.partition("\nnode:")
            text = scale(device, r"bandwidth: (\d+)", CAPPED_MEMORY, count=0) + node + rest
        cluster = _core.Cluster(text, self.gpu)
        planner = _core.Planner(self.config._core, self.model, self.ranks, b"", cluster)
        return planner.step_seconds() / self.seconds - 1

    def depends_on(self, constant: str) -> bool:
        if constant.startswith(("FP8", "quantisation")):
            return bool(self.config["run.precision"] == "fp8")
        return constant not in CAPPED or self.gpu == CAPPED_GPU


def settings_of(row: dict[str, str]) -> dict[str, object]:
    """Where a source is silent, the usual choice stands in."""

    def number(column: str, default: int | None = None) -> int | None:
        return int(row[column]) if row[column] else default

    layers, pipeline = int(row["layers"]), int(row["pp"])
    schedule = SCHEDULES[row["schedule"]] if pipeline > 1 else "1f1b"
    stages = number("chunks_per_rank", min(4, layers // pipeline))
    recompute = row["recompute"] or "none"
    # These trainers scale each FP8 tensor as a whole.
    fp8 = {"run.precision": "fp8", "run.fp8_scaling": "tensor"} if row["precision"] == "fp8" else {}
    says_overlap = re.search(r"async ?tp|TP and PP communication overlapped", row["note"], re.I)
    return fp8 | {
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
        "parallel.overlap": bool(says_overlap) or "Megatron-Bridge" in row["source_url"],
        "parallel.context": number("cp", 1),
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
    runs = []
    series: dict[str, dict[tuple[str, str, str], int]] = defaultdict(dict)
    for row in rows:
        if row["gpu"] not in CLUSTERS or row["schedule"] not in SCHEDULES:
            continue
        cluster, source = CLUSTERS[row["gpu"]], row["source_url"].partition("/blob/")[0]
        known = series[cluster]
        place = known.setdefault((source, row["layers"], row["hidden"]), len(known))
        is_fitted = cluster in FITTED and place % 3 != 0
        config = sennit.load_config(None, settings_of(row))
        model = make_blueprint(config, None, weights=False, runs=False).model
        seconds = published_seconds(row)
        runs.append(
            Run(row["name"], row["gpu"], int(row["gpus"]), config, model, seconds, is_fitted)
        )
    return runs, len(rows) - len(runs)


def scale(text: str, pattern: str, factor: float, count: int = 1) -> str:
    """Multiplies the numbers in the group of the first `count` matches, or of all."""

    def scaled(found: re.Match[str]) -> str:
        numbers = re.sub(
            r"[\d.]+", lambda it: f"{float(f'{float(it[0]) * factor:.3g}'):g}", found[1]
        )
        return text[found.start() : found.start(1)] + numbers + text[found.end(1) : found.end()]

    return re.sub(pattern, scaled, text, count=count)


def cluster_file(cluster: str, costs: Costs) -> str:
    text = (SHIPPED / f"{cluster}.yaml").read_text()
    for name, (pattern, power) in CONSTANTS.items():
        text = scale(text, pattern, costs.get(name, 1) ** power)
    return text


def least_cost(text: str, constant: str) -> float:
    """No kernel moves its bytes faster than the optimizer's, which reaches the memory's limit."""
    if not constant.endswith("GB/s"):
        return 0.25
    limit = re.search(r"adamw, bandwidth: (\d+)", text)[1]
    return float(re.search(CONSTANTS[constant][0], text)[1]) / float(limit)


def robust_step(jacobian: np.ndarray, errors: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Least Cauchy loss, as some runs are bound by their trainer, with a pull towards no step."""
    step, pull, width = np.zeros(jacobian.shape[1]), 4, 0.05
    for _ in range(500):
        for at, column in enumerate(jacobian.T):
            left = errors + jacobian @ step
            weighted = column / (left**2 + width**2)
            change = (weighted @ left + pull * step[at]) / (weighted @ column + pull)
            step[at] = max(least[at], step[at] - change)
    return step


def fit(cluster: str, runs: list[Run]) -> Costs:
    """A step's time is nearly linear in each cost, so one Jacobian serves both rounds."""
    text, nudge = cluster_file(cluster, {}), 0.25
    names = [name for name, (pattern, _) in CONSTANTS.items() if re.search(pattern, text)]
    names += [*CAPPED] * any(run.gpu == CAPPED_GPU for run in runs)
    errors = np.array([run.error({}) for run in runs])
    jacobian = np.array(
        [
            [
                (run.error({name: 1 + nudge}) - now) / nudge if run.depends_on(name) else 0
                for name in names
            ]
            for run, now in zip(runs, errors, strict=True)
        ]
    )
    least = np.array([least_cost(text, name) for name in names])
    costs = 1 + robust_step(jacobian, errors, least - 1)
    errors = np.array([run.error(dict(zip(names, costs, strict=True))) for run in runs])
    costs += robust_step(jacobian, errors, least - costs)
    return dict(zip(names, costs, strict=True))


def refit(cluster: str, runs: list[Run], output: Path | None) -> None:
    costs = fit(cluster, [run for run in runs if run.is_fitted and CLUSTERS[run.gpu] == cluster])
    text = cluster_file(cluster, costs)
    print_header("constant", "best value")
    for name, cost in costs.items():
        if name in CAPPED:
            print_row(f"{name} (set it in this script)", f"{CAPPED[name][1] / cost:.2f}")
        else:
            print_row(name, re.search(CONSTANTS[name][0], text)[1])
    for name in FITTED[cluster] if output else []:
        (output / f"{name}.yaml").write_text(cluster_file(name, costs))


def report(runs: list[Run], left_out: int) -> None:
    print_header("run", "GPU", "fitted", "published s", "error")
    errors = {}
    for run in runs:
        error = errors[run.name] = run.error({})
        print_row(
            run.name,
            run.gpu,
            "yes" if run.is_fitted else "no",
            f"{run.seconds:.3g}",
            f"{error:+.1%}",
        )

    kinds: dict[str, Callable[[Run], bool]] = {
        "on A100s": lambda run: CLUSTERS[run.gpu] == "dgx-a100",
        "on H100s and H200s": lambda run: CLUSTERS[run.gpu] != "dgx-a100",
        "in FP8": lambda run: run.config["run.precision"] == "fp8",
        "with context parallelism": lambda run: run.config["parallel.context"] > 1,
        "all": lambda _: True,
    }
    print(f"\n{left_out} runs cannot be expressed. The others:\n")
    figures = ("median error", "90th percentile")
    print_header("runs", "fitted", *figures, "held out", *figures)
    for kind, has in kinds.items():
        cells: list[object] = []
        for is_fitted in (True, False):
            sizes = [
                abs(errors[run.name]) for run in runs if has(run) and run.is_fitted == is_fitted
            ]
            cells += [
                len(sizes),
                *(f"{np.percentile(sizes, q):.1%}" if sizes else "" for q in (50, 90)),
            ]
        print_row(kind, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("csv", type=Path)
    parser.add_argument("--fit", choices=FITTED, help="print the constants that fit best")
    parser.add_argument("-o", type=Path, metavar="DIR", help="write the fitted cluster files there")
    arguments = parser.parse_args()
    if arguments.o and not arguments.fit:
        parser.error("-o needs --fit")
    runs, left_out = read_runs(arguments.csv)
    if arguments.fit:
        refit(arguments.fit, runs, arguments.o)
    else:
        report(runs, left_out)


if __name__ == "__main__":
    main()

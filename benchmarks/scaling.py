"""How costs grow when one side of a job grows tenfold, as a Markdown table of ratios."""

from dataclasses import replace

from runs import measure, print_header, print_row
from workloads import Workload

BASE = Workload(True, 4, 256, 4, 2, 704, 1024, seq=512, batch=4)
LAYOUT = ["parallel.pipeline=2", "train.micro_batch=1"]
GROWN = {
    "layers": replace(BASE, layers=10 * BASE.layers),
    "micro-batches": replace(BASE, batch=10 * BASE.batch),
    "sequence length": replace(BASE, seq=10 * BASE.seq),
}


def costs(w: Workload) -> list[float]:
    run, tokens = measure(w, 2, LAYOUT), w.batch * w.seq
    step = tokens / run.tokens_per_second
    return [tokens * w.flops_per_token, step, run.planned_mib, run.overhead_seconds]


def main() -> None:
    print_header("ten times the", "FLOPs", "step time", "planned memory", "start-up time")
    for name, grown in GROWN.items():
        print_row(name, *(f"{b / a:.1f}x" for a, b in zip(costs(BASE), costs(grown), strict=True)))


if __name__ == "__main__":
    main()

"""What two expert or context ranks of one thread each keep of one two-thread rank's speed."""

from runs import measure, median_and_range, print_header, print_row
from workloads import WORKLOADS

LAYOUTS = [
    ("moe-60m", ["parallel.expert=2"]),
    ("moe-60m", ["parallel.expert=2", "parallel.expert_transfer=all-to-all"]),
    ("long-8k", ["parallel.context=2"]),
]


def main() -> None:
    print_header("workload", "two ranks with", "speed", "planned memory")
    for name, overrides in LAYOUTS:
        w = WORKLOADS[name]
        pairs = [(measure(w, 2, overrides), measure(w, 1, [])) for _ in range(3)]
        ratios = [two.tokens_per_second / one.tokens_per_second for two, one in pairs]
        print_row(
            name,
            f"`{' '.join(overrides)}`",
            median_and_range(ratios),
            f"{pairs[0][0].planned_mib / pairs[0][1].planned_mib:.2f}x",
        )


if __name__ == "__main__":
    main()

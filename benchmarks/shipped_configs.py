"""Each shipped GPU config beside the layout that `sennit plan --search` picks, as a Markdown table.

The status is 1 if a config does not fit, or if its step is over 5% longer than the pick's.
"""

import argparse
import sys
from pathlib import Path

from runs import print_header, print_row

from sennit.planner.plan import load_for_planning, predict, search

CONFIGS = Path(__file__).parents[1] / "configs"
RANKS = {
    "qwen2.5-1.5b": 8,
    "llama3-8b": 64,
    "llama3-8b-128k": 512,
    "qwen3-30b-a3b": 64,
    "llama3-70b": 512,
    "llama3-70b-offload": 8,
    "gpt3-175b": 1024,
}
TOLERANCE = 0.05


def is_near_its_best(name: str) -> bool:
    config = load_for_planning(str(CONFIGS / f"{name}.yaml"), [])
    own, pick = (plan(config, RANKS[name], "dgx-h100") for plan in (predict, search))
    utilizations = (f"{plan['model_flops_utilization']:.1%}" for plan in (own, pick))
    print_row(f"`{name}`", RANKS[name], *utilizations, " ".join(pick["overrides"]))
    return bool(own["fits"] and own["step_seconds"] <= (1 + TOLERANCE) * pick["step_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RANKS), help=", ".join(RANKS))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in RANKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(RANKS)}")
    print_header("config", "H100s", "MFU", "MFU of the pick", "the pick")
    if behind := [name for name in names if not is_near_its_best(name)]:
        sys.exit(f"these do not fit, or are slower than their pick: {', '.join(behind)}")


if __name__ == "__main__":
    main()

"""The training runs of `make gpu-check`. The argument is the number of ranks."""

import re
import sys

from cuda_runs import EVERY_AXIS, MODELS, error_of, tolerance_of, train_on, train_on_cpu
from harness import write_data


def main(ranks):
    """Prints how far each layout of so many ranks is from the CPU, and tells whether all agree."""
    layouts = [{}]
    if ranks > 1:
        layouts = [{"parallel.zero": 3}, {"parallel.tensor": 2}, {"parallel.pipeline": 2}]
        layouts += [EVERY_AXIS] if ranks >= 4 else []
    models = MODELS.values() if ranks == 1 else [{}, MODELS["qwen2 in bf16"]]
    cases = [{"train.global_batch": 16} | model | layout for model in models for layout in layouts]
    agree = True
    write_data()
    for settings, outcome in zip(cases, train_on(ranks, [(c, {}) for c in cases]), strict=True):
        error = error_of(outcome, train_on_cpu(settings))
        agree &= error < tolerance_of(settings)
        print(settings, re.findall(r"^device +(.*)", outcome["summary"], re.MULTILINE)[0], sep="\n")
        print(f"error {error:.1e}, of {tolerance_of(settings):.0e} allowed\n")
    return agree


if __name__ == "__main__":
    sys.exit(0 if main(int(sys.argv[1])) else 1)

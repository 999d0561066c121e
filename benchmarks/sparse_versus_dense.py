"""A small mixture of experts on real text, beside the dense model of equal FLOPs.

The models read bytes, for one epoch. The first 2% of the text is held out.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from runs import metrics_of, prepare_text, print_header, print_row, sennit

HIDDEN, EXPERTS, CHOICES, EXPERT_FFN, LAST_STEPS = 96, 8, 2, 96, 20
CONFIG = {
    "run": {"device": "cpu"},
    "model": {"layers": 3, "hidden": HIDDEN, "heads": 3},
    "data": {"train": "train", "validation": "held-out", "seq_len": 128},
    "train": {"epochs": 1, "global_batch": 16, "eval_batches": 32},
    "optimizer": {"lr": 3e-3, "min_lr": 3e-4, "warmup_steps": 50},
    "checkpoint": {"every": 0},
}
SPARSE = [
    "model.family=qwen3_moe",
    f"model.experts={EXPERTS}",
    f"model.experts_per_token={CHOICES}",
    f"model.expert_ffn={EXPERT_FFN}",
]
MODELS = {
    # A feature of an MLP costs what three experts cost the router.
    "dense": ["model.family=qwen3", f"model.ffn={CHOICES * EXPERT_FFN + round(EXPERTS / 3)}"],
    "shares by sequence": SPARSE,
    "shares of the step before": [*SPARSE, "router.balance_over=batch"],
    "no balance loss": [*SPARSE, "router.balance_loss=0"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a few megabytes of it")
    parser.add_argument("overrides", nargs="*", help="for all the runs, such as run.seed=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.yaml").write_text(json.dumps(CONFIG))
        prepare_text(arguments.text, folder)
        print_header("model", "validation loss", "fullest expert, last step", f"last {LAST_STEPS}")
        for index, (model, overrides) in enumerate(MODELS.items()):
            sennit(
                folder, "train", "run.yaml", f"run.dir={index}", *overrides, *arguments.overrides
            )
            steps = metrics_of(folder / str(index))[-LAST_STEPS:]
            loads = [max(step["expert_load"].values()) for step in steps if "expert_load" in step]
            shown = [f"{loads[-1]:.2f}x", f"{statistics.mean(loads):.2f}x"] if loads else ["", ""]
            print_row(model, f"{steps[-1]['validation_loss']:.4f}", *shown)


if __name__ == "__main__":
    main()

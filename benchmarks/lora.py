"""A LoRA fine-tune of SmolLM2-135M-Instruct on packed chats, beside transformers with PEFT.

Both count the answers' tokens alone, so neither gains by padding. Each ratio is of adjacent runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from runs import WARM_UP_STEPS, median_and_range, metrics_of, print_header, print_row, run_peer

from sennit import _core, load_config
from sennit.data.sources import tokenize
from sennit.data.tokenizer import load_tokenizer

MODEL, SEQ_LEN, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 4


def write_job(text: Path, folder: Path) -> Path:
    """Its chats are runs of words: a question of 10 to 60, and an answer of 30 to 200."""
    words, dice = iter(text.read_text(encoding="utf-8-sig").split()), np.random.default_rng(0)

    def message(role: str, least: int, most: int) -> dict[str, str]:
        return {
            "role": role,
            "content": " ".join(next(words) for _ in range(dice.integers(least, most))),
        }

    chats = [
        {"messages": [message("user", 10, 60), message("assistant", 30, 200)]} for _ in range(60)
    ]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    data = {"train": str(folder / "chats.jsonl"), "format": "chat", "seq_len": SEQ_LEN}
    config = {
        "run": {"dir": str(folder / "run"), "device": "cpu"},
        "model": {"pretrained": MODEL},
        "lora": {"rank": 8},
        "data": data | {"shuffle": False, "cache": str(folder / "cache")},
        "train": {"steps": WARM_UP_STEPS + STEPS, "global_batch": 1},
        "checkpoint": {"every": 0},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return folder / "run.yaml"


def count_answer_tokens(file: Path) -> int:
    """In the steps that are timed."""
    config = load_config(file)
    data = _core.TrainingData(config._core, tokenize(config, load_tokenizer(MODEL), training=True))
    samples = (data.read(0, WARM_UP_STEPS + step, SEQ_LEN) for step in range(STEPS))
    return sum(target >= 0 for *_, targets in samples for target in targets)


def train(file: Path, answers: int) -> dict[str, float]:
    job = subprocess.Popen(
        [sys.executable, "-m", "sennit", "train", file], stdout=subprocess.DEVNULL
    )
    _, job.returncode, usage = os.wait4(job.pid, 0)
    if job.returncode:
        sys.exit("the run failed")
    lines = metrics_of(file.parent / "run")
    seconds = sum(line["step_seconds"] for line in lines if line["step"] > WARM_UP_STEPS)
    return {"tokens_per_s": answers / seconds, "peak_rss_mib": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has transformers and PEFT")
    parser.add_argument("text", type=Path, help="English prose, of 20,000 words or more")
    parser.add_argument(
        "--modes", nargs="+", default=["eager"], help="or compile, which is slow to start"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_header("peer", "answer tokens/s", "the peer's", "speed", "peak memory")
    with tempfile.TemporaryDirectory() as folder:
        file = write_job(arguments.text, Path(folder))
        answers = count_answer_tokens(file)
        for mode in arguments.modes:
            pairs = [
                (
                    train(file, answers),
                    run_peer(arguments.python, str(file), 1, mode, script="lora_peer.py"),
                )
                for _ in range(arguments.rounds)
            ]
            speeds = [[each["tokens_per_s"] for each in pair] for pair in pairs]
            ratios = [ours / theirs for ours, theirs in speeds]
            print_row(
                mode,
                *(f"{statistics.median(side):.0f}" for side in zip(*speeds, strict=True)),
                median_and_range(ratios),
                f"{max(a['peak_rss_mib'] / b['peak_rss_mib'] for a, b in pairs):.2f}x",
            )


if __name__ == "__main__":
    main()

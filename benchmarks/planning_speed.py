"""The CPU time and the memory that `sennit plan` takes on large jobs, as a Markdown table."""

import os
import subprocess
import sys
from pathlib import Path

from runs import print_header, print_row

CONFIGS = Path(__file__).parents[1] / "configs"
TRILLION = (
    "gpt3-175b.yaml model.layers=128 model.hidden=25600 model.heads=160 train.global_batch=3072 "
    "parallel.tensor=8 parallel.pipeline=64 train.recompute=full --ranks 3072 --cluster dgx-a100"
)
CASES = {
    "a trillion parameters on 3,072 GPUs, 1F1B": (
        f"{TRILLION} parallel.schedule=1f1b parallel.virtual_stages=1"
    ),
    "the same, interleaved": f"{TRILLION} parallel.schedule=interleaved parallel.virtual_stages=2",
    "a search for Llama 3 70B on 512 GPUs": (
        "llama3-70b.yaml --ranks 512 --cluster dgx-h100 --search"
    ),
}


def main() -> None:
    print_header("plan", "CPU seconds", "peak MiB")
    for name, words in CASES.items():
        config, *rest = words.split()
        command = [sys.executable, "-m", "sennit", "plan", str(CONFIGS / config), *rest]
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, job.returncode, usage = os.wait4(job.pid, 0)
        if job.returncode:
            sys.exit(f"{name}: the plan failed")
        print_row(name, f"{usage.ru_utime + usage.ru_stime:.1f}", usage.ru_maxrss // 1024)


if __name__ == "__main__":
    main()

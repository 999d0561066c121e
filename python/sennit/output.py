"""What a run prints."""

import os
import sys


def say(text: str) -> None:
    """Prints. Training goes on if the reader has left, since metrics.jsonl has it all."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        discard_output()


def warn(text: str) -> None:
    print(f"sennit: warning: {text}", file=sys.stderr, flush=True)


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

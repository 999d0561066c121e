"""`sennit train` without `islands.index`: all islands on this machine, each a job of its own."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO

from sennit import _core, launch
from sennit._core import Refusal
from sennit.config import Config
from sennit.foreground import end_with_parent
from sennit.output import say

_STOPPED = 75
_printing = threading.Lock()


def train_all(config: Config, words: Sequence[str], ranks: int) -> int:
    """`words` are the config and its overrides. Returns the status of the first to fail."""
    if launch.under_launcher():
        raise Refusal("each island is a job of its own; set islands.index to say which this one is")
    count = config["islands.count"]
    command = [sys.executable, "-P", "-m", "sennit", "train", *words]
    if config["run.threads"] is None:
        command.append(f"run.threads={_core.default_threads(count * ranks)}")
    jobs = [
        subprocess.Popen(
            [*command, f"islands.index={index}", "-n", str(ranks)],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            preexec_fn=end_with_parent,  # noqa: PLW1509
        )
        for index, variables in enumerate(_share_gpus(config, count, ranks))
    ]

    def stop_all(*_: object) -> None:
        for job in jobs:
            job.terminate()  # with a checkpoint, if it saves any

    # Ctrl-C reaches the islands by itself.
    handlers = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
    handlers |= {each: signal.signal(each, stop_all) for each in (signal.SIGUSR1, signal.SIGTERM)}
    statuses = []
    with ThreadPoolExecutor(3 * count) as pool:
        for index, job in enumerate(jobs):
            pool.submit(_relay, job.stdout, index, is_error=False)
            pool.submit(_relay, job.stderr, index, is_error=True)
        for ended in as_completed([pool.submit(job.wait) for job in jobs]):
            if status := ended.result():
                statuses.append(status if status > 0 else 128 - status)
            # The others would wait for good.
            if count - len(statuses) < config._core.island_quorum():
                stop_all()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if not statuses:
        say(f"the shared weights are in {config['run.dir']}")
    return min(statuses, key=lambda status: status == _STOPPED, default=0)


def _share_gpus(config: Config, count: int, ranks: int) -> list[dict[str, str]]:
    gpus = 0 if config["run.device"] == "cpu" else _core.host_gpus()
    if gpus == 0:
        return [{}] * count
    if gpus < count * ranks:
        raise Refusal(
            f"{count} islands of {ranks} need {count * ranks} GPUs, and this machine has {gpus}; "
            "start each island on its own machine, with its islands.index"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for gpu in range(gpus)]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[k * ranks :][:ranks])} for k in range(count)]


def _relay(lines: IO[str] | None, index: int, is_error: bool) -> None:
    for line in lines or ():
        text = f"island {index}: {line.rstrip()}"
        with _printing:
            if is_error:
                print(text, file=sys.stderr, flush=True)
            else:
                say(text)

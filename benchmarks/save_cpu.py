"""The CPU seconds of one save, over all threads of all ranks, beside those of a bare write."""

import dataclasses
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from runs import config_of, print_header, print_row, write_random_tokens
from workloads import WORKLOADS

import sennit
from sennit import launch

# A save does not depend on the batch, so the steps between saves are made short.
WORKLOAD = dataclasses.replace(WORKLOADS["gpt2-124m"], seq=16, batch=2)
RANKS, SAVES, CHUNK = 2, 5, 4 * 2**20
STEAL_FIELD = 8


def be_a_rank(folder: Path) -> None:
    settings = {"parallel.zero": 3, "checkpoint.keep": 1}
    seconds = []
    with sennit.Trainer(sennit.load_config(str(folder / "run.yaml"), settings)) as trainer:
        for _ in trainer:
            trainer.parameter("head.norm.weight")  # waits for the update
            began = time.process_time()
            trainer.save()
            seconds.append(time.process_time() - began)
        (folder / f"rank-{trainer.rank}").write_text(json.dumps(seconds))


def bare_write(path: Path, size: int, flags: int) -> float:
    with mmap.mmap(-1, CHUNK, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.write(os.urandom(CHUNK))
        began = time.process_time()
        file = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
        for _ in range(size // CHUNK):
            os.write(file, memory)
        os.fsync(file)
        os.close(file)
        path.unlink()
        return time.process_time() - began


def stolen_seconds() -> float:
    """How long the hypervisor has kept this machine's cores from work that they had."""
    with Path("/proc/stat").open() as statistics_file:
        return int(statistics_file.readline().split()[STEAL_FIELD]) / os.sysconf("SC_CLK_TCK")


def stolen_by_a_write(path: Path, size: int) -> float:
    """Only a busy core has time to lose, so all of them spin, as they would in training."""
    spin = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as spinners:
        for _ in os.sched_getaffinity(0):
            spinners.callback(spinners.enter_context(subprocess.Popen(spin)).kill)
        began = stolen_seconds()
        bare_write(path, size, os.O_DIRECT)
        return stolen_seconds() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_tokens(folder / "tokens", WORKLOAD.vocab, 4096)
        (folder / "run.yaml").write_text(json.dumps(config_of(WORKLOAD, folder, SAVES + 1)))
        command, environment = launch.mpirun_command(RANKS, [__file__, name], "this benchmark")
        environment["PYTHONPATH"] = str(Path(__file__).parent)
        subprocess.run(command, env=environment, check=True)
        ranks = [json.loads(file.read_text()) for file in folder.glob("rank-*")]
        size = sum(file.stat().st_size for file in folder.glob("run/checkpoints/*/*"))
        bare = [bare_write(folder / "bare", size, flags) for flags in (os.O_DIRECT, 0)]
        stolen = statistics.median(stolen_by_a_write(folder / "bare", size) for _ in range(SAVES))
    # The first save has no older step to remove.
    save = statistics.median(sum(each) for each in list(zip(*ranks, strict=True))[1:])
    writes = ["a bare direct write", "one through the page cache", "stolen during a direct one"]
    print_header("bytes", "a save", *writes)
    print_row(f"{size / 1e9:.2f} GB", *(f"{seconds:.2f} s" for seconds in (save, *bare, stolen)))


if __name__ == "__main__":
    if launch.under_launcher():
        be_a_rank(Path(sys.argv[1]))
    else:
        main()

"""Kills a random rank of a two-rank job again and again, and compares it with an unbroken run.

    .venv/bin/python tests/python/soak.py [--kills 200] [--seed 0]

The ranks pose as two nodes, and save to all three levels. Now and then a node loses its levels too.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import curve, finish, start, write_config, write_data
from sennit import _core
from sennit.cli import main as sennit

NODES = "ab"
STEPS_PER_KILL = 12
SETTINGS = {
    "model.layers": 2,
    "model.dropout": 0.1,
    "parallel.zero": 3,
    "checkpoint.every": 7,
    "checkpoint.keep": 1,
    "checkpoint.local": {"dir": "disks/{node}", "every": 3},
    "checkpoint.memory": {"every": 1},
}


def be_a_rank(words):
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    os.environ["SENNIT_NODE"] = NODES[rank]
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    sys.exit(sennit(words))


def launch(*overrides):
    words = [__file__, "train", "run.yaml", *overrides]
    # Otherwise mpirun waits a second before it kills the other rank.
    return start(*words, ranks=2, env={"OMPI_MCA_odls_base_sigkill_timeout": "0"})


def last_logged():
    log = Path("run/metrics.jsonl")
    return log.read_text().count("\n") if log.exists() else 0


def lose(node):
    os.environ["SENNIT_NODE"] = node
    for report in _core.inspect_steps("run", "disks/{node}", False):
        if report.level != "shared":
            shutil.rmtree(Path(report.path).parents[2], ignore_errors=True)


def kill_once(dice, steps, sources):
    """Returns the step that the job resumed from."""
    target = min(last_logged() + dice.randint(1, STEPS_PER_KILL // 2), steps)
    job = launch()
    while last_logged() < target and job.poll() is None:
        time.sleep(0.001)
    time.sleep(dice.uniform(0, 0.01))
    if job.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(Path(f"pid-{dice.randrange(2)}").read_text()), signal.SIGKILL)
    done = finish(job, None)
    if done.returncode != 128 + signal.SIGKILL:
        sys.exit(f"a job ended by itself, with {done.returncode}:\n{done.stdout}{done.stderr}")
    found = re.search(r"weights of step (\d+), from (?:the (\w+) level)?(.*fetched)?", done.stdout)
    sources[
        (found[2] or "shared") + (" and a partner" if found[3] else "") if found else "none"
    ] += 1
    return int(found[1]) if found else 0


def shards(run):
    return [path.read_bytes() for path in sorted(Path(run).glob("checkpoints/*/*.safetensors"))]


def soak(kills, dice):
    steps = STEPS_PER_KILL * kills + 50
    write_data()
    write_config(SETTINGS, {"train.steps": steps})
    sources = Counter()
    for kill in range(1, kills + 1):
        before = last_logged()
        resumed = kill_once(dice, steps, sources)
        print(f"kill {kill}: {before} steps were logged, and it resumed from {resumed}", flush=True)
        if before - resumed > 2 * SETTINGS["checkpoint.every"]:
            sys.exit("it lost more steps than two intervals of the shared level")
        # Until then, the loss of a node might leave nothing whole, which is rightly refused.
        if resumed >= 2 * SETTINGS["checkpoint.every"] and dice.random() < 0.25:
            lose(dice.choice(NODES))
    finish(launch())
    unsaved = ["checkpoint.local=null", "checkpoint.memory=null", f"checkpoint.every={steps}"]
    finish(launch("run.dir=unbroken", *unsaved))
    if curve() != curve("unbroken") or not shards("run") or shards("run") != shards("unbroken"):
        sys.exit("the run differs from an unbroken one")
    print(f"{steps} steps and {kills} kills end in the same bits; resumed from {dict(sources)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="sennit-soak-")
    print(f"working in {folder}, which stays if anything fails")
    os.chdir(folder)
    soak(arguments.kills, random.Random(arguments.seed))
    shutil.rmtree(folder)


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        be_a_rank(sys.argv[1:])
    main()

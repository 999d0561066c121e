"""Overlap and ZeRO++ on two hosts with a slow link, beside their plans, as Markdown tables.

The hosts are those of tests/with-hosts, so it needs root. Each link is slowed until it costs the
plain form a given share of its step, and that share is then measured.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml
from runs import (
    config_of,
    median_and_range,
    metrics_of,
    prepare_text,
    print_header,
    print_row,
    sennit,
    write_random_tokens,
)
from workloads import Workload

WITH_HOSTS = Path(__file__).parents[1] / "tests" / "with-hosts"
HOSTS = ("host1", "host2")
# With the usual 1,500 bytes, shaping the links would itself keep a core busy.
MTU = 9000
PAYLOAD = (MTU - 52) / (MTU + 14)


@dataclass(frozen=True)
class Trial:
    workload: Workload
    host_ranks: int
    layout: list[str]
    forms: dict[str, list[str]]
    """The first is the plain one."""
    waiting: float
    """The share of its step that the plain form is to lose to the link."""


TRIALS = {
    "zero": Trial(
        Workload(True, 6, 256, 4, 2, 704, 256, seq=512, batch=8),
        host_ranks=2,
        layout=["parallel.zero=3", "train.micro_batch=2"],
        forms={
            "flat": ["parallel.two_level=false"],
            "two levels": [],
            "and kept in the node": ["parallel.keep_in_node=true"],
            "two levels, int8": ["parallel.compress=int8"],
        },
        waiting=0.5,
    ),
    "tensor": Trial(
        Workload(True, 6, 1024, 8, 4, 2816, 256, seq=512, batch=2),
        host_ranks=1,
        layout=["parallel.tensor=2"],
        forms={"whole": ["parallel.overlap=false"], "overlapped": []},
        waiting=0.3,
    ),
    "expert": Trial(
        Workload(True, 2, 512, 8, 4, 1024, 256, 512, 4, experts=4, experts_per_token=2),
        host_ranks=1,
        layout=["parallel.expert=2", "parallel.zero=0"],
        forms={"whole": ["parallel.overlap=false"], "overlapped": []},
        waiting=0.3,
    ),
}


def use_jumbo_frames() -> None:
    for host in HOSTS:
        for place, link in (([], f"to-{host}"), (["hosts", "run", host], "eth0")):
            subprocess.run([*place, "ip", "link", "set", link, "mtu", str(MTU)], check=True)


def limit_links(megabits: float | None) -> None:
    for host in HOSTS:
        words = ["limit", host, f"{megabits:.0f}mbit"] if megabits else ["mend", host]
        subprocess.run(["hosts", *words], check=True)


class Bench:
    def __init__(self, trial: Trial, folder: Path, cluster: Path, steps: int) -> None:
        self.trial, self.folder, self.cluster = trial, folder, cluster
        self.ranks = len(HOSTS) * trial.host_ranks
        (folder / "run.yaml").write_text(json.dumps(config_of(trial.workload, folder, steps)))

    def train(self, *overrides: str) -> list[dict[str, float]]:
        """The lines of its metrics."""
        run = Path(tempfile.mkdtemp(dir=self.folder))
        places = ",".join(f"{host}:{self.trial.host_ranks}" for host in HOSTS)
        command = ["mpirun", "-n", str(self.ranks), "--host", places, "--map-by", "slot"]
        command += [sys.executable, "-m", "sennit", "train", "run.yaml", f"run.dir={run}"]
        command += ["run.threads=1", *self.trial.layout, *overrides]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        return metrics_of(run)

    def seconds(self, overrides: list[str]) -> float:
        return statistics.median(line["step_seconds"] for line in self.train(*overrides)[2:])

    def planned(self, overrides: list[str], megabits: float) -> float:
        """On the calibrated machine, cut into two nodes."""
        cluster = yaml.safe_load(self.cluster.read_text())
        cluster["node"] |= {"cores": cluster["node"]["cores"] // 2, "ranks": self.trial.host_ranks}
        cluster["links"]["network"] = {"bandwidth": round(megabits * 1e6 * PAYLOAD / 8)}
        (self.folder / "hosts.yaml").write_text(json.dumps(cluster))
        words = ["plan", "run.yaml", "run.threads=1", *self.trial.layout, *overrides, "--json"]
        command = [sys.executable, "-m", "sennit", *words]
        command += [f"--ranks={self.ranks}", "--cluster=hosts.yaml"]
        done = subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE)
        return float(json.loads(done.stdout)["step_seconds"])

    def choose_link(self) -> float:
        """The megabits a second at which the plain form is planned to wait as long as wanted."""
        plain = next(iter(self.trial.forms.values()))
        wanted = self.planned(plain, 1e6) / (1 - self.trial.waiting)
        slow, fast = 10.0, 40000.0
        while fast > 1.03 * slow:
            middle = (slow * fast) ** 0.5
            slow, fast = (middle, fast) if self.planned(plain, middle) > wanted else (slow, middle)
        return round(slow)


def compare(bench: Bench, megabits: float, rounds: int) -> None:
    forms = bench.trial.forms
    plain = next(iter(forms))
    free, limited = [], {name: [] for name in forms}
    for _ in range(rounds):
        limit_links(None)
        free.append(bench.seconds(forms[plain]))
        limit_links(megabits)
        for name, overrides in forms.items():
            limited[name].append(bench.seconds(overrides))
    unlimited = statistics.median(free)
    steps = {name: statistics.median(each) for name, each in limited.items()}
    waited = steps[plain] - unlimited
    print(f"\nAt {megabits:.0f} Mbit/s, '{plain}' waits {waited / steps[plain]:.0%} of its step.\n")
    print_header("form", "step s", "speed", "of the wait, hidden", "the plan's error")
    for name, overrides in forms.items():
        ratios = [a / b for a, b in zip(limited[plain], limited[name], strict=True)]
        speed = median_and_range(ratios)
        hidden = f"{(steps[plain] - steps[name]) / waited:.0%}"
        error = f"{bench.planned(overrides, megabits) / steps[name] - 1:+.0%}"
        print_row(name, f"{steps[name]:.3f}", speed, hidden, error)


def compare_losses(folder: Path, cluster: Path, text: Path, steps: int) -> None:
    trial = Trial(Workload(True, 4, 128, 4, 2, 384, 257, 128, 8), 2, ["parallel.zero=3"], {}, 0)
    bench = Bench(trial, folder, cluster, steps)
    prepare_text(text, folder)
    settings = ["data.train=train", "data.validation=held-out", f"train.eval_every={steps}"]
    settings += ["optimizer.lr=2e-3", "optimizer.warmup_steps=20", "optimizer.lr_schedule=cosine"]
    limit_links(None)
    print()
    print_header("seed", "exact validation loss", "with int8", "difference")
    for seed in (1, 2):
        exact, rounded = (
            bench.train(*settings, f"run.seed={seed}", f"parallel.compress={each}")[-1]
            for each in ("none", "int8")
        )
        losses = exact["validation_loss"], rounded["validation_loss"]
        print_row(seed, *(f"{each:.4f}" for each in losses), f"{losses[1] / losses[0] - 1:+.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--cluster", type=Path, help="of this machine; else it is calibrated first")
    parser.add_argument("--megabits", type=float, help="of each link; else the planner chooses")
    parser.add_argument("--text", type=Path, help="compare the losses with int8 on it instead")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "HOSTS_FILE" not in os.environ:
        os.execv(WITH_HOSTS, [WITH_HOSTS, str(len(HOSTS)), sys.executable, *sys.argv])
    # The hosts ask MPI to yield its core at each poll, which Sennit by itself turns off.
    del os.environ["OMPI_MCA_mpi_yield_when_idle"]  # noqa: SIM112
    use_jumbo_frames()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cluster = (arguments.cluster or folder / "cluster.yaml").absolute()
        if arguments.text:
            compare_losses(folder, cluster, arguments.text, steps=400)
            return
        if arguments.cluster is None:
            sennit(folder, "calibrate", "-o", str(cluster))
        for trial in map(TRIALS.__getitem__, arguments.trials):
            w = trial.workload
            write_random_tokens(folder / "tokens", w.vocab, 64 * w.batch * w.seq)
            bench = Bench(trial, folder, cluster, steps=5)
            compare(bench, arguments.megabits or bench.choose_link(), arguments.rounds)


if __name__ == "__main__":
    main()

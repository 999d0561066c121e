"""State on the host and on NVMe. test_layouts.py holds offload to the same bits in any layout."""

import re
import resource
import shutil
import time
from pathlib import Path

import pytest

from harness import NO_MODEL, curve, finish, process_of, run_sennit, start, tiny, write_config
from outcomes import assert_same_bits, assert_same_run, observe
from sennit import Refusal, Trainer

pytestmark = pytest.mark.usefixtures("workspace")


def offload(optimizer="none", parameters="none", activations="none"):
    tiers = {"optimizer": optimizer, "parameters": parameters, "activations": activations}
    return {f"offload.{key}": tier for key, tier in tiers.items()} | {"offload.dir": "swap"}


MODES = {
    "none": {},
    "cpu": offload("cpu", "cpu", "cpu"),
    "nvme": offload("nvme", "nvme", "nvme"),
    "optimizer": offload("nvme"),
}
# 38 million parameters, whose 580 MiB of state are far more than a process needs otherwise.
LARGE = {"model.layers": 48, "model.hidden": 256, "model.ffn": 768, "train.steps": 2}
VAST = {"model.layers": 20, "model.hidden": 2**20, "model.ffn": 2**22}


# A process inherits its parent's peak, so a small one stands between the tests and the command.
MEASURER = """
import resource, subprocess, sys
status = subprocess.call([sys.executable, "-m", "sennit", *sys.argv[1:]], stderr=1)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


def run_measured(*words, status=0):
    """The command's output, and its peak resident memory in MiB."""
    job = finish(start("-c", MEASURER, *words), status)
    return job.stdout, int(job.stderr) / 1024


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_of_any_mode_goes_on_under_each_other(precision):
    common = {"run.precision": precision, "train.micro_batch": 2, "watch": [6]}
    unbroken = observe(1, {0: common})[0]
    for name, saving in MODES.items():
        run = {"run.dir": name, "checkpoint.every": 1, "train.stop_at": 4}
        assert list(observe(1, {0: common | saving | run})[0].results) == [1, 2, 3, 4]
        shutil.rmtree("swap", ignore_errors=True)
        cases = {mode: common | MODES[mode] | {"checkpoint.load": name} for mode in MODES}
        outcomes = observe(1, cases)
        for mode in MODES:
            assert outcomes[mode].results == {step: unbroken.results[step] for step in (5, 6)}
            for key, tensors in unbroken.tensors.items():
                assert_same_bits(outcomes[mode].tensors[key], tensors)


@pytest.mark.parametrize("width", [1, 1023, 1025])
def test_tensors_need_not_fill_pages(width):
    shape = {"model.hidden": width, "model.head_dim": 2, "model.ffn": 1, "model.layers": 1}
    outcomes = observe(1, {mode: shape | MODES[mode] for mode in ("none", "nvme")})
    assert_same_run(outcomes["nvme"], outcomes["none"])


def test_a_skipped_step_leaves_offloaded_weights_as_they_were():
    # At this rate the first update overflows the second step, which no tier may then apply.
    diverging = {"run.precision": "bf16", "optimizer.lr": 1e30, "train.steps": 3}
    outcomes = observe(1, {mode: diverging | settings for mode, settings in MODES.items()})
    assert [result["skipped"] for result in outcomes["none"].results.values()] == [
        False,
        True,
        True,
    ]
    for mode in MODES:
        assert repr(outcomes[mode].results) == repr(outcomes["none"].results)
        assert_same_bits(outcomes[mode].tensors[3, "weight"], outcomes["none"].tensors[1, "weight"])


def test_jobs_share_a_directory_and_leave_nothing_in_it():
    first, second = ({"run.dir": f"run-{seed}", "run.seed": seed} for seed in (1, 2))
    with Trainer(tiny(MODES["nvme"], first)) as a, Trainer(tiny(MODES["nvme"], second)) as b:
        assert re.search(r"^nvme .* on rank 0: weights .*; by (io_uring|threads)", a.summary, re.M)
        assert len(list(zip(a, b, strict=True))) == 6
        assert not list(Path("swap").iterdir())
    with Trainer(tiny(first, {"run.dir": "plain"})) as plain:
        list(plain)
    assert curve("run-1") == curve("plain") != curve("run-2")


def test_the_cap_holds_from_import_to_export_and_gradients_spill_to_meet_it():
    config = write_config(LARGE, {"checkpoint.every": 1, "train.recompute": "full"})
    capped = [f"{key}={value}" for key, value in offload("nvme", "nvme").items()]
    capped += ["offload.host_memory=300MiB"]
    said, peak = run_measured("train", config, *capped, "train.stop_at=1")
    assert peak < 300
    assert re.search(r"^host .*gradients", said, re.M)
    assert re.search(r"^nvme .*gradients", said, re.M)
    assert run_measured("train", config, *capped)[1] < 300
    assert run_measured("export", "run", "-o", "exported")[1] < 300
    imported = write_config(NO_MODEL, {"model.pretrained": "exported"})
    assert run_measured("train", imported, *capped, "run.dir=new", "train.steps=1")[1] < 300

    with Trainer(tiny(LARGE, {"run.dir": "plain", "train.recompute": "full"})) as plain:
        list(plain)
    assert curve() == curve("plain")


def test_the_cap_counts_the_program_and_holds_at_what_a_refusal_asks_for():
    many = {"train.global_batch": 2048, "train.micro_batch": 1, "train.steps": 1, "run.threads": 1}
    words = ["train", write_config(many, MODES["optimizer"], {"checkpoint.every": 0})]

    def asked_under(cap, part=""):
        said, peak = run_measured(*words, f"offload.host_memory={cap:.0f}MiB", status=2)
        assert peak < cap
        return (
            float(re.search(rf"needs ([\d.]+) MiB{part}; .*raise train.micro_batch", said)[1]) + 2
        )

    # The first refusals come before the program is made, and so know only a part of the need.
    part = " for its state and program alone"
    asked = asked_under(max(asked_under(cap, part) for cap in (100, 130, 160, 200, 250)))
    assert 250 < run_measured(*words, f"offload.host_memory={asked:.0f}MiB")[1] < asked


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            MODES["nvme"] | {"offload.host_memory": "1KiB"},
            r"offload.host_memory is 1.* KiB, but rank 0 needs \d.* MiB",
        ),
        (
            MODES["nvme"] | VAST,
            r"rank 0 needs .* of disk for its state alone in swap, which has .* free",
        ),
        (
            MODES["cpu"] | VAST,
            r"rank 0 needs .* of host memory for its state and program alone, and .* is free",
        ),
        ({"offload.parameters": "nvme"}, "offload.parameters is nvme, which needs offload.dir"),
        ({"offload.device_share": 0.5}, "applies only where offload.optimizer"),
        (MODES["nvme"] | {"offload.dir": "train.bin/swap"}, "train.bin/swap.*check offload.dir"),
    ],
)
def test_what_cannot_be_had_is_refused_before_the_first_step(settings, message):
    with pytest.raises(Refusal, match=message):
        Trainer(tiny(settings))


def test_the_ranks_of_a_host_are_added_up():
    free = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    # Each rank's 16 bytes a parameter would fit by themselves.
    layers = int(0.7 * free / 16 / (3 * 1024 * 4096)) + 1
    shape = {"model.layers": layers, "model.hidden": 1024, "model.ffn": 4096, "model.head_dim": 2}
    config = write_config(shape, MODES["cpu"], {"parallel.zero": 0})
    job = run_sennit("train", config, ranks=2, status=2)
    assert re.search(r"the 2 ranks on .* need .* of host memory.*, and .* is free", job.stderr)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failing_drive_ends_the_job_by_name_and_spares_the_checkpoints(ranks):
    saving = {"train.steps": 10**6, "checkpoint.every": 3, "optimizer.lr_schedule": "constant"}
    config = write_config(saving, MODES["nvme"])
    job = start("-m", "sennit", "train", config, ranks=ranks)
    while not list(Path("run/checkpoints").glob("*/manifest.json")):
        assert job.poll() is None, job.communicate()
        time.sleep(0.01)
    # Its swap file can then be written up to here, and no further; a checkpoint is smaller.
    victim = job.pid if ranks == 1 else process_of(job, 1)
    resource.prlimit(victim, resource.RLIMIT_FSIZE, (2**19 // ranks, 2**19 // ranks))
    assert "cannot write the swap file in swap" in finish(job, status=1).stderr

    run_sennit("checkpoints", "run", "--verify")
    steps = len(curve()) + 1
    run_sennit("train", config, f"train.stop_at={steps}", ranks=ranks)
    run_sennit("train", config, f"train.stop_at={steps}", "run.dir=unbroken", ranks=ranks)
    assert curve() == curve("unbroken")

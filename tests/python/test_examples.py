"""The examples run as their comments say."""

import math
from pathlib import Path

import pytest

from harness import ROOT, metrics, run_python, run_sennit
from sennit.cli import main


@pytest.fixture(autouse=True)
def with_the_examples(workspace):
    Path("examples").symlink_to(ROOT / "examples")


def test_a_model_of_ones_own_trains_under_all_three_axes(capsys):
    train = ["train", "examples/relu_squared.yaml", "train.stop_at=5", "run.threads=1"]
    assert main(["prepare", str(ROOT / "docs" / "*.md"), "-o", "data/docs"]) == 0
    assert "tensor 2 (sequence parallel), ZeRO 3" in run_sennit(*train, "-n", "8").stdout
    assert main([*train, "run.dir=alone", "parallel=null"]) == 0
    ours, alone = (
        [line["loss"] for line in metrics(run)] for run in ("runs/relu_squared", "alone")
    )
    assert ours == pytest.approx(alone, rel=1e-5)
    assert ours[-1] < ours[0]

    capsys.readouterr()
    generate = ["generate", "runs/relu_squared", "--prompt", "The ", "--tokens", "3"]
    assert main(generate) == 2
    assert "pass --model examples/relu_squared.py:ReluSquared" in capsys.readouterr().err
    assert main([*generate, "--model", "examples/relu_squared.py:ReluSquared"]) == 0
    assert capsys.readouterr().out.startswith("The ")


def test_a_loss_of_ones_own_falls_and_is_logged():
    assert main(["prepare", str(ROOT / "docs" / "*.md"), "-o", "data/docs"]) == 0
    own = ["model.family=examples/own_loss.py:Smoothed", "model.args=null", "parallel=null"]
    short = ["train.stop_at=5", "run.threads=1", "run.dir=own"]
    assert main(["train", "examples/relu_squared.yaml", *own, *short]) == 0
    first, *_, last = metrics("own")
    assert last["loss"] < first["loss"]
    assert first["model/z_loss"] == pytest.approx(1e-4 * math.log(257) ** 2, rel=0.02)
    assert first["model/inner_rms"] > 0


def test_a_modern_model_is_the_same_on_one_rank_and_on_four():
    assert main(["prepare", str(ROOT / "LICENSE"), "-o", "data/docs"]) == 0
    train = ["train", "examples/modern.yaml", "train.stop_at=6", "run.threads=1"]
    assert "stored whole" not in run_sennit(*train, "-n", "4").stdout
    assert main([*train, "run.dir=alone", "parallel=null"]) == 0
    ours, alone = ([line["loss"] for line in metrics(run)] for run in ("runs/modern", "alone"))
    assert ours == pytest.approx(alone, rel=1e-4)
    assert ours[-1] < ours[0]
    assert [line["samples"] for line in metrics("alone")] == [2, 2, 2, 4, 4, 4]


def test_a_loop_of_ones_own_learns_to_reverse_digits():
    assert run_python("examples/own_loop.py", ranks=2).stdout.count("step 300: loss") == 1
    assert metrics("runs/reverse")[-1]["loss"] < 0.05

"""The tutorial and the recipes run as their pages say, from the pages' own files and commands.

A block that follows "Save this as `NAME`:" is a file. In a `console` block, `$` begins a command,
and the other lines are some of what it prints.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, metrics

BLOCK = re.compile(r"(?:Save\s+this\s+as\s+`([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n)*)", re.MULTILINE)
UNSTABLE = re.compile(r"grad norm \S+|\S+ tokens/s|MFU \S+|\S+ left")
LOSS = re.compile(r"(?<=loss )\d+\.\d+")
# Processors round differently, and 200 steps magnify that.
LOSS_TOLERANCE = 0.2
RECIPES = dict(
    re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text(), re.M)
)


def wording(line):
    return LOSS.sub("", UNSTABLE.sub("", line)).split()


def losses(line):
    return [float(loss) for loss in LOSS.findall(line)]


def assert_shown(shown, printed):
    """The page's lines are among the printed ones, in their order."""
    remaining = iter(printed.splitlines())
    for line in shown.splitlines():
        if line != "...":
            found = next((each for each in remaining if wording(each) == wording(line)), None)
            assert found is not None, f"the page shows\n{line}\nbut the output is\n{printed}"
            assert losses(found) == pytest.approx(losses(line), abs=LOSS_TOLERANCE), line


def follow(text, folder, home):
    """Does what a page says, starting in `folder`. Returns the folder that it ends in."""
    env = os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        # Threads that spin are many times slower on a busy machine.
        "OMP_WAIT_POLICY": "passive",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    for name, language, body in BLOCK.findall(text):
        if name:
            (folder / name).write_text(body)
            continue
        assert language == "console", f"this block is neither a file nor commands:\n{body}"
        for command, shown in COMMAND.findall(body):
            script = f"{command}\npwd > ~/folder"
            done = subprocess.run(
                ["bash", "-ec", script],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=600,
                check=False,
            )
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
            assert "sennit: warning" not in done.stderr, command
            assert_shown(shown, done.stdout)
            folder = Path((home / "folder").read_text().strip())
    return folder


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The reader's folder, after the tutorial."""
    return follow((ROOT / "docs/tutorial.md").read_text(), ROOT, tmp_path_factory.mktemp("home"))


@pytest.fixture
def recipe(tutorial, monkeypatch):
    monkeypatch.chdir(tutorial)

    def run(heading):
        # The tutorial's own chat model stands in for the hub's.
        text = RECIPES[heading].replace("HuggingFaceTB/SmolLM2-135M-Instruct", "chatbot")
        follow(text, tutorial, tutorial.parent)

    return run


def test_the_tutorial_prints_what_it_shows(tutorial):
    assert len(metrics(tutorial / "runs/pretrain")) == 200
    assert "<|eot|>" in (tutorial / "chatbot/chat_template.jinja").read_text()


@pytest.mark.parametrize("printed", ["step 1  loss 3.0", "step 2  loss 1.0", ""])
def test_other_output_is_noticed(printed):
    with pytest.raises(AssertionError):
        assert_shown("step 1  loss 1.0", printed)


def test_the_sweep_starts_each_run_alike(recipe):
    recipe("A learning rate sweep")
    runs = [metrics(run) for run in Path("runs").glob("lr-*")]
    assert len({run[0]["loss"] for run in runs}) == 1
    assert len({run[-1]["loss"] for run in runs}) == 3
    assert "lr-3e-3" in Path("sweep.html").read_text()


def test_the_cool_down_decays_from_the_branch_to_zero(recipe):
    recipe("A cool-down")
    cool, stable = metrics("runs/cool")[-25:], metrics("runs/stable")[100:125]
    assert [line["lr"] for line in cool] == pytest.approx([4e-4 * n for n in range(24, -1, -1)])
    assert [line["first_sample"] for line in cool] == [line["first_sample"] for line in stable]
    assert cool[-1]["loss"] < stable[-1]["loss"]


def test_sft_exports_a_model_and_an_adapter(recipe):
    recipe("SFT of a published model")
    assert Path("merged/model.safetensors").exists()
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 8


def test_the_mixture_of_experts_logs_its_load(recipe):
    recipe("A mixture of experts")
    assert [1 <= load < 4 for load in metrics("runs/moe")[-1]["expert_load"].values()] == [True] * 2


def test_the_model_learns_the_longer_context(recipe):
    recipe("Long context")
    first, *_, last = metrics("runs/long")
    assert first["tokens"] == 2 * 1024
    assert last["loss"] < first["loss"]


def test_the_islands_meet(recipe):
    recipe("Islands (DiLoCo)")
    assert len(list(Path("runs/islands/rounds").glob("*.json"))) == 5
    assert Path("averaged/model.safetensors").exists()

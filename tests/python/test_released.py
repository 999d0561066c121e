"""What commit d4d3a85 released still works. It made the files in released/, which never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import surface
from harness import files, metrics, run_sennit
from reference import read_safetensors
from surface import output_of

FROZEN = Path(__file__).parent / "released"
EXPECTED = FROZEN / "expected"
SURFACE = json.loads((FROZEN / "surface.json").read_text())
CONFIGS = {"run": "run/config.yaml", "lora": "lora.yaml"}
SAVED_STEP = 4
# Another CPU or layout sums in another order, so a value may round the other way: by 2^-23 in fp32,
# where a hundred times that allows for four updates, and by 2^-8 in bf16, where the loss is a mean
# over 64 tokens whose errors mostly cancel. A gradient's norm has a few large terms, and cancels
# less. Other dropout masks move a loss by over 1e-2.
TOLERANCES = {
    "run": {"loss": 1e-5, "validation_loss": 1e-5, "grad_norm": 1e-4},
    "lora": {"loss": 2**-8, "grad_norm": 2**-3},
}
EXACT = ("step", "skipped", "tokens", "first_sample", "samples", "sources")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def lost(old, new, path=""):
    """What `old` has and `new` lacks or has changed. Mappings and lists may have grown."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            fault
            for key in old
            for fault in (
                lost(old[key], new[key], f"{path} {key}") if key in new else [f"{path} {key}: gone"]
            )
        ]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{path} {each}: gone" for each in old if each not in new]
    return [] if old == new else [f"{path}: was {old}, is {new}"]


def takes_every_call(old, new):
    """Whether each call that fitted the `old` parameters means the same to the `new`."""
    by_name = {each["name"]: each for each in new}
    for place, was in enumerate(old):
        now = by_name.pop(was["name"], {})
        widened = was["kind"].endswith("_ONLY") and now.get("kind") == "POSITIONAL_OR_KEYWORD"
        if now.get("kind") != was["kind"] and not widened:
            return False
        if was["kind"] in POSITIONAL and new.index(now) != place:
            return False
        if "default" in was and now.get("default") != was["default"]:
            return False
    return all("default" in each or each["kind"].startswith("VAR_") for each in by_name.values())


@pytest.mark.parametrize(
    ("changed", "fits"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
    ],
)
def test_which_changes_of_a_signature_are_breaks(changed, fits):
    old = surface.signature(lambda a, b=1, *, c=2: 0)
    assert takes_every_call(old, surface.signature(changed)) == fits


def test_python_names_and_signatures_hold():
    old, new = SURFACE["python_names"], surface.python_names()
    assert lost(list(old), list(new)) == []
    called = {name: was for name, was in old.items() if was is not None}
    assert [name for name in called if new[name] is None] == []
    assert [name for name, was in called.items() if not takes_every_call(was, new[name])] == []


def test_commands_keep_their_arguments_and_need_no_more():
    old, new = SURFACE["commands"], surface.commands()
    for command, arguments in old.items():
        for name, was in arguments.items():
            # A required argument may become optional, since every old call gave it.
            if was["required"] and name in new.get(command, {}):
                new[command][name] |= {"required": True, "default": was["default"]}
    assert lost(old, new) == []
    for command in old:
        added = new[command].keys() - old[command].keys()
        assert [name for name in added if new[command][name]["required"]] == [], command


@pytest.mark.parametrize(
    "part", [name for name in SURFACE if name not in ("python_names", "commands")]
)
def test_the_rest_of_the_surface_holds(part):
    assert lost(SURFACE[part], getattr(surface, part)()) == []


def released_log(run):
    return [json.loads(line) for line in (EXPECTED / f"{run}.jsonl").read_text().splitlines()]


def resume(run, ranks, *overrides):
    """The lines that follow the checkpoint: today's, each with the release's."""
    words = "train", CONFIGS[run], "train.stop_at=null", *overrides
    said = output_of(*words) if ranks == 1 else run_sennit(*words, ranks=ranks).stdout
    assert f"of step {SAVED_STEP}" in said
    assert "read from its start" not in said
    lines = [line for line in metrics(run) if line["step"] > SAVED_STEP]
    return list(zip(lines, released_log(run)[SAVED_STEP:], strict=True))


@pytest.mark.parametrize("run", CONFIGS)
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ""),
        (1, "train.micro_batch=1"),
        (2, "parallel.tensor=2"),
        (2, "parallel.pipeline=2 train.recompute=full"),
    ],
)
def test_a_run_goes_on_as_it_did_under_the_release(run, ranks, layout):
    for now, was in resume(run, ranks, *layout.split()):
        assert [now.get(key) for key in EXACT] == [was.get(key) for key in EXACT]
        for key, tolerance in (TOLERANCES[run] | {"lr": 1e-12, "epochs": 1e-12}).items():
            if key in was:
                assert now[key] == pytest.approx(was[key], rel=tolerance), (was["step"], key)
        assert lost(surface.key_paths(was), surface.key_paths(now)) == []
    if run == "run":
        assert metrics()[:SAVED_STEP] == metrics(FROZEN / "run")


@pytest.mark.parametrize(("run", "change"), [("run", "model.dropout=0.19"), ("lora", "run.seed=2")])
def test_other_dropout_masks_would_be_noticed(run, change):
    errors = [abs(now["loss"] / was["loss"] - 1) for now, was in resume(run, 1, change)]
    assert max(errors) > 2 * TOLERANCES[run]["loss"]


@pytest.mark.parametrize("step", range(SAVED_STEP, 9))
def test_a_step_has_the_samples_that_it_had(step):
    def samples(shown):
        return shown[shown.index("\nsample ") :]

    shown = output_of("batch", CONFIGS["run"], "--step", str(step))
    assert samples(shown) == samples((EXPECTED / f"batch-{step}.txt").read_text())


@pytest.mark.parametrize("run", CONFIGS)
def test_the_checkpoints_are_verified_sampled_and_exported(run):
    before = files(run)
    assert "verified)" in output_of("checkpoints", run, "--verify")
    assert output_of("generate", run, "--prompt", "rope", "--tokens", "4").startswith("rope")
    output_of("export", f"{run}@{SAVED_STEP}", "-o", "exported")
    names = read_safetensors("base/model.safetensors").keys()
    assert read_safetensors("exported/model.safetensors").keys() == names
    assert files(run) == before


def test_the_milestone_is_still_one():
    resume("run", 1, "checkpoint.keep_every=null", "checkpoint.keep=1", "checkpoint.every=1")
    assert sorted(path.name for path in Path("run/checkpoints").glob("step-*")) == [
        "step-00000004",
        "step-00000008",
    ]


def test_the_adapter_is_exported_as_it_was():
    output_of("export", "lora", "-o", "adapter", "--adapter")
    folders = EXPECTED / "adapter", Path("adapter")
    assert lost(*(json.loads((each / "adapter_config.json").read_text()) for each in folders)) == []
    old, new = (read_safetensors(each / "adapter_model.safetensors") for each in folders)
    assert new.keys() == old.keys()
    assert all(np.array_equal(new[name], old[name]) for name in old)


def test_the_run_is_reported():
    output_of("report", "run", "--cluster", "clusters/calibrated.yaml")
    page = Path("report.html").read_text()
    assert json.loads(Path("run/run.json").read_text())["device"] in page
    assert "Step 2, measured" in page
    assert "Planned for clusters/calibrated.yaml" in page


@pytest.mark.parametrize("flags", [[], ["--search"]])
@pytest.mark.parametrize("cluster", ["calibrated", "dgx-h100"])
def test_the_cluster_files_plan(cluster, flags):
    plan = surface.plan(f"clusters/{cluster}.yaml", {"model.family": "llama"}, *flags)
    assert plan["fits"]
    assert plan["step_seconds"] > 0

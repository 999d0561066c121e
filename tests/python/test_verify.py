"""`sennit verify`: it passes sound jobs, and planted faults each fail it."""

import contextlib
import io
import json
import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from harness import NO_MODEL, ROOT, files, on_ranks, run_sennit, tiny, write_config
from sennit import Error, Refusal, _core, load_config
from sennit.blueprint import make_blueprint
from sennit.cli import main
from sennit.verification import runs
from sennit.verification.command import verify
from sennit.verification.job import Job
from sennit.verification.shrinking import shrink
from test_cuda import needs_harness, on_harness  # noqa: F401

pytestmark = pytest.mark.usefixtures("workspace")

PASSED = "passed  this job matches a single CPU rank"
BF16 = {"run.precision": "bf16"}
ON_GPU = {"run.device": "cuda", "model.layers": 1, "train.global_batch": 4}
CHAT = {"data.format": "chat", "data.train": "absent.jsonl"}
LARGE = {"model.layers": 12, "model.hidden": 2048, "model.heads": 32, "model.ffn": 5632}
PUBLISHED = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "intermediate_size": 8960,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def verdict(*changes):
    """What it prints, and then its error if it has one."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            verify(tiny(*changes))
        except Error as error:
            print(f"{type(error).__name__}: {error}")
    return output.getvalue()


def verdicts(cases):
    """Of pairs of settings and variables, on the ranks of one job."""
    found = []
    for settings, variables in cases:
        with mock.patch.dict(os.environ, variables):
            found.append(verdict(settings))
    return found


def test_the_command_passes_and_leaves_all_as_it_was():
    config = write_config({"parallel.tensor": 2, "checkpoint.every": 2, "run.dir": "a $$ b/run"})
    run_sennit("train", config, "parallel.tensor=1")
    before = files(".")
    said = run_sennit("verify", config, "-n", "2", "log.tensorboard=true").stdout
    assert said.splitlines()[-1] == PASSED
    assert re.search(r"^mesh +pipeline 1 x data 1 x tensor 2", said, re.MULTILINE)
    assert re.search(r"^ +linear +\d+% of the time +[\d.,]+ GFLOP/s$", said, re.MULTILINE)
    assert re.search(r"^links +tensor, 2 ranks, .* all-gather [\d.]+ GB/s", said, re.MULTILINE)
    assert files(".") == before
    assert list(Path("a $ b").iterdir()) == [Path("a $ b/run")]


def test_the_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (stop.value.code, capsys.readouterr().out) == (0, f"sennit {version}\n")


def test_every_kind_of_job_passes_on_every_axis():
    Path("order.csv").write_text("0F0,0F1,0B1,0B0\n1F0,1F1,1B1,1B0\n")
    pipeline = {"parallel.pipeline": 2}
    own = {"model.family": f"{ROOT}/examples/own_loss.py:Smoothed"}
    nvme = {f"offload.{key}": "nvme" for key in ("optimizer", "parameters", "activations")}
    jobs = [
        {"model.family": "gpt2", "model.kv_heads": None, "parallel.tensor": 2} | pipeline,
        {"model.family": "qwen3", "lora.rank": 2, "parallel.zero": 3} | CHAT | BF16,
        {"model.family": "mistral", "model.sliding_window": 5, "parallel.tensor": 4} | BF16,
        own | pipeline | {"parallel.schedule": "order.csv", "train.micro_batch": 2} | BF16,
        nvme | {"offload.dir": "swap", "parallel.zero": 2, "parallel.shard_group": 2},
        {"parallel.zero": 0, "data.document_mask": True, "model.freeze": ["blocks.3.*"]},
    ]
    for said in on_ranks(4, verdicts, [(job, {}) for job in jobs])[0]:
        assert said.splitlines()[-1] == PASSED, said


def test_the_newer_updates_and_fp8_pass():
    early = {"offload.optimizer": "cpu", "offload.early_share": 0.5, "optimizer.clip_grad_norm": 0}
    fp8 = {"run.precision": "fp8", "data.seq_len": 2048, "model.kv_heads": 8}
    jobs = [
        {
            "optimizer.name": "muon",
            "parallel.tensor": 2,
            "parallel.zero": 3,
            "optimizer.qk_clip": 4,
        },
        early
        | {"optimizer.state": "bf16", "optimizer.ema": 0.9, "lora.rank": 2, "lora.dora": True},
        LARGE | fp8 | {"parallel.tensor": 2, "train.global_batch": 2},
    ]
    for said in on_ranks(4, verdicts, [(job, {}) for job in jobs])[0]:
        assert said.splitlines()[-1] == PASSED, said


def test_experts_and_context_pass():
    sparse = {"model.family": "qwen3_moe", "model.experts": 64, "model.experts_per_token": 4}
    jobs = [
        sparse | {"parallel.expert": 4, "parallel.context": 2, "parallel.zero": 3} | BF16,
        sparse | {"parallel.expert": 2, "parallel.expert_transfer": "all-to-all"} | CHAT,
        {"parallel.context": 4, "data.document_mask": True},
    ]
    sparse_by_gather, *others = on_ranks(4, verdicts, [(job, {}) for job in jobs])[0]
    for said in (sparse_by_gather, *others):
        assert said.splitlines()[-1] == PASSED, said
    assert "context, 2 ranks" in sparse_by_gather
    assert "expert, 4 ranks" in sparse_by_gather


def test_a_published_model_is_shrunk_and_needs_no_weights_or_data():
    Path("published").mkdir()
    Path("published/config.json").write_text(json.dumps(PUBLISHED))
    said = verdict(NO_MODEL, CHAT, {"model.pretrained": "published", "lora.rank": 4})
    assert "4 layers 128 wide, 4 heads (2 KV heads) of size 128" in said
    assert said.splitlines()[-1] == PASSED


def test_a_copy_keeps_the_few_layers_that_are_sparse():
    sparse = {"model.family": "qwen3_moe", "model.experts": 8, "model.experts_per_token": 2}
    said = verdict(
        sparse, {"model.hidden": 512, "model.layers": 6, "model.args.decoder_sparse_step": 6}
    )
    assert "6 layers 128 wide" in said
    assert said.splitlines()[-1] == PASSED


def test_a_large_model_of_ones_own_is_shrunk():
    own = {"model.family": f"{ROOT}/examples/relu_squared.py:ReluSquared", "model.layers": 2}
    said = verdict(LARGE, own, {"model.args": {"logit_cap": 15}, "train.global_batch": 2})
    assert "2 layers 256 wide, 4 heads (2 KV heads) of size 64" in said
    assert "ReLU" in said
    assert said.splitlines()[-1] == PASSED


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama3-8b", 64),
        ("llama3-70b", 512),
        ("gpt3-175b", 1024),
        ("qwen3-30b-a3b", 64),
        ("llama3-8b-128k", 512),
    ],
)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_large_jobs_copy_is_small_and_takes_its_layout(name, ranks, precision):
    settings = {"data": None, "data.seq_len": 8192, "run.precision": precision}
    config = load_config(ROOT / f"configs/{name}.yaml", settings)
    Path("job.yaml").write_text(str(config))
    axes = {
        axis: config[f"parallel.{axis}"] for axis in ("tensor", "pipeline", "context", "expert")
    }
    data = axes["data"] = ranks // axes["tensor"] // axes["pipeline"] // axes["context"]
    job = Job(
        config,
        Path("job.yaml"),
        make_blueprint(config, None).description,
        parameters=10**10,
        on_gpu=True,
        precision=precision,
        fp8_scaling="block" if precision == "fp8" else None,
        grain=128 if precision == "fp8" else 1,
        stages=axes["pipeline"] * config["parallel.virtual_stages"],
        micro_batch=1,
        micro_batches=config["train.global_batch"] // data,
        overlaps=True,
        groups={axis: [0] * size for axis, size in axes.items()},
    )
    sizes = shrink(job)
    batch = {"train.global_batch": sizes.global_batch, "data.seq_len": sizes.seq_len}
    copy = job.derive(sizes.shape, batch)
    model = make_blueprint(copy, None).model
    cluster = _core.Cluster((ROOT / "python/sennit/planner/clusters/dgx-h100.yaml").read_text(), "")
    layout = _core.Planner(copy._core, model, ranks, b"", cluster).predict(False)[0]["layout"]
    assert (layout["data"], layout["stages"]) == (data, job.stages)
    assert sizes.shape.head_dim == job.shape.head_dim
    if precision == "bf16":  # FP8's blocks keep a copy wide and long, as the manual warns
        assert 6 * _core.count_parameters(model) * sizes.global_batch * sizes.seq_len < 1e12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parallel.tensor": 2}, "has to divide the number of ranks"),
        ({"run.dir": "train.bin/run"}, "cannot make a folder in .*train.bin.*another run.dir"),
        ({"model.family": "fixed.py:Fixed"}, "has 2,000,000,000 parameters.*a small model"),
        ({"model.family": "fixed.py:Wide"} | LARGE, "cannot be shrunk.*too narrow.*model.hidden"),
    ],
)
def test_what_cannot_be_verified_is_refused(change, message):
    Path("fixed.py").write_text(
        "from sennit import nn\n"
        "class Fixed(nn.Model):\n"
        "    def __init__(self, c):\n"
        "        self.embed, self.head = nn.Embedding(10**6, 1000), nn.Linear(1000, 10**6)\n"
        "        self.blocks = []\n"
        "def Wide(c):\n"
        "    assert c.hidden > 1000, 'too narrow'\n"
        "    return Fixed(c)\n"
    )
    with pytest.raises(Refusal, match=message):
        verify(tiny(change))
    assert not list(Path().glob("sennit-verify-*"))


def spoiled(step, field, name, change):
    tensors = getattr(step, field)
    return replace(step, **{field: tensors | {name: change(tensors[name])}})


@pytest.mark.parametrize(
    ("precision", "when", "field", "change", "message"),
    [
        ("fp32", "first", "gradients", lambda x: x * 1.001, "at step 1, the gradient of {} is off"),
        ("bf16", "last", "gradients", lambda x: x * 1.25, "at step 3, the gradient of {} is off"),
        ("bf16", "first", "gradients", lambda x: x * np.nan, "the gradient of {} is not finite"),
        ("fp32", "resumed", "weights", lambda x: x * 1.00001, "step 2, the update of {} is off"),
        ("bf16", "resumed", "weights", lambda x: x * 1.00001, "{} is not bitwise reproduced"),
    ],
)
def test_one_tensor_that_is_a_little_off_is_named(precision, when, field, change, message):
    name, run_job = "blocks.1.up.weight", runs.run_job

    def run_wrongly(*arguments):
        run = run_job(*arguments)
        return replace(run, **{when: spoiled(getattr(run, when), field, name, change)})

    with mock.patch.object(runs, "run_job", run_wrongly):
        said = verdict({"run.precision": precision, "model.layers": 2})
    assert message.format(name) in said.splitlines()[-1]


@needs_harness
def test_a_transposed_operand_fails_the_command(on_harness):  # noqa: F811
    faulty = on_harness | {"HARNESS_FAULT": "transpose:A"}
    job = run_sennit("verify", write_config(ON_GPU), env=faulty, status=1)
    assert "does not match a single CPU rank: at step 1, the " in job.stderr
    assert "passed" not in job.stdout
    assert not list(Path().glob("sennit-verify-*"))


def first_failing_wait(settings):
    """Most waits are implied by others, and which are changes with the passes."""
    cases = (
        (settings, {"HARNESS_FAULT": f"wait:{event}", "HARNESS_ORDER": "others"})
        for event in range(32)
    )
    return next(said for case in cases if "Error: " in (said := verdicts([case])[0]))


def sound_then_faulty():
    sharded, replicated = ON_GPU | {"parallel.zero": 3}, ON_GPU | {"parallel.zero": 0}
    wrong_sum = {"HARNESS_FAULT": "sum:1"}
    cases = [(sharded | {"run.precision": "fp32"}, {}), (sharded | CHAT, {}), (sharded, wrong_sum)]
    cases += [(replicated, wrong_sum if _core.rank() == 1 else {})]
    return [*verdicts(cases), first_failing_wait(sharded)]


@needs_harness
def test_a_wrong_sum_and_a_dropped_wait_fail_a_job_that_else_passes(on_harness):  # noqa: F811
    fp32, bf16, wrong_sum, stray, dropped_wait = on_ranks(2, sound_then_faulty, env=on_harness)[0]
    assert fp32.splitlines()[-1] == bf16.splitlines()[-1] == PASSED
    assert "transfers by NCCL" in bf16
    assert "at step 1, the gradient of head.out.weight is off" in wrong_sum.splitlines()[-1]
    assert re.search(r"^copies .* head.out.weight on rank \d \(host ", stray, re.MULTILINE)
    for said in (wrong_sum, stray, dropped_wait):
        assert said.splitlines()[-1].startswith("Error: this job does not match a single CPU rank")

"""`sennit plan` and `sennit calibrate`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, tiny, write_config
from sennit import Refusal, Trainer, _core
from sennit.planner import calibrate
from sennit.planner.fitting import Sample, fit_speed
from sennit.planner.plan import predict
from test_command_line import sennit  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("workspace")

LAPTOP = """\
device:
  kind: cpu
  speeds: [{precision: any, peak_tflops: 0.1, bandwidth: 10GB}]
node: {memory: 16GiB, cores: 4, bandwidth: 20GB}
links: {host: {bandwidth: 10GB}, node: {bandwidth: 5GB, latency_us: 20}}
"""


@pytest.fixture
def plan(sennit):
    """The JSON of a plan for the tiny config on LAPTOP."""
    Path("laptop.yaml").write_text(LAPTOP)
    words = ["plan", write_config(), "--cluster", "laptop.yaml", "--json"]
    return lambda *more: json.loads(sennit(*words, *more))


def test_planned_memory_is_what_the_trainer_allocates():
    Path("laptop.yaml").write_text(LAPTOP)
    config = tiny({"train.recompute": "selective", "run.precision": "bf16"})
    planned = predict(config, 1, "laptop.yaml")
    with Trainer(config) as trainer:
        memory = re.search(r"^memory +(.*)", trainer.summary, re.MULTILINE)[1]
    assert _core.format_bytes(planned["memory"]["device"]) in memory
    for name in ("weights", "gradients", "optimizer"):
        size = planned["memory_by_category"]["device"][name]
        assert f"{name} {_core.format_bytes(size)}" in memory
    assert planned["total_seconds"] == pytest.approx(6 * planned["step_seconds"])
    assert planned["tokens_per_second"] == pytest.approx(8 * 16 / planned["step_seconds"])


def test_a_length_in_epochs_is_counted_where_the_data_is_at_hand(plan):
    epochs = {"train.steps": None, "train.epochs": 2.5}
    with Trainer(tiny(epochs)) as trainer:
        steps = trainer.last_step
    words = ["--ranks", "1", "train.steps=null", "train.epochs=2.5"]
    assert plan(*words)["steps"] == steps
    assert plan(*words, "data.train=absent")["total_seconds"] is None


@pytest.mark.parametrize("cluster", ["dgx-a100", "dgx-h100", "dgx-h200"])
def test_a_shipped_config_is_planned_without_its_data(sennit, monkeypatch, cluster):
    monkeypatch.delenv("DATA", raising=False)
    text = sennit("plan", f"{ROOT}/configs/llama3-8b.yaml", "--ranks", "64", "--cluster", cluster)
    assert "8,030,261,248 parameters, bf16" in text
    assert 30 < float(re.search(r"utilisation ([\d.]+)%", text)[1]) < 65
    assert "does not fit" not in text


def shipped(sennit, name, ranks, *more):
    words = [f"{ROOT}/configs/{name}.yaml", "--ranks", str(ranks), "--cluster", "dgx-h100"]
    return json.loads(sennit("plan", *words, "--json", *more))


def test_context_ranks_divide_a_long_sequences_activations(sennit):
    plan = shipped(sennit, "llama3-8b-128k", 512)
    assert plan["fits"]
    assert plan["model_flops_utilization"] >= 0.35
    context = plan["layout"]["context"]
    half = shipped(sennit, "llama3-8b-128k", 256, f"parallel.context={context // 2}")
    ours, theirs = (each["memory_by_category"]["device"]["activations"] for each in (plan, half))
    assert ours / theirs == pytest.approx(0.5, abs=0.05)


def test_a_plan_says_how_tokens_reach_their_experts(sennit):
    within, beyond = (shipped(sennit, "qwen3-30b-a3b", 64, f"parallel.expert={n}") for n in (8, 32))
    assert within["parameters"] == 30_532_122_624
    assert within["fits"]
    assert within["layout"]["expert_transfer"] == "all-gather"
    assert beyond["layout"]["expert_transfer"] == "all-to-all"
    assert 0 < within["transfer_seconds"]["expert"] < beyond["transfer_seconds"]["expert"]


def test_a_search_finds_the_expert_and_the_context_axis(sennit):
    def overrides(name, ranks, *small):
        plain = f"extends: {ROOT}/configs/{name}.yaml\nparallel: {{expert: 1, context: 1}}"
        Path("plain.yaml").write_text(plain)
        words = ["plain.yaml", f"--ranks={ranks}", "--cluster=dgx-h100", "--search", "--json"]
        rows = json.loads(sennit("plan", *words, *small))["search"]
        return " ".join(word for row in rows for word in row["overrides"])

    assert "parallel.expert=" in overrides(
        "qwen3-30b-a3b", 8, "model.layers=8", "train.global_batch=8"
    )
    assert "parallel.context=" in overrides("llama3-8b-128k", 512, "model.layers=8")


def test_a_layout_that_is_too_large_is_reported_with_one_that_fits(sennit):
    words = ["plan", f"{ROOT}/configs/llama3-8b.yaml", "--ranks", "8", "--cluster", "dgx-h100"]
    words += ["--json", "train.global_batch=16", "parallel.zero=0", "parallel.shard_group=null"]
    large = json.loads(sennit(*words))
    assert not large["fits"]
    assert large["memory"]["device"] > large["room"]["device"]
    assert json.loads(sennit(*words, *large["nearest_fit"]))["fits"]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"checkpoint.memory": {"every": 1}, "checkpoint.every": 9}, "drop checkpoint.memory"),
        ({"train.global_batch": 8192, "train.micro_batch": 1}, "offload.host_memory is"),
    ],
)
def test_a_plan_counts_what_a_run_needs_beside_its_arenas(settings, remedy):
    Path("laptop.yaml").write_text(LAPTOP)
    capped = {"model.hidden": 1024, "model.ffn": 2048, "offload.host_memory": "1GiB"}
    assert predict(tiny(capped), 1, "laptop.yaml")["fits"]
    plan = predict(tiny(capped, settings), 1, "laptop.yaml")
    assert not plan["fits"]
    assert plan["memory"]["device"] > plan["room"]["device"]
    with pytest.raises(Refusal, match=remedy):
        Trainer(tiny(capped, settings))


def test_offload_on_a_gpu(sennit):
    def plan(*more):
        return json.loads(sennit(*words, *more))

    words = ["plan", f"{ROOT}/configs/llama3-8b.yaml", "--ranks", "1", "--cluster", "dgx-h100"]
    words += ["--json", "parallel.shard_group=null", "train.global_batch=8", "offload.dir=swap"]
    words += ["offload.optimizer=cpu", "train.recompute=full"]
    own = plan()
    assert own["fits"]
    assert plan("--search")["step_seconds"] <= own["step_seconds"]
    # Gradients spill for want of the host's memory, and not of the GPU's.
    crowded = plan("train.micro_batch=8", "train.recompute=none")
    assert (crowded["fits"], crowded["memory"]["nvme"]) == (False, 0)
    assert plan("offload.host_memory=110GiB")["memory_by_category"]["nvme"]["gradients"] > 0


def test_utilisation_leaves_out_what_frozen_weights_spare(plan):
    def flops(*words):
        found = plan("--ranks", "1", *words)
        return found["model_flops_utilization"] * found["step_seconds"]

    assert 0.6 < flops("model.freeze=['blocks.*']") / flops() < 0.8


def test_a_plan_prices_the_attention_that_would_run(sennit):
    def plan(*more, cluster="dgx-h100"):
        words = ["plan", f"{ROOT}/configs/qwen2.5-1.5b.yaml", "--ranks=1", f"--cluster={cluster}"]
        words += ["data.seq_len=8192", "train.global_batch=1", "--json"]
        return json.loads(sennit(*words, *more))

    own = "attention by Sennit's tensor-core kernel (cuDNN"
    plain, masked = plan(), plan("data.document_mask=true")
    dropping = plan("model.dropout=0.1")
    assert plain["attention"] == ["attention by cuDNN"]
    assert masked["attention"] == [
        f"{own}'s backward pass for documents has given wrong gradients)",
        "attention by cuDNN",
    ]
    assert dropping["attention"] == [f"{own}'s dropout depends on the layout)"]
    assert plain["step_seconds"] < masked["step_seconds"] < dropping["step_seconds"]
    assert plain["room"]["device"] < masked["room"]["device"] == dropping["room"]["device"]
    assert plan("run.precision=fp32")["attention"] == [
        "attention by Sennit's fp32 kernel (the run is in fp32)"
    ]
    exact = plan("run.deterministic=true", cluster="dgx-a100")
    assert exact["attention"][0] == f"{own} would need too large a workspace to be deterministic)"


def test_a_plan_for_gpus_says_that_it_is_unproven(plan, sennit):
    assert not plan("--ranks=1")["unproven"]
    said = sennit("plan", write_config(), "--ranks=1", "--cluster=dgx-h100")
    assert re.search(r"^note +times on GPUs are unproven", said, re.MULTILINE)


def test_the_overrides_of_a_search_give_its_rows(plan, sennit):
    write_config({"parallel.tensor": 3})  # a layout for another number of ranks
    found = plan("--ranks", "4", "--search")
    assert found["overrides"] == found["search"][0]["overrides"]
    for row in found["search"]:
        assert plan("--ranks", "4", *row["overrides"])["step_seconds"] == row["step_seconds"]
        assert row["slow_links_step_seconds"] > row["step_seconds"]
    text = sennit("plan", "run.yaml", "--ranks", "4", "--cluster", "laptop.yaml", "--search")
    assert text.split()[:8] == ["step", "MFU", "slow", "links", "device", "host", "overrides", "1"]
    assert len(re.findall(r"train\.micro_batch=", text)) == len(found["search"])


@pytest.mark.parametrize(
    "given",
    [
        "parallel.tensor=2 train.recompute=full",
        "parallel.tensor=1 parallel.pipeline=1 parallel.zero=3 train.micro_batch=1",
        "parallel.schedule=gpipe parallel.shard_group=2",
        "parallel.virtual_stages=2 parallel.schedule=breadth-first parallel.zero=0",
        "offload.optimizer=cpu offload.device_share=0.3 offload.early_share=0.5",
        "offload.activations=cpu parallel.shard_group=1",
    ],
)
def test_a_search_keeps_the_keys_of_the_command_line(plan, given):
    found = plan("--ranks=4", "--cluster=dgx-h100", "--search", "run.device=auto", *given.split())
    assert found["fixed"] == sorted(word.partition("=")[0] for word in given.split())
    for row in found["search"]:
        assert set(given.split()) <= {word.replace('"', "") for word in row["overrides"]}


def test_a_search_keeps_a_section_that_is_given_and_chooses_an_auto(plan):
    found = plan("--ranks=4", "--search", "parallel={tensor: 2}", "train.micro_batch=auto")
    assert found["fixed"] == ["parallel.tensor"]
    assert {row["layout"]["tensor"] for row in found["search"]} == {2}


def test_a_search_prefers_a_layout_that_stays_fast_over_slow_links(sennit):
    mesh = ["parallel.tensor=1", "parallel.pipeline=1"]
    offloaded = shipped(sennit, "llama3-70b", 512, *mesh, "offload.activations=cpu")
    found = shipped(sennit, "llama3-70b", 512, *mesh, "--search")
    assert offloaded["fits"]
    assert offloaded["step_seconds"] < 0.95 * found["step_seconds"]
    assert "offload" not in " ".join(found["overrides"])
    assert found["layout"]["stages"] == 1
    assert found["slow_links_step_seconds"] < 1.05 * found["step_seconds"]


def test_a_plan_gives_the_costs_of_the_whole_run(sennit):
    plan = shipped(sennit, "llama3-8b", 64, "model.layers=4", "offload.optimizer=cpu")
    assert plan["gpu_hours"] == pytest.approx(64 * plan["total_seconds"] / 3600)
    assert 8 * plan["memory"]["host"] < plan["host_memory_per_node"] < 9 * plan["memory"]["host"]
    assert 0 < plan["expected_error"]["median"] < plan["expected_error"]["p90"]
    said = sennit("plan", write_config(), "--cluster=dgx-h100")
    for line in (
        "layout +1 rank of",
        "node .* host memory",
        "checkpoint",
        "finish .*GPU-hours",
        "error",
    ):
        assert re.search(f"^{line}", said, re.MULTILINE)


@pytest.mark.parametrize(
    "settings",
    [
        {"run.precision": "bf16", "model.freeze": ["blocks.0.*"]},
        {"optimizer.name": "muon", "optimizer.ema": 0.9},
        {"optimizer.state": "bf16"},
    ],
)
def test_the_planned_checkpoint_is_as_large_as_a_saved_one(settings):
    Path("laptop.yaml").write_text(LAPTOP)
    large = {"model.hidden": 256, "model.ffn": 512, "train.steps": 1, "checkpoint.every": 1}
    config = tiny(large, settings)
    planned = predict(config, 1, "laptop.yaml")
    with Trainer(config) as trainer:
        trainer.step()
        trainer.save()
    saved = sum(
        file.stat().st_size for file in Path("run/checkpoints").rglob("*") if file.is_file()
    )
    assert planned["checkpoint_bytes"] == pytest.approx(saved, rel=0.02)
    assert planned["gpu_hours"] is None


def test_advice_leaves_a_lora_rank_alone(plan):
    sizes = ["model.hidden=256", "model.heads=4", "model.ffn=520", "--cluster=dgx-h100"]
    advice = " ".join(plan(*sizes, "lora.rank=8")["advice"])
    assert "dimension of 520" in advice
    assert "lora" not in advice


def test_a_trace_shows_each_kernel_of_each_stage(plan):
    layout = ["parallel.pipeline=2", "parallel.tensor=2", "train.micro_batch=2"]
    seconds = plan("--ranks", "4", "--trace", "step.json", *layout)["step_seconds"]
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {names[span["pid"], span["tid"]] for span in spans} >= {"compute", "tensor", "world"}
    attention = [span for span in spans if span["name"] == "attention"]
    assert sorted((s["args"]["block"], s["args"]["micro_batch"]) for s in attention) == [
        (block, micro_batch) for block in range(1, 5) for micro_batch in range(4)
    ]
    assert {span["pid"] for span in attention} == {1, 3}  # ranks 0 and 2
    assert min(event["tid"] for event in events) == 1
    for lane in names:
        times = np.array([(s["ts"], s["dur"]) for s in spans if (s["pid"], s["tid"]) == lane])
        assert len(times) < 2 or (times[1:, 0] >= times[:-1].sum(axis=1) - 1e-6).all()
    assert max(s["ts"] + s["dur"] for s in spans) == pytest.approx(seconds * 1e6, rel=0.05)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cluster dgx-b200", "one of dgx-a100, dgx-h100, dgx-h200"),
        ("--cluster /dev/null", "the cluster file /dev/null is empty"),
        ("--cluster run.yaml", "cluster.device is required"),
        ("--cluster dgx-h100 parallel.pipeline=3", "has to divide the number of ranks"),
        ("--cluster dgx-h100 model.freeze=['*']", "nothing to train"),
        ("--cluster dgx-h100 --search --trace t.json", "drop --search"),
        ("--cluster dgx-h100 --trace absent/t.json", "cannot write absent/t.json"),
        ("--cluster dgx-h100 train.global_batch=1e6 train.micro_batch=1", "are too many for"),
        ("--cluster dgx-h100 --search model.hidden=262144", "no layout of this model fits"),
        ("--cluster dgx-h100 --search parallel.pipeline=3", "has to divide the number of ranks"),
        ("--cluster dgx-h100 --search model.hidden=262144 parallel.zero=1", "vary parallel.zero"),
    ],
)
def test_refusals_name_their_cause(sennit, words, cause):
    assert cause in sennit("plan", write_config(), "--ranks", "2", *words.split(), status=2)


def test_the_fit_recovers_a_kernels_constants():
    sides = np.random.default_rng(0).choice([128.0, 512, 2048], (20, 3))
    flops = 2 * sides.prod(axis=1)
    seconds = flops / 1e11 * (1 + 32 / sides[:, 0] + 8 / sides[:, 2])
    samples = [
        Sample("linear", f, 2000, s, [t]) for f, s, t in zip(flops, sides, seconds, strict=True)
    ]
    samples.append(Sample("fill", 0, 8, [1, 0, 0], [1e-9]))
    samples += [Sample("linear", f, 0.5, [0, 0, 0], [f / 2e11]) for f in (1e9, 2e9, 3e9)]
    [_, cached, linear] = fit_speed(samples, cache_bytes=1024)["kernels"]
    assert cached == {"match": "linear", "up_to": "1KiB", "tflops": pytest.approx(0.2)}
    assert linear["tflops"] == pytest.approx(0.1)
    assert linear["half"] == pytest.approx([32, 0, 8], abs=0.01)


def test_without_a_cluster_this_machine_is_measured(sennit):
    found = json.loads(sennit("plan", write_config(), "--ranks", "2", "--json"))
    assert found["cluster"] == "this machine"
    assert found["fits"]
    assert 0 < found["exposed_communication_fraction"] < 1


def test_calibrate_writes_a_cluster_file(sennit, monkeypatch):
    # In one process, on the smallest probes and a small file.
    monkeypatch.setattr(calibrate, "_PROBES", calibrate._PROBES[:1] * 7)
    monkeypatch.setattr(calibrate, "_DRIVE_BYTES", 1 << 23)
    monkeypatch.setattr(calibrate, "_job_sizes", lambda _: [1])
    monkeypatch.setattr(_core, "host_gpus", lambda: 0)
    assert "absent" in sennit("calibrate", "-o", "absent/here.yaml", status=2)
    assert "absent" in sennit("calibrate", "-o", "here.yaml", "--nvme", "absent", status=2)
    sennit("calibrate", "-o", "here.yaml", "--nvme", ".", "..")
    for precision in ("fp32", "bf16"):
        found = predict(tiny({"run.precision": precision}), 1, "here.yaml")
        assert found["fits"]
        assert found["room"]["nvme"] > 0
        assert 0 < found["model_flops_utilization"] < 1

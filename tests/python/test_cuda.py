"""The CUDA back end's real code, on the host harness of tests/cuda."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from cuda_runs import (
    EVERY_AXIS,
    MASKED,
    MODELS,
    error_of,
    package_with,
    tolerance_of,
    train_on,
    train_on_cpu,
)
from harness import ROOT, curve, run_sennit, write_config
from modern_models import FAMILIES, with_every_expert, with_steady_norms
from sparse_models import near_ties_poison

BUILT = ROOT / "build/tests/cuda"
ORDERS = [{"HARNESS_ORDER": order} for order in ("late", "others", "random")]

needs_harness = pytest.mark.skipif(
    not (BUILT / "libharness_plugin.so").exists(), reason="the harness needs CUDA's headers"
)
needs_no_gpu = pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="there is a GPU")


@pytest.fixture
def on_harness(workspace):
    """The environment of a job whose driver and plug-in are the harness's."""
    env = package_with("package", BUILT / "libharness_plugin.so")
    return env | {"LD_LIBRARY_PATH": str(BUILT), "HARNESS_GPUS": "8", "HARNESS_REPORT": "1"}


def train(*overrides, env, ranks=1, status=0):
    config = write_config({"run.device": None, "model.layers": 1, "train.steps": 1})
    return run_sennit("train", config, *overrides, env=env, ranks=ranks, status=status)


def counts_in(job):
    """What the harness has counted, over all ranks."""
    counts = Counter()
    for line in re.findall(r"^harness counts: (.*)", job.stderr, re.MULTILINE):
        counts.update({key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", line)})
    return counts


def assert_matches_cpu(outcomes, settings):
    """The outcomes are of one config, and so have the same bits in any order of the streams."""
    error = error_of(outcomes[0], train_on_cpu(settings))
    print(f"{error:.1e} for {settings}")
    assert error < tolerance_of(settings)
    assert all(outcome["tensors"] == outcomes[0]["tensors"] for outcome in outcomes)


@needs_harness
def test_one_rank_trains_as_the_cpu_does(on_harness):
    deterministic = MODELS["qwen2 in bf16"] | {"run.deterministic": True, "train.recompute": "full"}
    models = [*MODELS.values(), deterministic, MODELS["gpt2"] | {"run.precision": "bf16"}]
    cases = [(settings, order) for settings in models for order in ORDERS]
    everything = iter(train_on(1, cases, on_harness))
    fp32, cudnn, ours = "Sennit's fp32 kernel", "cuDNN", "Sennit's tensor-core kernel"
    kernels = [[fp32], [fp32], [cudnn], [cudnn], [ours, cudnn], [cudnn], [ours]]
    for settings, expected in zip(models, kernels, strict=True):
        outcomes = [next(everything) for _ in ORDERS]
        assert_matches_cpu(outcomes, settings)
        summary = outcomes[0]["summary"]
        assert re.findall(r"attention by (cuDNN|Sennit's \S+ kernel)", summary) == expected


@needs_harness
def test_lora_and_an_authors_ops_train_as_the_cpu_does(on_harness):
    models = [
        {"model.family": "qwen3", "lora.rank": 3, "lora.dropout": 0.1},
        {"model.family": f"{ROOT}/examples/own_loss.py:Smoothed"},
    ]
    small = {"model.layers": 1, "train.global_batch": 2}
    configs = [small | model | {"run.precision": p} for model in models for p in ("fp32", "bf16")]
    outcomes = train_on(1, [(settings, ORDERS[0]) for settings in configs], on_harness)
    for settings, outcome in zip(configs, outcomes, strict=True):
        assert_matches_cpu([outcome], settings)


@needs_harness
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "qwen3_5", "deepseek_v3"])
def test_a_newer_family_trains_as_the_cpu_does(on_harness, name):
    model = with_steady_norms(with_every_expert(FAMILIES[name]))
    model |= MASKED | {"train.global_batch": 2}
    model |= {"model.args.mtp_loss": 0.3} if name == "deepseek_v3" else {}
    configs = [model | {"run.precision": "bf16"}, model | {"parallel.context": 2}]
    outcomes = train_on(1, [(configs[0], ORDERS[0])], on_harness)
    outcomes += train_on(2, [(configs[1], ORDERS[2])], on_harness)
    for settings, outcome in zip(configs, outcomes, strict=True):
        assert_matches_cpu([outcome], settings)


@needs_harness
def test_tensor_pipeline_and_zero_3_train_as_the_cpu_does(on_harness):
    fp32, bf16 = EVERY_AXIS, EVERY_AXIS | MODELS["qwen2 in bf16"]
    one_gpu_a_task = {"CUDA_VISIBLE_DEVICES": "{rank}"}
    shared = {"HARNESS_GPUS": "5"}
    groups = [
        (fp32, ORDERS, "transfers by NCCL"),
        (bf16, [order | one_gpu_a_task for order in ORDERS], "; attention by cuDNN"),
        (fp32 | MASKED, [order | shared for order in ORDERS], "6 ranks share GPUs"),
    ]
    cases = [(settings, each) for settings, environments, _ in groups for each in environments]
    outcomes = iter(train_on(8, cases, on_harness))
    for settings, environments, route in groups:
        group = [next(outcomes) for _ in environments]
        assert_matches_cpu(group, settings)
        assert route in group[0]["summary"]
        assert "pipeline 2 x data 2 x tensor 2" in group[0]["summary"]
        assert "ZeRO 3" in group[0]["summary"]


@needs_harness
def test_experts_and_context_train_as_the_cpu_does(on_harness):
    sparse = {"model.family": "qwen3_moe", "model.experts": 4, "model.experts_per_token": 2}
    sparse |= {"model.layers": 1, "parallel.expert": 4, "router.z_loss": 0.01}
    # In bf16 each token takes every expert, since any rounding may tip a choice.
    narrow = {"run.precision": "bf16", "model.experts_per_token": 4}
    configs = [
        sparse | {"parallel.context": 2, "router.balance_over": "batch"},
        sparse | {"parallel.expert_transfer": "all-to-all", "parallel.tensor": 2},
        sparse | narrow | {"parallel.expert_transfer": "all-to-all", "parallel.expert": 2},
        MODELS["documents in bf16"] | {"model.layers": 1, "parallel.context": 4},
    ]
    outcomes = iter(train_on(4, [(c, order) for c in configs for order in ORDERS], on_harness))
    for settings in configs:
        with near_ties_poison():
            assert_matches_cpu([next(outcomes) for _ in ORDERS], settings)


@needs_harness
@pytest.mark.nodes
def test_overlap_and_two_levels_train_as_the_cpu_does(on_harness):
    sparse = {"model.family": "qwen3_moe", "model.experts": 4, "model.experts_per_token": 4}
    kept = {"parallel.zero": 3, "parallel.keep_in_node": True}
    configs = [
        {"parallel.tensor": 4, "parallel.overlap": True, "model.layers": 1},
        sparse | {"parallel.expert": 4, "parallel.overlap": True, "model.layers": 1},
        kept | {"parallel.context": 2},
        kept | {"parallel.compress": "int8", "run.precision": "bf16"},
    ]
    cases = [(settings, order) for settings in configs for order in ORDERS]
    outcomes = iter(train_on(4, cases, on_harness, node="/ 2"))
    for settings in configs:
        group = [next(outcomes) for _ in ORDERS]
        assert "\nlinks " in group[0]["summary"]
        assert_matches_cpu(group, settings)


@needs_harness
@pytest.mark.parametrize("ranks", [1, 8])
def test_offload_trains_as_the_cpu_does(on_harness, ranks):
    layout = (EVERY_AXIS if ranks > 1 else {}) | {"offload.dir": "swap"}
    keys = [f"offload.{key}" for key in ("optimizer", "parameters", "activations", "device_share")]
    variants = [
        ({}, ("nvme", "nvme", "nvme", 0)),
        (MODELS["qwen2 in bf16"], ("cpu", "none", "cpu", 0.5)),
    ]
    if ranks == 1:
        variants += [({}, ("cpu", "none", "none", 0)), ({}, ("none", "cpu", "none", 0))]
    configs = [layout | model | dict(zip(keys, tiers, strict=True)) for model, tiers in variants]
    outcomes = iter(train_on(ranks, [(c, order) for c in configs for order in ORDERS], on_harness))
    for settings in configs:
        assert_matches_cpu([next(outcomes) for _ in ORDERS], settings)


@needs_harness
def test_nccl_sums_bf16_in_fp32_as_mpi_does_if_asked(on_harness):
    layout = {"parallel.tensor": 4, "parallel.reduce_dtype": "fp32"}
    cases = [
        (MODELS["qwen2 in bf16"] | layout | {"parallel.sequence": sequence}, gpus)
        for sequence in (False, True)
        for gpus in ({}, {"HARNESS_GPUS": "1"})
    ]
    outcomes = train_on(4, cases, on_harness)
    for by_nccl, by_mpi in (outcomes[:2], outcomes[2:]):
        assert "by NCCL" in by_nccl["summary"]
        assert "by the host and MPI" in by_mpi["summary"]
        assert error_of(by_nccl, by_mpi) < 1e-5


@needs_harness
def test_a_step_never_blocks_the_host(on_harness):
    def count(steps):
        overrides = [f"run.dir=run-{steps}", f"train.steps={steps}", "parallel.zero=3"]
        return counts_in(train(*overrides, env=on_harness, ranks=2))

    short, long = count(1), count(3)
    assert long["blocking_calls"] == short["blocking_calls"]
    assert long["attention_graphs"] == short["attention_graphs"] == 6
    assert all(long[kind] > short[kind] for kind in ("kernels", "matmuls", "transfers"))
    assert long["attentions"] == 3 * short["attentions"]
    assert "host_calls" not in long
    assert long["groups_destroyed"] == 4


@needs_harness
def test_a_resumed_run_has_the_same_bits(on_harness):
    common = ["train.steps=4", "checkpoint.every=2", "parallel.zero=3"]
    train(*common, "run.dir=straight", env=on_harness, ranks=2)
    train(*common, "train.stop_at=2", env=on_harness, ranks=2)
    train(*common, env=on_harness | ORDERS[1], ranks=2)
    assert len(curve()) == 4
    assert curve() == curve("straight")


@needs_harness
def test_a_failed_transfer_ends_the_job(on_harness):
    failing = on_harness | {"HARNESS_FAULT": "nccl:1:60"}
    job = train("train.steps=50", env=failing, ranks=2, status=1)
    assert "NCCL could not finish a transfer: remote process exited" in job.stderr


def barriers():
    return [
        f"{file.name}:{number}"
        for file in sorted((ROOT / "csrc/device/cuda/kernels").iterdir())
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if "__syncthreads()" in line
    ]


@needs_harness
@pytest.mark.parametrize("place", barriers())
def test_the_kernel_suite_misses_each_barrier(place):
    cases = {
        "attention_flash.cuh": "attention sees no further*",
        "common.cuh": "sum adds*",
        "cudnn_entries.cu": "one graph of cuDNN*",
        "delta_rule.cuh": "the chunked delta rule*",
        "delta_rule_forward.cu": "the chunked delta rule*",
        "grouped_linear.cu": "grouped matmuls take idle*",
        "loss.cu": "the loss joins*",
        "norm.cu": "norm_backward*",
        "row_sums.cuh": "column_sum adds*",
        "tensor_core.cuh": "attention drops*",
        "tile.cuh": "attention drops*",
    }
    env = {"HARNESS_FAULT": f"barrier:{place}", "HARNESS_SM_COUNT": "1"}
    command = [BUILT / "test_cuda", "--abort", cases[place.partition(":")[0]]]
    suite = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert "FAILED" in suite.stdout or suite.stderr.startswith("harness: ")


@needs_harness
def test_a_wrong_transpose_is_caught(on_harness):
    [outcome] = train_on(1, [({}, {"HARNESS_FAULT": "transpose:A"})], on_harness)
    assert error_of(outcome, train_on_cpu({})) > 0.1


@needs_harness
def test_a_missing_wait_is_caught(on_harness):
    settings = {"parallel.zero": 3, "model.layers": 1, "train.micro_batch": 4}
    faults = [{"HARNESS_FAULT": f"wait:{event}"} for event in range(16)]
    cases = [(settings, fault | order) for fault in faults for order in ORDERS[:2]]
    reference = train_on_cpu(settings)
    errors = [error_of(outcome, reference) for outcome in train_on(2, cases, on_harness)]
    # Some waits are implied by others, since NCCL's operations run one at a time.
    for of_one_order in (errors[::2], errors[1::2]):
        assert sum(error > 100 * tolerance_of(settings) for error in of_one_order) >= 2


@needs_harness
def test_auto_takes_a_gpu_and_bf16(on_harness):
    summary = train(env=on_harness).stdout
    assert re.search(r"^device +Host harness 0 \(GPU 0, sm_90", summary, re.MULTILINE)
    assert "bf16" in summary


@needs_harness
@pytest.mark.parametrize("hidden", [{"HARNESS_GPUS": "0"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_auto_takes_the_cpu_where_no_gpu_is_granted(on_harness, hidden):
    assert re.search(r"^device +CPU", train(env=on_harness | hidden).stdout, re.MULTILINE)


@needs_harness
def test_auto_refuses_a_gpu_that_it_cannot_use(on_harness):
    Path("broken.so").write_text("not a library")
    for change, reason in [
        ({"HARNESS_DRIVER": "11080"}, "the NVIDIA driver is for CUDA 11.8"),
        ({"HARNESS_SM": "75"}, "is sm_75"),
        (package_with("bare", None), "built without its CUDA plug-in"),
        (package_with("broken", Path("broken.so").absolute()), "plug-in did not load"),
        (package_with("other", BUILT / "libcuda.so.1"), "another version of Sennit"),
    ]:
        message = " ".join(train(env=on_harness | change, status=2).stderr.split())
        assert reason in message
        assert "run.device=cpu" in message


@needs_harness
@needs_no_gpu
def test_the_real_plugin_loads_and_finds_no_driver(on_harness):
    real = package_with("real", ROOT / "build/csrc/device/cuda/libsennit_cuda.so")
    assert "driver" in train(env=on_harness | real, status=2).stderr


@needs_no_gpu
def test_without_a_driver_cuda_is_refused_and_auto_trains(workspace):
    refusal = train("run.device=cuda", env={}, ranks=2, status=2).stderr
    assert refusal.count("run.device is cuda, but ") == 1
    assert not Path("run").exists()
    assert re.search(r"^device +CPU", train(env={}).stdout, re.MULTILINE)

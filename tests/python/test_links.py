"""Overlapped collectives, and ZeRO++ among ranks that take each other for several nodes."""

import contextlib
import re
from functools import cache

import numpy as np
import pytest

from harness import curve, run_sennit, write_config, write_data
from outcomes import assert_close, assert_matches, assert_same_run, observe
from sennit.cli import main
from test_fp8 import FP8
from test_offload import MODES

COMMON = {
    "model.layers": 3,
    "model.dropout": 0.1,
    "model.tie_embeddings": True,
    "model.init_std": 0.1,
    "data.validation": "validation",
    "train.steps": 3,
    "train.eval_every": 2,
    "train.micro_batch": 1,
    "train.global_batch": 16,
    # With the usual eps, Adam makes a whole step of a gradient that is only rounding.
    "optimizer.eps": 1e-3,
    "optimizer.lr": 0.003,
    "watch": [1, 3],
}
SPARSE = {"model.family": "mixtral", "model.ffn": None, "model.expert_ffn": 11}
SPARSE |= {"model.experts": 4, "model.experts_per_token": 4}
MUON = {"optimizer.name": "muon", "state": ["weight"]}
ZERO_3, KEPT = {"parallel.zero": 3}, {"parallel.zero": 3, "parallel.keep_in_node": True}
INT8 = {"parallel.compress": "int8"}
# Each is on four nodes of two ranks.
LAYOUTS = {
    **{f"ZeRO-{zero}": {"parallel.zero": zero} for zero in range(4)},
    "HSDP over two nodes": KEPT | {"parallel.shard_group": 4},
    "HSDP within a node": ZERO_3 | {"parallel.shard_group": 2},
    "kept in a node": KEPT,
    "one shard a node": KEPT | {"parallel.tensor": 2},
    "copies of a KV head": ZERO_3 | {"parallel.tensor": 4, "model.family": "qwen2"},
    "context": KEPT | {"parallel.context": 2, "train.recompute": "full"},
    "a pipeline": KEPT | {"parallel.pipeline": 2, "parallel.window": "64KB"},
    "experts": SPARSE | KEPT | {"parallel.expert": 2},
    "Muon": MUON | ZERO_3,
    "LoRA": KEPT | {"lora.rank": 3},
}
SAME_BITS = {
    "flat in one node": ("HSDP within a node", {"parallel.keep_in_node": True}),
    "not kept": ("kept in a node", {"parallel.keep_in_node": False}),
    "offloaded": ("kept in a node", MODES["nvme"]),
    "shuffled": ("HSDP over two nodes", {"debug.shuffle_order": 3}),
}


@pytest.fixture(scope="module")
def on_nodes(tmp_path_factory):
    cases = {name: COMMON | layout for name, layout in LAYOUTS.items()}
    cases |= {name: cases[of] | change for name, (of, change) in SAME_BITS.items()}
    cases |= {f"{name} in int8": case | INT8 for name, case in cases.items()}
    with contextlib.chdir(tmp_path_factory.mktemp("nodes")):
        write_data()
        yield observe(8, cases, node="/ 2")


@cache
def alone(name):
    settings = {k: v for k, v in (COMMON | LAYOUTS[name]).items() if not k.startswith("parallel.")}
    return observe(1, {name: settings})[name]


@pytest.mark.nodes
@pytest.mark.parametrize("name", LAYOUTS)
def test_two_levels_change_nothing(name, on_nodes):
    assert_matches(on_nodes[name], alone(name))
    assert_close(on_nodes[name].tensors[3, "weight"], alone(name).tensors[3, "weight"], 1e-5, name)


@pytest.mark.nodes
@pytest.mark.parametrize("name", LAYOUTS)
def test_int8_rounds_and_leaves_all_copies_alike(name, on_nodes):
    # Reading an outcome compares the bits of all copies. A code is off by 1/440 of its block's
    # largest value on average, which in a gradient is some five times the typical one.
    ours, exact = on_nodes[f"{name} in int8"], alone(name)
    assert "int8 between nodes" in ours.summary
    errors, values = [], []
    for parameter, gradient in exact.tensors[1, "gradient"].items():
        errors.append(np.linalg.norm(ours.tensors[1, "gradient"][parameter] - gradient))
        values.append(np.linalg.norm(gradient))
    assert 1e-3 < np.linalg.norm(errors) / np.linalg.norm(values) < 0.04
    assert ours.results[3]["loss"] == pytest.approx(exact.results[3]["loss"], rel=2e-3)


@pytest.mark.nodes
@pytest.mark.parametrize("suffix", ["", " in int8"])
@pytest.mark.parametrize("name", SAME_BITS)
def test_where_weights_wait_changes_no_bit(name, suffix, on_nodes):
    assert_same_run(on_nodes[name + suffix], on_nodes[SAME_BITS[name][0] + suffix])


@pytest.mark.nodes
def test_a_checkpoint_of_two_levels_resumes_exactly_and_on_other_nodes(workspace):
    write_config(KEPT, INT8, {"checkpoint.every": 3})
    words = ["train", "run.yaml"]
    said = run_sennit(*words, "run.dir=unbroken", ranks=4, node="/ 2").stdout
    assert "two levels; weights are kept within nodes; int8 between nodes" in said
    for last in (3, 5):
        run_sennit(*words, f"train.stop_at={last}", ranks=4, node="/ 2")
    assert curve() == curve("unbroken")[:5]
    assert "parallel.compress does nothing" in run_sennit(*words, ranks=2).stdout
    assert curve()[5]["loss"] == pytest.approx(curve("unbroken")[5]["loss"], rel=2e-3)


@pytest.mark.nodes
def test_replicas_in_two_levels_share_out_a_checkpoint_and_read_it_back(workspace):
    write_config({"parallel.zero": 0, "checkpoint.every": 3})
    for last in ("run.dir=unbroken", "train.stop_at=3", "train.stop_at=6"):
        run_sennit("train", "run.yaml", last, ranks=4, node="/ 2")
    assert curve() == curve("unbroken")


@pytest.mark.nodes
def test_ranks_that_are_dealt_round_the_nodes_are_warned_of(workspace):
    write_config({"train.steps": 1, "parallel.keep_in_node": True})
    job = run_sennit("train", "run.yaml", ranks=4, node="% 2")
    said = " ".join(job.stdout.split())
    assert "take each 1 consecutive ranks for a node" in said
    assert "keep_in_node does nothing" in said


def test_explain_takes_the_nodes(workspace, capsys):
    main(["explain", write_config(ZERO_3, INT8), "--ranks=4", "--node-ranks=2"])
    assert re.search(r"shards across nodes +all_to_all", capsys.readouterr().out)


def test_overlap_keeps_fp8s_codes(workspace):
    common = FP8 | {"parallel.tensor": 2, "data.seq_len": 256, "model.layers": 1, "train.steps": 1}
    common |= {"model.hidden": 256, "model.kv_heads": 4, "train.global_batch": 2, "watch": [1]}
    changes = [{}, {"run.fp8_scaling": "mx", "train.recompute": "full"}]
    changes += [{"parallel.sequence": False}, {"run.fp8_scaling": "tensor"}]
    cases = {
        (index, overlaps): common | change | {"parallel.overlap": overlaps}
        for index, change in enumerate(changes)
        for overlaps in (False, True)
    }
    outcomes = observe(2, cases)
    for index in range(len(changes)):
        assert "overlap their matmuls" in outcomes[index, True].summary
        assert_same_run(outcomes[index, True], outcomes[index, False])

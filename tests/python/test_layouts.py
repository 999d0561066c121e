"""Sampled layouts, on real MPI ranks, give what one rank gives with one micro-batch."""

import contextlib
import itertools
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from harness import VOCAB, write_data
from outcomes import assert_close, assert_matches, assert_same_bits, assert_same_run, observe
from sketches import SKETCHES, Sketched, sketch

COUNTS = {1: 8, 2: 36, 3: 12, 4: 48, 5: 3, 6: 14, 7: 2, 8: 20}
SCHEDULES = ["gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble", "zero-bubble-v", "csv"]
REJOINING = "features joined again, and an unsplit head"
OFFLOADED = ["offload.optimizer", "offload.parameters", "offload.activations"]
SEED, SEQ_LEN, STEPS = 37, 12, 3
# No layout could match one rank on this tangle of ops; a test below shows why.
ILL_CONDITIONED = 679


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def draw_model(dice, tensor):
    """Its settings, and its number of layers."""
    kind = dice.choice(["gpt2", "llama", "qwen2", "sketch", "tangle"])
    if kind == "sketch" and 8 % tensor == 0:
        name = dice.choice([REJOINING, REJOINING, "tuples, with repeated and unused members"])
        return {"sketch": name}, len(SKETCHES[name]) - 2
    if kind == "tangle" and 4 % tensor == 0:
        while (name := dice.randrange(1000)) == ILL_CONDITIONED:
            pass
        frozen = list(Sketched(sketch(name)).parameters())[:-1:3] if dice.random() < 0.3 else []
        return {"sketch": name, "model.freeze": frozen}, 2
    heads, layers = tensor * dice.choice([1, 2]), dice.randint(1, 5)
    freeze = dice.choice([[]] * 6 + [["embed.*"], ["*.k.*", "*norm*"], ["embed.*", "blocks.0.*"]])
    return {
        "model.family": kind if kind in ("gpt2", "qwen2") else "llama",
        "model.layers": layers,
        "model.hidden": 20,
        "model.heads": heads,
        "model.kv_heads": dice.choice([*divisors(tensor), heads]),
        "model.head_dim": 4,
        "model.ffn": 23,
        "model.tie_embeddings": dice.random() < 0.5,
        "model.dropout": 0.1,
        "model.init_std": 0.15,
        "model.freeze": freeze,
    }, layers


def draw_table(dice, ranks, virtual, micro_batches):
    """Stages on any ranks, and their work in any order that one rank could do it all in."""
    owners = list(range(ranks)) * virtual
    dice.shuffle(owners)
    stages, splits = len(owners), dice.random() < 0.5
    chains = [
        [(s, "F", m) for s in range(stages)] + [(s, "B", m) for s in reversed(range(stages))]
        for m in range(micro_batches)
    ]
    lines = [[] for _ in range(ranks)]
    while chains := [chain for chain in chains if chain]:
        stage, phase, micro_batch = dice.choice(chains).pop(0)
        lines[owners[stage]].append(f"{stage}{phase}{micro_batch}")
        if phase == "B" and splits:
            chains.append([(stage, "W", micro_batch)])
    return "\n".join(",".join(line) for line in lines)


def draw_offload(dice):
    tiers = dice.choice(list(itertools.product(["none", "cpu", "nvme"], repeat=3))[1:])
    settings = dict(zip(OFFLOADED, tiers, strict=True)) | {"offload.dir": ["swap/a", "swap/b"]}
    if settings["offload.optimizer"] != "none":
        settings["offload.device_share"] = dice.choice([0, 0, 0.4, 1])
    return settings


class Layout:
    def __init__(self, ranks, index):
        @cache
        def dice(feature):
            """Each has its own stream, so that a new one leaves the others' draws as they are."""
            return random.Random(f"{SEED} {ranks} {index} {feature}")

        self.ranks, self.name = ranks, f"{ranks}-{index}"
        meshes = [(d, t, ranks // d // t) for d in divisors(ranks) for t in divisors(ranks // d)]
        odds = [
            2 ** sum(size > 1 for size in mesh) for mesh in meshes
        ]  # axes that meet matter most
        [(self.data, self.tensor, self.pipeline)] = dice("mesh").choices(meshes, odds)
        self.micro_batches, size = dice("batch").choice([1, 2, 3, 5]), dice("batch").choice([1, 2])
        self.schedule = SCHEDULES[(ranks + index) % len(SCHEDULES)]
        free = self.schedule in ("interleaved", "breadth-first", "csv")
        virtual = (
            dice("schedule").randint(1, 3) if free else 2 if self.schedule == "zero-bubble-v" else 1
        )
        self.stages = virtual * self.pipeline
        self.table = draw_table(dice("schedule"), self.pipeline, virtual, self.micro_batches)

        model, layers = draw_model(dice("model"), self.tensor)
        narrow = "sketch" not in model and dice("precision").random() < 0.15
        if narrow:
            model["model.init_std"] = 0.05  # Sharp attention would magnify each rounding.
        self.mathematics = model | {
            "data.seq_len": SEQ_LEN,
            "data.validation": "validation",
            "train.global_batch": self.data * self.micro_batches * size,
            "train.steps": STEPS,
            "train.eval_every": dice("validation").choice([0, 1, 2]),
            "train.eval_batches": 2,
            "run.precision": "bf16" if narrow else "fp32",
            "optimizer.clip_grad_norm": dice("clip").choice([0, 0.1]),
            # With the usual eps, Adam makes a whole step of a gradient that is only rounding.
            "optimizer.eps": 1e-3,
            "optimizer.lr": 0.003,
            # Reading a tensor drains the loop, so step 3 follows step 2 with no pause.
            "watch": [0, 1, 3] if narrow else [1, 3],
        }
        places = [dice("stages").randrange(self.stages) for _ in range(layers)]
        zero = dice("zero").choice([0, 1, 2, 3, 3])
        self.settings = self.mathematics | {
            "slots": ["narrowed_weight"] if narrow else [],
            "train.micro_batch": size,
            "train.recompute": dice("recompute").choice(["none", "selective", "full"]),
            "parallel.tensor": self.tensor,
            "parallel.sequence": dice("sequence").random() < 0.6
            and size * SEQ_LEN % self.tensor == 0,
            "parallel.pipeline": self.pipeline,
            "parallel.virtual_stages": virtual,
            "parallel.schedule": f"{self.name}.csv" if self.schedule == "csv" else self.schedule,
            "parallel.stage_layers": dice("stages").choice(
                [[], list(map(places.count, range(self.stages)))]
            ),
            "parallel.zero": zero,
            "parallel.shard_group": dice("zero").choice(
                [None, *divisors(self.data)[1:-1] * 2] if zero else [None]
            ),
            "parallel.window": dice("window").choice([None, "18KB", "18KB", "1MB"]),
            "parallel.overlap": dice("overlap").random() < 0.5,
            "debug.shuffle_order": None if index % 4 == 3 else index,
        }
        is_rare = zero == 3 and self.data > 1 and self.pipeline > 1
        self.offload = (
            draw_offload(dice("offload")) if dice("offload").random() < 0.4 or is_rare else {}
        )

    def __getitem__(self, key):
        return (self.settings | self.offload).get(key)


LAYOUTS = [Layout(ranks, index) for ranks, count in COUNTS.items() for index in range(count)]


@pytest.fixture(scope="module")
def outcomes_on(tmp_path_factory):
    """Launches one job for each number of ranks, when it is first asked for."""

    @cache
    def launch(ranks):
        ours = [each for each in LAYOUTS if each.ranks == ranks]
        twins = {f"{x.name} offloaded": x.settings | x.offload for x in ours if x.offload}
        return observe(ranks, {each.name: each.settings for each in ours} | twins)

    with contextlib.chdir(tmp_path_factory.mktemp("layouts")):
        write_data()
        for layout in LAYOUTS:
            Path(f"{layout.name}.csv").write_text(layout.table)
        yield launch


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
def test_a_layout_changes_nothing(layout, outcomes_on):
    print(layout.settings)
    whole = {"train.micro_batch": layout["train.global_batch"], "run.precision": "fp32"}
    exact = observe(1, {"whole": layout.mathematics | whole})["whole"]
    ours = outcomes_on(layout.ranks)[layout.name]
    assert list(ours.results) == [1, 2, 3]
    if layout["run.precision"] == "fp32":
        assert_matches(ours, exact)
        for slot in ("weight", "adam_mean"):
            assert_close(ours.tensors[STEPS, slot], exact.tensors[STEPS, slot], 1e-5, slot)
        return
    # bf16 rounds by up to 2^-9, and the hundred or so roundings on a path through the model and
    # back add as a random walk: 2%, and twice that is allowed. A lost or doubled term, of five
    # micro-batches or eight ranks, is over 10%.
    # After an update the two runs have other weights, so the later gradients do not compare.
    del ours.tensors[STEPS, "gradient"]
    assert_matches(ours, exact, 0.04)
    assert_trains_as_in_fp32(ours, exact)


def test_one_rounding_of_the_excluded_tangles_weights_exceeds_the_bound(outcomes_on):
    case = {"sketch": ILL_CONDITIONED, "data.seq_len": SEQ_LEN, "train.global_batch": 6}
    runs = observe(
        1, {ulps: case | {"model.init_std": 0.02 * (1 + ulps * 2**-23)} for ulps in (0, 1)}
    )
    with pytest.raises(AssertionError, match="off by"):
        assert_close(*(runs[ulps].tensors[1, "gradient"] for ulps in (0, 1)), 1e-5, "gradient")


def narrowed(values):
    """Rounded to bf16, to nearest and ties to even."""
    bits = values.view("u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("f4")


def assert_trains_as_in_fp32(ours, exact):
    # A loss is a mean over many tokens, whose errors mostly cancel: it gets one rounding.
    for step, result in ours.results.items():
        assert result["loss"] == pytest.approx(exact.results[step]["loss"], rel=2**-9)
    for step in (0, 1, STEPS):
        masters, copies = (ours.tensors[step, slot] for slot in ("weight", "narrowed_weight"))
        assert_same_bits(copies, {name: narrowed(masters[name]) for name in copies})

    def updates(outcome, step):
        before, after = (outcome.tensors[each, "weight"] for each in (0, step))
        return np.concatenate([(after[name] - before[name]).ravel() for name in sorted(copies)])

    # Adam's step changes by no more than in proportion to its gradient, so it has the same bound.
    for step in (1, STEPS):
        error = np.linalg.norm(updates(ours, step) - updates(exact, step))
        assert error < 0.04 * np.linalg.norm(updates(exact, step)), step


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if x.offload], ids=lambda x: x.name)
def test_offload_changes_no_bit(layout, outcomes_on):
    print(layout.settings | layout.offload)
    outcomes = outcomes_on(layout.ranks)
    assert_same_run(outcomes[f"{layout.name} offloaded"], outcomes[layout.name])


def is_sharded(layout, zero):
    return layout.data > 1 and layout["parallel.zero"] == zero


def is_piped(layout):
    return layout.pipeline > 1


FEATURES = {
    "more tensor ranks than KV heads": lambda x: x.tensor > (x["model.kv_heads"] or 8),
    "an uneven vocabulary and ffn": lambda x: VOCAB % x.tensor and (x["model.ffn"] or 0) % x.tensor,
    "sequence parallelism": lambda x: x.tensor > 1 and x["parallel.sequence"],
    "tensor ranks without it": lambda x: x.tensor > 1 and not x["parallel.sequence"],
    "overlapped gathers": lambda x: (
        x.tensor > 2 and x["parallel.overlap"] and x["parallel.sequence"]
    ),
    "overlapped all-reduces": lambda x: (
        x.tensor > 1 and x["parallel.overlap"] and not x["parallel.sequence"]
    ),
    "all three axes": lambda x: min(x.data, x.tensor, x.pipeline) > 1,
    "virtual stages": lambda x: is_piped(x) and x.stages > x.pipeline,
    "an empty stage": lambda x: is_piped(x) and 0 in x["parallel.stage_layers"][1:-1],
    "fewer micro-batches than stages": lambda x: x.micro_batches < x.pipeline,
    "a shard group": lambda x: x["parallel.shard_group"],
    "a small window": lambda x: is_sharded(x, 3) and x["parallel.window"] == "18KB",
    "ZeRO 3 in a pipeline": lambda x: is_sharded(x, 3) and is_piped(x),
    "tied across stages": lambda x: is_piped(x) and x["model.tie_embeddings"],
    "untied": lambda x: is_piped(x) and x["model.tie_embeddings"] is False,
    "frozen and sharded": lambda x: x["model.freeze"] and x.data > 1 and x["parallel.zero"],
    "frozen in a pipeline": lambda x: x["model.freeze"] and is_piped(x),
    "validation between steps": lambda x: is_sharded(x, 3) and x["train.eval_every"],
    "rare conversions": lambda x: x.tensor > 1 and x["sketch"] == REJOINING,
    "tangles": lambda x: x.tensor > 1 and isinstance(x["sketch"], int),
    "bf16": lambda x: x.ranks > 1 and x["run.precision"] == "bf16",
    "updates on the device too": lambda x: x["offload.device_share"],
    "offload in a pipeline": lambda x: x.offload and is_piped(x) and is_sharded(x, 3),
    **{
        f"{key}={tier}": lambda x, key=key, tier=tier: x.ranks > 1 and x[key] == tier
        for key in OFFLOADED
        for tier in ("cpu", "nvme")
    },
    **{f"ZeRO {n}": lambda x, n=n: is_sharded(x, n) for n in range(4)},
    **{name: lambda x, name=name: is_piped(x) and x.schedule == name for name in SCHEDULES},
    **{
        f"recompute {mode}": lambda x, mode=mode: x.tensor > 1 and x["train.recompute"] == mode
        for mode in ("none", "selective", "full")
    },
}


def test_the_sample_has_each_feature_under_both_executors():
    shuffled = np.array([each["debug.shuffle_order"] is not None for each in LAYOUTS])
    exact = np.array([each["run.precision"] == "fp32" for each in LAYOUTS])
    assert (shuffled & exact).sum() >= 100
    rare = []
    for name, has in FEATURES.items():
        found = np.array([bool(has(each)) for each in LAYOUTS])
        if (found & shuffled).sum() < 2 or not (found & ~shuffled).any():
            rare.append(name)
    assert not rare

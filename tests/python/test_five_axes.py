"""With experts and context too, each pair of features gives one rank's answer on real ranks."""

import contextlib
import itertools
import math
import random
from functools import cache

import pytest

from harness import write_data
from modern_models import FAMILIES, with_every_expert, with_steady_norms
from outcomes import assert_close, assert_matches, observe
from sparse_models import Biased, Skewed, family, is_clear_of_ties, near_ties_poison

EXPERTS, SEQ_LEN, STEPS, MOST_RANKS = 4, 24, 3, 8
SPARSE = {"model.experts": EXPERTS, "model.experts_per_token": 2, "model.expert_ffn": 11}
QWEN = SPARSE | {"model.ffn": 23, "model.args.mlp_only_layers": [1]}
MODELS = {
    "dense": {"model.family": "gpt2", "model.ffn": 23},
    "a window": SPARSE | {"model.family": "mixtral", "model.sliding_window": 7},
    "norms across heads": SPARSE | {"model.family": "olmoe"},
    "dense layers between": QWEN | {"model.family": "qwen3_moe"},
    "a shared expert": QWEN
    | {"model.family": "qwen2_moe", "model.args.shared_expert_intermediate_size": 13},
    "a bias": SPARSE | {"model.family": family(Biased), "router.bias_rate": 0.02},
    "all tokens to one rank": SPARSE | {"model.family": family(Skewed)},
    "linear attention": with_steady_norms(FAMILIES["qwen3_5_moe"]),
    "latent attention": FAMILIES["deepseek_v3"] | {"model.args.mtp_loss": 0.3},
    "sinks and experts' biases": FAMILIES["gpt_oss"],
}


def piped(schedule, virtual=1):
    return {
        "parallel.pipeline": 2,
        "parallel.schedule": schedule,
        "parallel.virtual_stages": virtual,
    }


def spread(ranks, transfer):
    return {"parallel.expert": ranks, "parallel.expert_transfer": transfer}


# A layout takes one feature of each kind, or none where that is a choice. "data" is no config key.
KINDS = {
    "model": MODELS,
    "data": {
        None: {},
        "DDP": {"data": 2, "parallel.zero": 0},
        **{f"ZeRO-{n}": {"data": 2, "parallel.zero": n} for n in (1, 2, 3)},
        "HSDP": {"data": 4, "parallel.zero": 3, "parallel.shard_group": 2},
    },
    "tensor": {
        None: {},
        "sequence parallelism": {"parallel.tensor": 2},
        "tensor ranks without it": {"parallel.tensor": 2, "parallel.sequence": False},
    },
    "pipeline": {
        None: {},
        **{name: piped(name) for name in ("1f1b", "zero-bubble")},
        **{name: piped(name, 2) for name in ("interleaved", "breadth-first", "zero-bubble-v")},
    },
    "context": {None: {}, "context": {"parallel.context": 2}},
    "experts": {
        None: {},
        "gathered tokens": spread(2, "all-gather"),
        "an all-to-all": spread(2, "all-to-all"),
        "an expert a rank": spread(EXPERTS, "all-gather"),
        "an expert a rank, by all-to-all": spread(EXPERTS, "all-to-all"),
    },
    "recompute": {None: {}, **{m: {"train.recompute": m} for m in ("selective", "full")}},
    "offload": {
        None: {},
        "the host": {"offload.optimizer": "cpu", "offload.activations": "cpu"},
        "NVMe": {f"offload.{what}": "nvme" for what in ("optimizer", "parameters", "activations")},
    },
    "window": {None: {}, "a small ZeRO window": {"parallel.window": "32KB"}},
    "documents": {None: {}, "documents": {"data.train": "documents", "data.document_mask": True}},
    "dropout": {None: {}, "dropout": {"model.dropout": 0.1}},
    "weights": {
        None: {},
        "tied": {"model.tie_embeddings": True},
        "frozen": {"model.freeze": ["embed.*", "blocks.0.*"]},
        "LoRA": {"lora.rank": 3},
    },
    "balance": {
        None: {},
        "balance by batch": {"router.balance_over": "batch", "router.balance_loss": 0.05},
        "z-loss": {"router.z_loss": 0.01},
    },
    "precision": {None: {}, "bf16": {"run.precision": "bf16"}},
    "validation": {None: {}, "validation": {"train.eval_every": 2, "train.eval_batches": 1}},
    "executor": {None: {}, "a shuffled order": {"debug.shuffle_order": 5}},
}
COMMON = {
    "model.layers": 3,
    "model.hidden": 16,
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.ffn": None,
    "model.dropout": 0,
    "model.init_std": 0.15,
    "data.seq_len": SEQ_LEN,
    "data.validation": "validation",
    "train.steps": STEPS,
    "train.global_batch": 8,
    "train.micro_batch": 1,
    "run.precision": "fp32",
    "optimizer.clip_grad_norm": 0.1,
    # With the usual eps, Adam makes a whole step of a gradient that is only rounding.
    "optimizer.eps": 1e-3,
    "optimizer.lr": 0.003,
    "watch": [1, STEPS],
}
# These say how the step is computed, and not what it computes.
MEANS = ("parallel.", "offload.", "debug.", "train.micro_batch", "train.recompute", "run.precision")


class Layout:
    def __init__(self, chosen):
        """`chosen` is a feature's name, or None, for each kind."""
        self.features = {name for name in chosen.values() if name}
        self.settings = dict(COMMON)
        for kind, name in chosen.items():
            self.settings |= KINDS[kind][name]
        axes = [self.size(axis) for axis in ("pipeline", "context", "tensor")]
        self.ranks = self.settings.pop("data", 1) * math.prod(axes)
        self.is_sparse = "model.experts" in self.settings
        if "bf16" in self.features:
            # Sharp attention would magnify each rounding, and any rounding may tip a choice.
            self.settings["model.init_std"] = 0.05
            if self.is_sparse and "all tokens to one rank" not in self.features:
                self.settings = with_every_expert(self.settings)
        if "NVMe" in self.features:
            self.settings["offload.dir"] = "swap"

    def size(self, axis):
        return self.settings.get(f"parallel.{axis}", 1)

    def is_possible(self):
        routes = any(key.startswith(("router.", "parallel.expert")) for key in self.settings)
        shares_evenly = self.ranks // self.size("pipeline") % self.size("expert") == 0
        return self.ranks <= MOST_RANKS and shares_evenly and (self.is_sparse or not routes)

    def pairs(self):
        return set(itertools.combinations(sorted(self.features), 2))


def all_pairs():
    """Of features of different kinds, but for those that a model without experts has no use for."""
    names = [[name for name in features if name] for features in KINDS.values()]
    pairs = {
        tuple(sorted(pair))
        for one, other in itertools.combinations(names, 2)
        for pair in itertools.product(one, other)
    }
    useless = [name for kind in ("experts", "balance") for name in KINDS[kind] if name]
    return pairs - {tuple(sorted(("dense", name))) for name in useless}


def cover_all_pairs():
    """Each layout is the best of a few that are drawn around a pair that none has yet."""
    dice, missing, layouts = random.Random(15), all_pairs(), []
    kind_of = {name: kind for kind, features in KINDS.items() for name in features if name}

    def draw(pair):
        while True:
            chosen = {kind: dice.choice(list(features)) for kind, features in KINDS.items()}
            layout = Layout(chosen | {kind_of[name]: name for name in pair})
            if layout.is_possible():
                return layout

    while missing:
        drawn = [draw(min(missing)) for _ in range(60)]
        layouts.append(max(drawn, key=lambda layout: len(layout.pairs() & missing)))
        missing -= layouts[-1].pairs()
    return layouts


def by_hand(*names, **settings):
    layout = Layout({kind: next((n for n in names if n in of), None) for kind, of in KINDS.items()})
    if "context" in settings:
        layout.ranks *= settings["context"]
    layout.settings |= {f"parallel.{key}": value for key, value in settings.items()}
    return layout


SAMPLED = cover_all_pairs()
ALL_AXES = ("ZeRO-3", "sequence parallelism", "breadth-first", "context", "NVMe", "documents")
LAYOUTS = [
    *SAMPLED,
    by_hand("a shared expert", "an expert a rank, by all-to-all", "dropout", *ALL_AXES),
    by_hand("a window", "documents", "dropout", "balance by sequence", context=3),
    by_hand("dense", "ZeRO-2", "dropout", "full", context=3),
    by_hand("a bias", "an expert a rank", "selective", context=4, zero=3),
]
for each in LAYOUTS[1::2]:
    each.settings["parallel.overlap"] = True


@cache
def one_rank(index):
    """The first seed under which no router is near a tie, and what one rank then gives."""
    settings = {k: v for k, v in LAYOUTS[index].settings.items() if not k.startswith(MEANS)}
    for seed in range(1, 10):
        case = settings | {"run.seed": seed, "run.precision": "fp32", "train.micro_batch": 8}
        with near_ties_poison():
            outcome = observe(1, {"whole": case}).attempt("whole")
        if is_clear_of_ties(outcome):
            return seed, outcome
    raise AssertionError(outcome.error or "each seed has a near tie")


@pytest.fixture(scope="module")
def outcomes_on(tmp_path_factory):
    """Launches one job for each number of ranks, when it is first asked for."""

    @cache
    def launch(ranks):
        cases = {
            index: layout.settings | {"run.seed": one_rank(index)[0]}
            for index, layout in enumerate(LAYOUTS)
            if layout.ranks == ranks
        }
        return observe(ranks, cases)

    with contextlib.chdir(tmp_path_factory.mktemp("five-axes")):
        write_data()
        yield launch


@pytest.mark.parametrize("index", range(len(LAYOUTS)))
def test_a_layout_changes_nothing(index, outcomes_on):
    layout = LAYOUTS[index]
    print(layout.ranks, layout.features, layout.settings)
    ours, (_, exact) = outcomes_on(layout.ranks)[index], one_rank(index)
    assert list(ours.results) == [1, 2, 3]
    if "bf16" in layout.features:
        # test_layouts.py derives this bound.
        del ours.tensors[STEPS, "gradient"]
        assert_matches(ours, exact, 0.04)
        return
    assert_matches(ours, exact)
    for slot in ("weight", "adam_mean"):
        assert_close(ours.tensors[STEPS, slot], exact.tensors[STEPS, slot], 1e-5, slot)


def test_the_sample_has_each_pair_of_features():
    assert set().union(*(layout.pairs() for layout in SAMPLED)) == all_pairs()


def test_a_near_tie_is_noticed(outcomes_on):
    flat = COMMON | MODELS["a window"] | {"model.init_std": 1e-7}
    with near_ties_poison():
        assert not is_clear_of_ties(observe(1, {"flat": flat}).attempt("flat"))

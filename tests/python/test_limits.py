"""Every size has a limit, and what is beyond it or does not fit is refused at little cost."""

import json
import resource
from pathlib import Path

import pytest

from harness import NO_MODEL, run_sennit, tiny, write_config
from sennit import Refusal, Trainer, _core, nn
from sennit.cli import main

pytestmark = pytest.mark.usefixtures("workspace")

# These count steps or tokens, or are seeds, and nothing grows with them.
UNBOUNDED = ("seed", "steps", "tokens", "every", "stop_at", "shuffle_order")


def test_the_reference_states_a_limit_for_every_size():
    rows = [line.split(" | ") for line in _core.config_reference().splitlines() if "whole" in line]
    open_ended = [
        key.strip("|` ") for key, takes, *_ in rows if "whole number of at least" in takes
    ]
    assert len(rows) > 30 and [key for key in open_ended if not key.endswith(UNBOUNDED)] == []


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model.layers": 10**9}, "model.layers is .* from 1 to 10000"),
        ({"data.seq_len": 10**9}, "data.seq_len is .* from 1 to 16777216"),
        ({"train.global_batch": 10**7}, "train.global_batch is .* from 1 to 1048576"),
        ({"model.hidden": 2**20, "model.heads": 2}, "model.head_dim comes to 524288, but the most"),
        (
            {"model.layers": 300, "train.global_batch": 4096, "train.micro_batch": 1},
            "4096 micro-batches a step are too many for 302 blocks",
        ),
        (
            {"train.global_batch": 2**20, "train.micro_batch": 2**20, "data.seq_len": 32},
            "train.micro_batch times data.seq_len is 33554432",
        ),
        (
            {"parallel.schedule": "interleaved", "parallel.virtual_stages": 2**14}
            | {"train.global_batch": 128, "train.micro_batch": 1},
            "too many for 16384 stages",
        ),
    ],
)
def test_a_size_beyond_its_limit_is_refused(changes, said):
    with pytest.raises(Refusal, match=said):
        Trainer(tiny(changes))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("num_hidden_layers", "layers"), ("vocab_size", "vocab"), ("intermediate_size", "ffn")],
)
def test_a_config_json_is_held_to_the_limits(theirs, ours):
    settings = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 101}
    settings |= {"num_attention_heads": 2, "intermediate_size": 8, theirs: 10**9}
    Path("config.json").write_text(json.dumps(settings))
    with pytest.raises(Refusal, match=f"model.{ours} comes to 1000000000, but the most is"):
        Trainer(tiny(NO_MODEL, {"model.config": "."}))


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_huge_file_of_settings_is_refused(name):
    settings = {"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1}
    settings |= {"num_attention_heads": 2, "intermediate_size": 8}
    Path("config.json").write_text(json.dumps(settings))
    Path("tokenizer.json").write_text("{}")
    with Path(name).open("wb") as sparse:
        sparse.truncate(8 << 30)
    with pytest.raises(Refusal, match=f"{name} has over 256 MiB"):
        Trainer(tiny(NO_MODEL, {"model.config": "."}))


def test_a_huge_line_of_the_log_is_refused(capsys):
    Path("run").mkdir()
    with Path("run/metrics.jsonl").open("wb") as sparse:
        sparse.truncate(8 << 30)
    assert main(["batch", write_config(), "--step", "1"]) == 2
    assert "metrics.jsonl: a line has over 64 MiB" in capsys.readouterr().err


def test_too_few_tokens_are_refused_before_a_long_rotary_table_is_made(monkeypatch):
    monkeypatch.setattr(nn.functions, "rotations", lambda *_, **__: pytest.fail("made"))
    with pytest.raises(Refusal, match="too few for one sample of 16777216"):
        Trainer(tiny({"data.seq_len": 1 << 24}))


def test_a_model_of_ones_own_is_held_to_the_limit_on_layers():
    model = nn.Model()
    model.embed, model.head = nn.Embedding(101, 8), nn.Linear(8, 101)
    model.blocks = [nn.Linear(8, 8)] * 10_001
    with pytest.raises(Refusal, match="has 10001 blocks, but the most is 10000"):
        Trainer(tiny(NO_MODEL), model)


def test_the_largest_sizes_are_refused_in_little_memory():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    largest = {"model.hidden": 2**20, "model.ffn": 2**22, "model.vocab": 2**24}
    largest |= {"model.head_dim": 128, "model.layers": 1000, "train.global_batch": 1024}
    said = run_sennit("train", write_config(largest), status=2, preexec_fn=cap).stderr
    assert "of host memory" in said

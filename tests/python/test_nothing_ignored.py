"""What could be accepted in silence, and then train something else or nothing."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import NO_MODEL, tiny, write_config
from sennit import Refusal, Trainer, nn
from sennit.blueprint import make_blueprint
from sennit.cli import main
from sennit.nn import functions

pytestmark = pytest.mark.usefixtures("workspace")


def test_an_assignment_that_would_mean_nothing_is_refused():
    layer = nn.Linear(4, 4)
    with Trainer(tiny()) as trainer:
        for thing, name, remedy in [
            (layer.weight, "data", "set_parameter"),
            (layer.weight, "requires_grad", "model.freeze"),
            (layer.weight, "shape", "set_parameter"),
            (layer, "requires_grad", "model.freeze"),
            (trainer, "lr", "a new Trainer"),
            (tiny(), "optimizer", "load_config"),
        ]:
            with pytest.raises(Refusal, match=rf"\.{name} would have no effect; .*{remedy}"):
                setattr(thing, name, 0)


def test_a_module_of_ones_own_cannot_be_frozen_by_an_attribute():
    class Block(nn.Module):
        pass

    block = Block()
    block.training = False  # Its forward may read this.
    with pytest.raises(Refusal, match=r"Block.requires_grad would have no effect; model.freeze"):
        block.requires_grad = False


def test_a_schedule_is_read_whatever_the_case_of_its_name(capsys):
    job = {"parallel.pipeline": 2, "parallel.schedule": "ORDER.CSV"}
    job |= {"train.global_batch": 2, "train.micro_batch": 1}
    words = ["plan", write_config(job), "--ranks", "2", "--cluster", "dgx-h100"]
    Path("ORDER.CSV").write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n")
    assert main(words) == 0
    Path("ORDER.CSV").write_text("0F0,0F1,0B0\n1F0,1B0,1F1,1B1\n")
    assert main(words) == 2
    assert "ORDER.CSV" in capsys.readouterr().err


def test_a_subclass_keeps_attributes_of_its_own():
    class Counting(Trainer):
        pass

    with Counting(tiny()) as trainer:
        trainer.seen = 3
        assert trainer.seen == 3


def test_the_summary_says_where_the_weights_came_from():
    with Trainer(tiny({"run.seed": 7})) as trainer:
        assert "\nweights random, from run.seed 7\n" in trainer.summary
        trainer.save()
    with Trainer(tiny({"run.seed": 7})) as trainer:
        assert trainer.summary.count("\nweights ") == trainer.summary.count("of step 0") == 1


@pytest.mark.parametrize(
    ("changes", "rates", "warns"),
    [
        ({"train.steps": 1}, [0.01], True),
        ({"train.steps": 1, "optimizer.warmup_steps": 100}, [0.01], True),
        ({"train.steps": None, "train.epochs": 0.05}, [0.01], True),
        ({"train.steps": 2}, [0.005, 0], True),
        ({"train.steps": 5}, [0.008, 0.006, 0.004, 0.002, 0], False),
        ({"train.steps": None, "train.epochs": 0.4}, [0.008, 0.006, 0.004, 0.002, 0], True),
    ],
)
def test_a_short_run_is_warned_of_and_an_only_step_has_the_peak_rate(changes, rates, warns):
    with Trainer(tiny({"optimizer.lr_schedule": "linear"}, changes)) as trainer:
        before = trainer.parameter("head.out.weight")
        assert (f"run is only {len(rates)} step" in trainer.summary) == warns
        assert [result.lr for result in trainer] == pytest.approx(rates)
        assert not np.array_equal(trainer.parameter("head.out.weight"), before)


def test_a_warm_up_that_outlasts_the_run_is_warned_of():
    for warmup, warns in (6, False), (7, True):
        with Trainer(tiny({"optimizer.warmup_steps": warmup})) as trainer:
            assert ("never reach optimizer.lr" in trainer.summary) == warns


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"model.args.mlp_only_layers": [3]}, None),
        ({"model.args.mlp_only_layers": [3, 4]}, "mlp_only_layers has [4], which has no effect"),
        ({}, "model.ffn has no effect"),
        ({"model.ffn": None}, None),
        ({"model.expert_ffn": None}, None),
    ],
)
def test_a_key_for_dense_layers_that_the_model_lacks_is_warned_of(changes, warning, capsys):
    sparse = {"model.family": "qwen3_moe", "model.ffn": 16, "model.expert_ffn": 8}
    Trainer(tiny(sparse, {"model.experts": 2, "model.experts_per_token": 1}, changes)).close()
    said = capsys.readouterr().err
    assert said.startswith(f"sennit: warning: {warning}") if warning else said == ""


@pytest.mark.parametrize(("dense_layers", "warns"), [(3, False), (4, True)])
def test_a_sparse_model_whose_layers_are_all_dense_is_warned_of(dense_layers, warns, capsys):
    model = {"model.family": "deepseek_v3", "model.kv_heads": None, "model.expert_ffn": 8}
    model |= {"model.experts": 2, "model.experts_per_token": 1}
    model |= {"model.args": {"first_k_dense_replace": dense_layers, "n_group": 1, "topk_group": 1}}
    Trainer(tiny(model)).close()
    assert ("no layer has experts" in capsys.readouterr().err) == warns


def test_a_published_config_is_not_warned_of(capsys):
    """Each has an intermediate_size, whether or not any layer is dense."""
    settings = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [5]}
    settings |= {"hidden_size": 16, "num_attention_heads": 4, "vocab_size": 256}
    settings |= {"intermediate_size": 16, "moe_intermediate_size": 8, "num_experts": 8}
    Path("published").mkdir()
    Path("published/config.json").write_text(json.dumps(settings))
    Trainer(tiny(NO_MODEL, {"model.config": "published"})).close()
    assert capsys.readouterr().err == ""


def test_a_log_that_is_one_endless_line_is_refused_and_kept():
    Path("run").mkdir()
    with Path("run/metrics.jsonl").open("wb") as log:
        log.truncate(2**33)
    with Trainer(tiny()) as trainer, pytest.raises(Refusal, match="a line of over 64 MiB"):
        next(iter(trainer))
    assert Path("run/metrics.jsonl").stat().st_size == 2**33


def test_a_rotary_table_is_made_only_to_run_and_only_if_it_fits(monkeypatch):
    monkeypatch.setattr(functions, "rotations", lambda *_, **__: pytest.fail("made"))
    config = tiny({"data.seq_len": 1 << 20})
    make_blueprint(config, None, runs=False)
    monkeypatch.setattr("sennit._core.host_memory", lambda: 1 << 20)
    with pytest.raises(Refusal, match="data.seq_len is 1048576, .* 32.0 MiB"):
        make_blueprint(config, None)

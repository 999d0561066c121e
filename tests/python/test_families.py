"""The newer families: under layouts, from and to folders, verified and planned.

tests/interop holds each of them to transformers.
"""

import ast
import json
from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, NO_MODEL, ROOT, SEQ_LEN, VOCAB, tiny
from modern_models import FAMILIES, with_every_expert, with_steady_norms
from outcomes import assert_matches, observe
from reference import read_safetensors
from sennit import Refusal, Trainer
from sennit.hf.export import export
from test_verify import PASSED, verdict

pytestmark = pytest.mark.usefixtures("workspace")

TOKENS, TARGETS = np.random.default_rng(3).integers(VOCAB, size=(2, BATCH, SEQ_LEN))
LIVELY = {"model.layers": 2, "model.init_std": 0.15, "train.steps": 2, "optimizer.eps": 1e-3}
DOCUMENTS = {"data.train": "documents", "data.document_mask": True}
LAYOUTS = [
    {"parallel.tensor": 4, "train.recompute": "selective"},
    {"parallel.context": 4, "train.recompute": "full", "debug.shuffle_order": 2},
    {"parallel.tensor": 2, "parallel.context": 2, "parallel.sequence": False},
    {"parallel.pipeline": 2, "parallel.schedule": "zero-bubble", "parallel.zero": 3},
]


def test_no_layout_changes_a_family():
    short = LIVELY | DOCUMENTS | {"train.global_batch": 4, "train.micro_batch": 2, "watch": [1]}
    models = {
        name: short | with_steady_norms(with_every_expert(family))
        for name, family in FAMILIES.items()
    }
    cases = {
        (name, index): models[name] | layout
        for name in models
        for index, layout in enumerate(LAYOUTS)
    }
    exact, ours = observe(1, models), observe(4, cases)
    for case in cases:
        print(case)
        assert_matches(ours[case], exact[case[0]])


@pytest.mark.parametrize("name", FAMILIES)
def test_documents_are_as_sequences_of_their_own(name):
    documents = np.tile(np.arange(SEQ_LEN) >= 7, (BATCH, 1)).astype(int)
    with Trainer(tiny(LIVELY, FAMILIES[name], DOCUMENTS)) as trainer:
        packed = trainer.activation("head", TOKENS, documents=documents)
        alone = [trainer.activation("head", part) for part in (TOKENS[:, :7], TOKENS[:, 7:])]
    assert np.allclose(packed, np.hstack(alone), atol=2e-5)


def from_folder(folder, *changes):
    return Trainer(tiny(NO_MODEL, {"model.pretrained": folder, "run.dir": "tuned"}, *changes))


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_is_the_same_model(name, lora):
    with Trainer(tiny(LIVELY, FAMILIES[name], {"lora.rank": lora})) as trainer:
        list(trainer)
        trainer.save()
        expected = trainer.activation("head", TOKENS)
    export("run", Path("exported"), None)
    with from_folder("exported") as trainer:
        assert np.allclose(trainer.activation("head", TOKENS), expected, atol=2e-5)
        trainer.save()
    export("tuned", Path("again"), None)
    for file in ("config.json", "model.safetensors"):
        assert Path("again", file).read_bytes() == Path("exported", file).read_bytes()


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "qwen3_5_moe", "deepseek_v3"])
def test_a_large_model_is_shrunk_and_verified(name):
    large = {"model.layers": 12, "model.hidden": 1024, "model.head_dim": 16}
    assert PASSED in verdict(FAMILIES[name], large, {"train.global_batch": 2})


def test_linear_attention_has_memory_linear_in_the_sequence():
    def activations(seq_len):
        only = {"model.args.layer_types": ["linear_attention"], "train.global_batch": 1}
        sizes = {"data.seq_len": seq_len, "data.train": None, "run.dir": f"run-{seq_len}"}
        with Trainer(tiny(FAMILIES["qwen3_5"], only, sizes)) as trainer:
            trainer.step([[1]], [[2]])
        return json.loads(Path(f"run-{seq_len}/run.json").read_text())["memory"]["device"]

    assert activations(8192)["activations"] <= 8 * activations(1024)["activations"]


def test_multi_token_prediction_is_an_option():
    deepseek, mtp = LIVELY | FAMILIES["deepseek_v3"], {"model.args.mtp_loss": 0.3}
    with Trainer(tiny(deepseek, {"run.dir": "plain"})) as trainer:
        assert not any("mtp" in name for name in trainer.parameters())
        plain = trainer.step(TOKENS, TARGETS).loss
        trainer.save()
    with Trainer(tiny(deepseek, mtp)) as trainer:
        result = trainer.step(TOKENS, TARGETS)
        assert result.loss - result.metrics["mtp_loss"] == pytest.approx(plain)
        assert result.metrics["mtp_loss"] == pytest.approx(0.3 * 15 / 16 * plain, rel=0.1)
        trainer.save()
        join = trainer.parameter("head.mtp.0.join.weight")
    export("run", Path("exported"), None)
    stored = read_safetensors("exported/model.safetensors")
    assert np.array_equal(stored["model.layers.2.eh_proj.weight"], join)
    with from_folder("exported", mtp) as trainer:
        assert np.array_equal(trainer.parameter("head.mtp.0.join.weight"), join)

    # Untrained, that layer is carried into the export as it was.
    with from_folder("exported", {"run.dir": "without"}) as trainer:
        trainer.step(TOKENS, TARGETS)
        trainer.save()
    export("without", Path("again"), None)
    again = read_safetensors("again/model.safetensors")
    assert again.keys() == stored.keys()
    assert np.array_equal(again["model.layers.2.eh_proj.weight"], join)

    export("plain", Path("plain-model"), None)
    with from_folder("plain-model", mtp, {"model.args.num_nextn_predict_layers": 2}) as trainer:
        assert "head.mtp.*.join.weight" in trainer.summary.partition("\nnew")[2]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("deepseek_v3", {"model.kv_heads": 2}, "remove model.kv_heads"),
        ("deepseek_v3", {"model.args.n_group": 3}, "cannot keep 1 of 3 groups"),
        ("deepseek_v3", {"model.args.kv_rank": 3}, "takes only q_lora_rank"),
        ("qwen3_5", {"model.args.layer_types": ["mamba"]}, "layer_types cannot be"),
        ("qwen3_5", {"model.args.layer_types": []}, "cannot be empty"),
        ("qwen3_5", {"model.args.linear_key_head_dim": 512}, "the most is 256"),
        ("qwen3_5", {"model.args.linear_num_key_heads": 3}, "cannot be grouped"),
        ("qwen3_5", {"model.experts": 4}, "take one of .*qwen3_5_moe"),
        ("gemma2", {"model.args.query_pre_attn_scalar": 0}, "cannot be 0"),
    ],
)
def test_a_setting_that_cannot_be_is_refused(name, change, message):
    with pytest.raises(Refusal, match=message):
        Trainer(tiny(FAMILIES[name], change))


def test_a_family_is_one_short_file_in_the_public_api():
    files = [
        file
        for file in (ROOT / "python/sennit/models").glob("*.py")
        if "\nFAMILIES = {" in file.read_text()
    ]
    assert len(files) >= 9
    for file in files:
        assert len(file.read_text().splitlines()) < 220
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sennit"):
                assert node.module == "sennit" or node.module.startswith("sennit.models"), file
            if isinstance(node, ast.Attribute):
                assert node.attr == "__init__" or not node.attr.startswith("_"), file

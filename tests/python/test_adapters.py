"""Starting from a PEFT adapter, whole modules beside LoRA, new tokens, and a base that is named."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import NO_MODEL, curve, tiny, write_config
from modern_models import FAMILIES
from published_tokenizers import BYTES, CHATML, PLAIN, write_files
from reference import read_safetensors, write_safetensors
from sennit import Refusal, Scorer, Trainer, _core
from sennit.cli import main
from sennit.data.tokenizer import load_tokenizer
from sennit.hf.export import export
from test_hugging_face import FOLDER, TOKENS, WEIGHTS, pretrained, publish
from test_lora import LORA, learning, read_adapter, tuned
from test_verify import PASSED, verdict

pytestmark = pytest.mark.usefixtures("workspace")
FROM_ADAPTER = {"lora.adapter": "adapter", "run.dir": "again"}
TIED = {"model.tie_embeddings": True}
SPARSE = {"model.experts": 4, "model.experts_per_token": 2, "model.ffn": None}


def export_adapter(*changes):
    """Gives the logits of the model that it makes."""
    with tuned(*changes) as trainer:
        logits = trainer.activation("head", TOKENS)
    export("tuned", Path("adapter"), None, adapter=True)
    return logits


@pytest.mark.parametrize(
    ("family", "shape", "lora"),
    [
        ("llama", {}, {"lora.targets": ["q_proj", "blocks.1.down"]}),
        ("gpt2", {}, {"lora.targets": ["v", "up"], "lora.modules_to_save": ["ln_f", "wte"]}),
        ("qwen2", TIED, {"lora.dora": True, "lora.modules_to_save": ["lm_head", "mlp_norm"]}),
        ("llama", {}, {"lora.modules_to_save": ["head.out", "layers.0.mlp"]}),
        ("mixtral", SPARSE, {}),
        ("qwen3_5", FAMILIES["qwen3_5"], {}),
    ],
)
def test_our_own_adapter_comes_back(family, shape, lora):
    publish(family, None, shape)
    expected = export_adapter(lora)
    with pretrained(FROM_ADAPTER) as trainer:
        assert np.allclose(trainer.activation("head", TOKENS), expected, atol=2e-5)
        trainer.step()
    scores = Scorer("adapter").score(TOKENS, logits=True)
    assert np.allclose([each.logits for each in scores], expected, atol=2e-5)


def test_whole_modules_learn_beside_the_adapters():
    publish("llama", None, TIED)
    with tuned(
        {"lora.targets": ["q", "up"], "lora.modules_to_save": ["lm_head", "1.up"]}
    ) as trainer:
        whole = {name for name in learning(trainer) if ".lora_" not in name}
        assert whole == {"embed.weight", "blocks.1.up.weight"}
        assert "blocks.1.up.lora_a" not in trainer.parameters()
        embedding = trainer.parameter("embed.weight")
    export("tuned", Path("adapter"), None, adapter=True)
    tensors, settings = read_adapter()
    assert settings["modules_to_save"] == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.1.mlp.up_proj",
    ]
    for module in settings["modules_to_save"][:2]:
        assert np.array_equal(tensors[f"base_model.model.{module}.weight"], embedding)


def edit_adapter(change=dict, **changes):
    tensors, settings = read_adapter()
    write_safetensors(Path("adapter/adapter_model.safetensors"), change(tensors))
    Path("adapter/adapter_config.json").write_text(json.dumps(settings | changes))


def test_rank_stabilised_scaling_is_read():
    publish()
    expected = export_adapter()
    edit_adapter(use_rslora=True, lora_alpha=5 / 3**0.5)
    assert np.allclose(pretrained(FROM_ADAPTER).activation("head", TOKENS), expected, atol=2e-5)


def test_a_head_that_peft_has_untied_stays_so():
    weights = publish("llama", None, TIED)
    export_adapter()
    head = weights["embed.weight"][::-1].copy()
    edit_adapter(lambda tensors: tensors | {"base_model.model.lm_head.weight": head})
    with pretrained(FROM_ADAPTER) as trainer:
        assert np.array_equal(trainer.parameter("head.out.weight"), head)
        assert np.array_equal(trainer.parameter("embed.weight"), weights["embed.weight"])


def without(end):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.endswith(end)}


@pytest.mark.parametrize(
    ("edit", "changes", "message"),
    [
        ({"peft_type": "IA3"}, {}, "only LORA is implemented"),
        ({"rank_pattern": {"q_proj": 9}}, {}, "has rank_pattern = "),
        ({"bias": "all"}, {}, "has bias = 'all'"),
        ({"init_lora_weights": "pissa"}, {}, "has init_lora_weights"),
        ({"r": "3"}, {}, "r cannot be '3'"),
        ({"r": 4}, {}, r"is \[3, 32\], but the model needs \[4, 32\]"),
        ({"change": without("0.mlp.up_proj.lora_B.weight")}, {}, "has no tensor layers.0.mlp.up"),
        (
            {"change": without("0.mlp.up_proj.lora_A.weight")},
            {},
            "which matches no parameter",
        ),
        ({}, {"lora.rank": 4}, "that of lora.adapter is 3"),
        ({}, {"lora.targets": ["q"]}, "which lora.targets leaves out"),
        ({}, {"model.pretrained": None}, "lora.adapter needs model.pretrained"),
        ({}, {"model.pretrained": "adapter", "lora.adapter": None}, "give it as lora.adapter"),
        ({}, {"lora.modules_to_save": ["lmhead"]}, "'lmhead' matches no module"),
    ],
)
def test_an_adapter_that_cannot_be_followed_is_refused(edit, changes, message):
    publish()
    export_adapter()
    edit_adapter(**edit)
    with pytest.raises(Refusal, match=message):
        pretrained(FROM_ADAPTER, changes)


def version_and_size(run):
    folder = Path(_core.Checkpoint(run).path)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return json.loads((folder / "manifest.json").read_text())["version"], size


def test_a_checkpoint_names_its_base_and_verifies_it(capsys):
    publish("llama", None, {"model.vocab": 5000})
    tuning = {"model.pretrained": str(FOLDER), "checkpoint.every": 9, "run.dir": "tuned"}
    config = write_config(NO_MODEL, LORA, tuning)
    assert main(["train", config, "run.dir=whole", "lora.save_base=true"]) == 0
    assert main(["train", config, "train.stop_at=3"]) == 0
    assert main(["train", config]) == 0
    assert curve("tuned") == curve("whole")
    (version, size), (usual, whole) = version_and_size("tuned"), version_and_size("whole")
    assert (version, usual) == (2, 1)
    assert size < whole / 10
    assert main(["checkpoints", "tuned", "--verify"]) == 0

    def merged(run, *options):
        assert main(["export", run, "-o", "merged", *options]) == 0
        return {k: v.tobytes() for k, v in read_safetensors("merged/model.safetensors").items()}

    expected = merged("whole")
    assert merged("tuned") == expected
    assert main(["export", "tuned", "-o", str(FOLDER)]) == 2
    shutil.copytree(FOLDER, "moved")
    tensors = read_safetensors(WEIGHTS)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + np.eye(1, 32, 7, "f4")[0]
    write_safetensors(WEIGHTS, tensors)
    capsys.readouterr()
    assert main(["export", "tuned", "-o", "merged"]) == 2
    assert main(["train", config, "train.steps=8"]) == 2
    assert capsys.readouterr().err.count("has adapters for the weights that were in") == 2
    assert merged("tuned", "--base", "moved") == expected
    assert (
        main(["train", config, "train.steps=8", "model.pretrained=moved", "lora.save_base=true"])
        == 0
    )
    assert version_and_size("tuned")[0] == 1


def test_a_run_that_holds_its_base_goes_on_holding_it():
    publish()
    tuned({"lora.save_base": True}).close()
    with pretrained(LORA) as trainer:
        trainer.step()
        trainer.set_parameter("head.norm.weight", np.ones(32))
        trainer.save()
    assert version_and_size("tuned")[0] == 1
    with pytest.raises(Refusal, match="set lora.save_base"):
        pretrained(LORA, {"run.dir": "new"}).set_parameter("head.norm.weight", np.ones(32))


def test_a_new_run_may_begin_from_a_checkpoint_that_names_its_base():
    publish()
    with tuned() as trainer:
        expected = trainer.activation("head", TOKENS)
    branch = {"run.dir": "next", "checkpoint.load": "tuned", "checkpoint.load_only": "weights"}
    with pretrained(LORA, branch) as trainer:
        assert np.array_equal(trainer.activation("head", TOKENS), expected)
        trainer.save()
    assert _core.Checkpoint("next").names_base


NEW = {"data.add_tokens": ["<think>", "</think>"]}


@pytest.mark.parametrize("spare_rows", [0, 1, 9])
def test_new_tokens_start_at_the_mean_of_the_others(spare_rows):
    write_files("words", BYTES, PLAIN)
    known = load_tokenizer("words").vocab_size
    weights = publish("llama", None, {"data.tokenizer": "words", "model.vocab": known + spare_rows})
    with pytest.raises(Refusal, match="their rows would never learn; set lora.modules_to_save"):
        pretrained(NEW, LORA)
    with pretrained(NEW, LORA, {"lora.modules_to_save": ["embed", "head.out"]}) as trainer:
        for name in ("embed.weight", "head.out.weight"):
            grown = trainer.parameter(name)
            assert len(grown) == known + max(spare_rows, 2)
            assert np.array_equal(grown[:known], weights[name][:known])
            assert np.allclose(grown[known:], weights[name][:known].mean(axis=0), atol=1e-7)
        trainer.step()
        trainer.save()
        [expected] = Scorer(trainer).score(["a<think>b"])
    export("tuned", Path("adapter"), None, adapter=True)
    export("tuned", Path("merged"), None)
    for source in ("tuned", "adapter", "merged"):
        assert Scorer(source).encode("<think></think>")[-2:] == [known, known + 1]
        assert np.allclose(
            Scorer(source).score(["a<think>b"])[0].log_probs, expected.log_probs, atol=1e-5
        )


@pytest.mark.parametrize("given", [CHATML, "chatml.jinja", "instruct"])
def test_a_key_gives_a_base_model_a_template(given, capsys):
    write_files("instruct", BYTES, PLAIN | {"chat_template": CHATML})
    Path("chatml.jinja").write_text("\ufeff" + CHATML)
    Path("chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "yes"}) + "\n")
    chats = {"data.format": "chat", "data.train": "chats.jsonl", "data.seq_len": 32}
    chats |= {"data.tokenizer": "bytes", "data.add_tokens": ["<|im_start|>", "<|im_end|>"]}
    small = {"model.vocab": None, "model.layers": 1, "checkpoint.every": 99, "train.steps": 60}
    assert main(["train", write_config(small, chats, {"data.chat_template": given})]) == 0
    assert main(["train", "run"]) == 0
    assert main(["export", "run", "-o", "out"]) == 0
    capsys.readouterr()
    assert main(["generate", "out", "--chat", "--prompt", "a", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "yes\n"


def test_a_job_that_starts_from_an_adapter_is_planned_and_verified():
    publish()
    export_adapter({"lora.modules_to_save": ["lm_head"]})
    job = NO_MODEL | FROM_ADAPTER | {"model.pretrained": str(FOLDER)}
    assert main(["plan", write_config(job), "--ranks", "2", "--cluster", "dgx-h100"]) == 0
    assert PASSED in verdict(job)
    assert Trainer(tiny(job)).steps_done == 0

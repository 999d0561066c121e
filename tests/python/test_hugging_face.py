"""`sennit export`, and `model.pretrained` from what it writes."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import BATCH, LLAMA3_SCALING, NO_MODEL, SEQ_LEN, VOCAB, files, on_ranks, tiny
from reference import Published, read_safetensors, write_safetensors
from sennit import Refusal, Trainer
from sennit.hf.export import export
from sketches import SKETCHES, Sketched
from test_tokenizer import write_tokenizer

pytestmark = pytest.mark.usefixtures("workspace")
TOKENS, TARGETS = np.random.default_rng(9).integers(VOCAB, size=(2, BATCH, SEQ_LEN))
FOLDER = Path("exported")
WEIGHTS = FOLDER / "model.safetensors"


def publish(family="llama", dtype=None, *changes):
    """Trains a little and exports. Gives the weights."""
    shape = {"model.family": family, "model.layers": 2, "model.kv_heads": 4, "model.dropout": 0}
    with Trainer(tiny(shape, {"model.init_std": 0.2, "train.steps": 2}, *changes)) as trainer:
        list(trainer)
        trainer.save()
        export("run", FOLDER, dtype)
        return {name: trainer.parameter(name) for name, *_ in trainer._run.held("weight")}


def pretrained(*changes):
    return Trainer(tiny(NO_MODEL, {"model.pretrained": str(FOLDER), "run.dir": "tuned"}, *changes))


def edit_config(**changes):
    settings = json.loads((FOLDER / "config.json").read_text()) | changes
    (FOLDER / "config.json").write_text(json.dumps(settings))


def rounded(values, dtype):
    if dtype != "bfloat16":
        return values.astype(dtype).astype("f4")
    bits = values.view("u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("f4")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_a_round_trip(family, dtype):
    weights = publish(family, dtype, {"model.tie_embeddings": dtype == "bfloat16"})
    model = Published(FOLDER)
    assert model.config["dtype"] == dtype
    with pretrained() as trainer:
        for name, values in weights.items():
            assert np.array_equal(trainer.parameter(name), rounded(values, dtype)), name
        trainer.save()
        assert trainer.step(TOKENS, TARGETS).loss == pytest.approx(model.loss(TOKENS, TARGETS))
    export("tuned@0", Path("again"), dtype)
    assert list(files("again").values()) == [(FOLDER / f.name).read_bytes() for f in files("again")]


def test_the_training_precision_is_the_default():
    publish("llama", None, {"run.precision": "bf16"})
    assert b'"BF16"' in WEIGHTS.read_bytes()


def test_weights_in_several_files():
    publish("qwen2")
    expected, tensors = Published(FOLDER).loss(TOKENS, TARGETS), read_safetensors(WEIGHTS)
    WEIGHTS.unlink()
    places = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        write_safetensors(FOLDER / file, {k: v for k, v in tensors.items() if places[k] == file})
    (FOLDER / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)
    (FOLDER / "model-1.safetensors").unlink()
    with pytest.raises(Refusal, match="model-1.safetensors"):
        pretrained()


def test_gpt2_as_it_is_published_with_bare_names_and_masks():
    publish("gpt2")
    expected, tensors = Published(FOLDER).loss(TOKENS, TARGETS), read_safetensors(WEIGHTS)
    bare = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    write_safetensors(WEIGHTS, bare | {"h.0.attn.bias": np.ones((1, 1, 16, 16))})
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, LLAMA3_SCALING])
def test_rotary_settings_as_transformers_4_and_5_write_them(scaling):
    publish("llama", None, {"model.rope_theta": 20, "model.rope_scaling": scaling})
    expected = Published(FOLDER).loss(TOKENS, TARGETS)
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)
    edit_config(rope_theta=None, rope_scaling=None, rope_parameters=scaling | {"rope_theta": 20})
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)


def test_an_original_length_beside_the_scaling_wins_as_in_transformers():
    publish("llama", None, {"model.rope_theta": 20, "model.rope_scaling": LLAMA3_SCALING})
    expected, key = Published(FOLDER).loss(TOKENS, TARGETS), "original_max_position_embeddings"
    edit_config(rope_scaling=LLAMA3_SCALING | {key: 8}, **{key: LLAMA3_SCALING[key]})
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)


def test_a_config_may_replace_a_scaling_that_is_not_implemented():
    publish()
    expected = Published(FOLDER).loss(TOKENS, TARGETS)
    edit_config(rope_scaling={"type": "dynamic", "factor": 2})
    plain = {"model.rope_scaling.rope_type": "default"}
    assert pretrained(plain).step(TOKENS, TARGETS).loss == pytest.approx(expected)


@pytest.mark.parametrize("window", [3, None])
def test_mistrals_window_is_the_one_in_its_config(window):
    publish("mistral", None, {"model.sliding_window": 7})
    edit_config(sliding_window=window)
    with pretrained() as trainer:
        expected = Published(FOLDER).loss(TOKENS, TARGETS)
        assert trainer.step(TOKENS, TARGETS).loss == pytest.approx(expected)
        trainer.save()
    export("tuned", Path("again"), None)
    assert Published("again").config["sliding_window"] == window


@pytest.mark.parametrize("seq_len", [SEQ_LEN // 2, 2 * SEQ_LEN])
def test_an_export_states_the_longest_sequence_that_it_was_trained_on(seq_len):
    publish()
    pretrained({"data.seq_len": seq_len}).save()
    export("tuned", Path("again"), None)
    assert Published("again").config["max_position_embeddings"] == max(seq_len, SEQ_LEN)


def test_a_setting_that_the_family_lacks_is_refused():
    with pytest.raises(Refusal, match="model.sliding_window is set, but llama has no such"):
        Trainer(tiny({"model.sliding_window": 4}))
    with pytest.raises(Refusal, match="model.rope_scaling is set, but gpt2 has no such"):
        Trainer(tiny({"model.family": "gpt2", "model.rope_scaling": LLAMA3_SCALING}))


def test_the_generation_settings_travel_with_the_model():
    publish()
    (FOLDER / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    pretrained().save()
    export("tuned", Path("again"), None)
    assert json.loads(Path("again/generation_config.json").read_text()) == {"eos_token_id": [3, 4]}


def test_model_config_takes_the_shape_and_not_the_weights():
    weights = publish()
    WEIGHTS.unlink()
    with pretrained({"model.pretrained": None, "model.config": str(FOLDER)}) as trainer:
        assert trainer.parameter("blocks.1.up.weight").shape == weights["blocks.1.up.weight"].shape
        assert (trainer.parameter("head.norm.weight") == 1).all()


def test_a_checkpoint_wins_over_the_pretrained_weights():
    publish()
    with pretrained() as trainer:
        trainer.step(TOKENS, TARGETS)
        trainer.save()
        tuned = trainer.parameter("embed.weight")
    assert np.array_equal(pretrained().parameter("embed.weight"), tuned)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "bert"}, "'bert' is not implemented"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "rope_scaling: .*'dynamic' is not impl"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_type None is not implemented"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling cannot be 'linear'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "missing .*'factor'"),
        ("llama", {"rope_scaling": LLAMA3_SCALING | {"factor": "8"}}, "factor is a positive"),
        ("llama", {"rope_scaling": LLAMA3_SCALING | {"low_freq_factor": 4}}, "has to be below"),
        ("llama", {"rope_parameters": {"type": "yarn", "factor": 2, "gain": 1}}, "'gain'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("mistral", {"sliding_window": 0}, "sliding_window cannot be 0"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen3", {"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"mlp_bias": "yes"}, "mlp_bias cannot be 'yes'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"is_causal": False}, "is_causal is False"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Own"}}, "auto_map names custom"),
        ("llama", {"hidden_size": "32"}, "hidden_size cannot be '32'"),
        ("llama", {"attention_dropout": 1.5}, "attention_dropout cannot be 1.5"),
        ("llama", {"rope_theta": 0}, "rope_theta cannot be 0"),
        ("llama", {"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.*matches no parameter"),
        ("llama", {"intermediate_size": 51}, r"is \[50, 32\], but the model needs \[51, 32\]"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ("gpt2", {"attn_pdrop": 0.3}, "choose one with model.dropout"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_model_that_would_come_out_differently_is_refused(family, change, message):
    publish(family)
    edit_config(**change)
    with pytest.raises(Refusal, match=message):
        pretrained()


def test_a_tied_head_may_be_stored_all_the_same():
    publish("llama", None, {"model.tie_embeddings": True})
    expected, tensors = Published(FOLDER).loss(TOKENS, TARGETS), read_safetensors(WEIGHTS)
    write_safetensors(WEIGHTS, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert pretrained().step(TOKENS, TARGETS).loss == pytest.approx(expected)


def test_a_tied_head_is_compared_to_its_last_value():
    publish("llama", None, {"model.tie_embeddings": True})
    tensors = read_safetensors(WEIGHTS)
    head = tensors["model.embed_tokens.weight"].copy()
    head[-1, -1] += 1
    write_safetensors(WEIGHTS, tensors | {"lm_head.weight": head})
    with pytest.raises(Refusal, match="lm_head.weight differs"):
        pretrained()


def grown_weights(names):
    with pretrained({"model.vocab": 3 * VOCAB, "parallel.tensor": 2}) as trainer:
        assert f"weights pretrained, from {FOLDER}\n" in trainer.summary or trainer.rank
        return [trainer.parameter(name) for name in names]


@pytest.mark.parametrize(
    ("family", "names"),
    [("llama", ["embed.weight", "head.out.weight"]), ("gpt2", ["embed.tokens.weight"])],
)
def test_a_larger_vocabulary_adds_rows_at_the_mean_of_the_others(family, names):
    weights = publish(family)
    for name, grown in zip(names, on_ranks(2, grown_weights, names)[0], strict=True):
        assert np.array_equal(grown[:VOCAB], weights[name])
        assert np.allclose(grown[VOCAB:], weights[name].mean(axis=0), atol=1e-6)
    with pytest.raises(Refusal, match="under LoRA their rows would never learn"):
        pretrained({"model.vocab": VOCAB + 1, "lora.rank": 2})
    with pytest.raises(Refusal, match=r"is \[101, 32\], but the model needs \[100, 32\]"):
        pretrained({"model.vocab": VOCAB - 1})


def test_a_model_may_lack_rows_for_tokens_that_only_the_settings_declare():
    words = write_tokenizer(Path("words"), last_id=VOCAB - 1)
    (words / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    Trainer(tiny({"data.tokenizer": "words"})).close()
    (words / "tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    with pytest.raises(Refusal, match="set model.vocab=102 to resize"):
        Trainer(tiny({"data.tokenizer": "words"}))


def test_a_damaged_folder_is_refused():
    publish()
    for damage, message in [
        (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-1]), "model.safetensors"),
        (lambda: WEIGHTS.write_text("version https://git-lfs.github.com/spec/v1\n"), "lfs pull"),
        (lambda: WEIGHTS.rename(FOLDER / "pytorch_model.bin"), "other formats are not read"),
        (lambda: (FOLDER / "config.json").write_text("{"), "config.json is not JSON"),
        ((FOLDER / "config.json").unlink, "cannot read .*config.json"),
    ]:
        damage()
        with pytest.raises(Refusal, match=message):
            pretrained()
    with pytest.raises(Refusal, match="model.pretrained: .*absent is not a folder"):
        pretrained({"model.pretrained": "./absent"})


def test_the_tokenizer_travels_with_the_model():
    words = write_tokenizer(Path("words"), named_end="</s>")
    publish("llama", None, {"data.tokenizer": "words"})
    assert (FOLDER / "tokenizer.json").read_bytes() == (words / "tokenizer.json").read_bytes()
    assert [Published(FOLDER).config[f"{end}_token_id"] for end in ("bos", "eos")] == [1, 2]
    pretrained({"data.tokenizer": "words"}).close()
    with pytest.raises(Refusal, match="data.tokenizer has the tokenizer bytes, but the model has"):
        pretrained({"data.tokenizer": "bytes"})


def test_an_export_replaces_all_of_an_earlier_one_and_no_other_model():
    write_tokenizer(Path("words"), named_end="</s>")
    publish("llama", None, {"data.tokenizer": "words"})
    (FOLDER / "README.md").write_text("ours")
    with Trainer(tiny(NO_MODEL, {"run.dir": "own"}), Sketched(SKETCHES["no layers"])) as trainer:
        trainer.save()
    assert "the weights alone" in export("own", FOLDER, None)
    assert {file.name for file in files(FOLDER)} == {"model.safetensors", "README.md"}
    assert read_safetensors(WEIGHTS).keys() == {"w.table", "w.head"}

    write_safetensors(WEIGHTS, {"theirs": np.ones(3)})
    before = files(FOLDER)
    with pytest.raises(Refusal, match="did not export"):
        export("run", FOLDER, None)
    assert files(FOLDER) == before


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(Refusal, match="GPT-2 has no model.kv_heads"):
        publish("gpt2", None, {"model.kv_heads": 2})
    assert not FOLDER.exists()
    for run in ("absent", "run@7"):
        with pytest.raises(Refusal, match=run.partition("@")[0]):
            export(run, FOLDER, None)
    Trainer(tiny({"run.dir": "other"})).save()
    with pytest.raises(Refusal, match="cannot make the folder"):
        export("other", Path("train.bin/out"), None)

"""An export's tokenizer, templates and stop tokens, and exporting beside a live run."""

import json
from pathlib import Path

import pytest

from harness import NO_MODEL, tiny
from published_tokenizers import BYTES, CASES, CHATML, PLAIN, write_files
from sennit import Error, Refusal, Trainer, saved
from sennit.cli import main
from sennit.data.tokenizer import load_tokenizer
from sennit.hf.export import export
from sennit.inference.sampling import Sampling

pytestmark = pytest.mark.usefixtures("workspace")

SMALL = {"model.vocab": None, "model.layers": 1, "data.tokenizer": "words"}
CHATS = {"data.format": "chat", "data.train": "chats.jsonl", "data.seq_len": 32}


def exported(*changes, name="out"):
    with Trainer(tiny({"run.dir": f"{name}-run"}, *changes)) as trainer:
        trainer.save()
    return export(f"{name}-run", Path(name), None)


def read(file):
    return json.loads(Path(file).read_text())


def write_chats():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}) + "\n")


@pytest.mark.parametrize("name", CASES)
def test_an_export_gives_the_ids_of_the_training(name):
    case = CASES[name]
    case.write("words")
    exported(SMALL, {"model.vocab": 300})
    assert read("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert load_tokenizer("out").encode(case.text) == case.ids


def test_an_export_names_the_end_token_that_the_settings_left_out():
    write_files("words", BYTES, {"model_max_length": 1024})
    exported(SMALL)
    settings = read("out/tokenizer_config.json")
    assert (settings["eos_token"], settings["model_max_length"]) == ("<|endoftext|>", 1024)


def test_bytes_are_exported_as_a_tokenizer_too():
    exported(SMALL, {"data.tokenizer": "bytes"})
    ours, theirs, text = load_tokenizer("bytes"), load_tokenizer("out"), "a <end>\n\0\xad\xa0é😀"
    assert (theirs.encode(text), theirs.eos_id) == (ours.encode(text), ours.eos_id)
    exported(NO_MODEL, {"model.pretrained": "out", "data.tokenizer": "bytes"}, name="again")


def test_qwen2_with_another_tokenizer_is_warned_of():
    write_files("words", BYTES, PLAIN)
    assert "load it with PreTrainedTokenizerFast" in exported(SMALL, {"model.family": "qwen2"})
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    split["pattern"] = {"Regex": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"}
    steps = {"type": "Sequence", "pretokenizers": [split, BYTES["pre_tokenizer"]]}
    write_files("words", BYTES | {"pre_tokenizer": steps}, PLAIN)
    assert "warning" not in exported(SMALL, {"model.family": "qwen2"}, name="own")


def test_named_templates_travel_with_the_model():
    templates = {"chat_template.jinja": CHATML, "additional_chat_templates/tool_use.jinja": "tools"}
    write_files("words", BYTES, PLAIN | {"chat_template": "overridden"}, templates)
    exported(SMALL)
    assert {name: Path("out", name).read_text() for name in templates} == templates
    assert "chat_template" not in read("out/tokenizer_config.json")

    Path("out-run").rename("earlier")
    exported(SMALL, {"data.tokenizer": "bytes"})
    assert not list(Path("out").rglob("*.jinja"))


def test_a_templates_name_never_chooses_a_path():
    listed = [{"name": name, "template": CHATML} for name in ("default", "../../harm")]
    write_files("words", BYTES, PLAIN | {"chat_template": listed})
    exported(SMALL)
    assert read("out/tokenizer_config.json")["chat_template"] == listed
    assert not list(Path().rglob("*.jinja"))


@pytest.mark.parametrize("named_end", ["<|endoftext|>", "<|im_end|>"])
def test_a_base_model_that_is_tuned_on_chats_stops_at_the_end_of_its_turn(named_end, monkeypatch):
    write_files("words", BYTES, PLAIN | {"eos_token": "<|endoftext|>"})
    exported(SMALL, name="base")
    Path("base/generation_config.json").write_text('{"eos_token_id": 256, "top_k": 5}')
    write_files("words", BYTES, PLAIN | {"eos_token": named_end, "chat_template": CHATML})
    write_chats()
    exported(NO_MODEL, CHATS, {"model.pretrained": "base", "data.tokenizer": "words"})
    assert read("out/config.json")["eos_token_id"] == [256, 258]
    assert read("out/generation_config.json") == {"eos_token_id": [256, 258], "top_k": 5}

    drawn = iter([98, 258, 98])
    monkeypatch.setattr(Sampling, "draw", lambda *_: next(drawn))
    assert main(["generate", "out-run", "--prompt", "a"]) == 0
    assert list(drawn) == [98]


def test_an_end_of_turn_that_is_added_but_not_special_stops_generation(capsys):
    added = [each | {"special": each["id"] == 256} for each in BYTES["added_tokens"]]
    write_files("words", BYTES | {"added_tokens": added}, PLAIN | {"chat_template": CHATML})
    write_chats()
    exported(SMALL, CHATS)
    assert read("out/config.json")["eos_token_id"] == [256, 258]
    assert "will not stop" not in capsys.readouterr().err


def test_an_end_of_turn_that_is_no_token_is_warned_of(capsys):
    write_files("words", BYTES, PLAIN | {"chat_template": CHATML.replace("<|im_end|>", "#")})
    write_chats()
    exported(SMALL, CHATS)
    assert "ends an answer with '#\\n', which has no special" in capsys.readouterr().err


def test_an_eos_token_that_is_encoded_as_text_is_warned_of_with_a_remedy_that_works(capsys):
    exported(SMALL, {"data.tokenizer": "bytes"}, name="base")
    write_chats()
    template = "{% for m in messages %}{{ m.content }}END{% endfor %}"
    tuned = NO_MODEL | CHATS | {"model.pretrained": "base"}
    exported(tuned, {"data.chat_template": template.replace("END", "{{ eos_token }}")})
    warning = capsys.readouterr().err
    assert "'<end>', but the tokenizer encodes its eos_token" in warning
    assert "with a new token, such as <|eot|>, that you list in data.add_tokens" in warning

    tuned |= {"data.chat_template": template.replace("END", "<|eot|>")}
    exported(tuned, {"data.add_tokens": ["<|eot|>"]}, name="fixed")
    assert "will not stop" not in capsys.readouterr().err
    assert read("fixed/config.json")["eos_token_id"] == [256, 257]


LIVE = SMALL | {"data.tokenizer": "bytes", "checkpoint.every": 1, "checkpoint.keep": 1}


def go_on(monkeypatch, trainer, times):
    """Each of the first `times` that a checkpoint is opened, the run then replaces it."""
    steps, open_checkpoint = iter(trainer), saved.open_checkpoint

    def open_and_go_on(run):
        checkpoint = open_checkpoint(run)
        if trainer.steps_done <= times:
            next(steps)
            trainer.save()
        return checkpoint

    next(steps)
    trainer.save()
    monkeypatch.setattr(saved, "open_checkpoint", open_and_go_on)


@pytest.mark.parametrize("words", [("export", "-o", "out"), ("generate", "--prompt", "a")])
def test_a_step_that_has_just_gone_gives_way_to_the_newer(words, monkeypatch, capsys):
    with Trainer(tiny(LIVE)) as trainer:
        go_on(monkeypatch, trainer, times=2)
        assert main([words[0], "run", *words[1:]]) == 0
    beside = capsys.readouterr().out
    monkeypatch.setattr(saved, "open_checkpoint", saved.Checkpoint)
    assert main([words[0], "run@3", *words[1:]]) == 0
    assert capsys.readouterr().out == beside


def test_a_step_that_was_named_never_gives_way(monkeypatch):
    with Trainer(tiny(LIVE)) as trainer:
        go_on(monkeypatch, trainer, times=1)
        with pytest.raises(Refusal, match="holds no checkpoint of step 1"):
            export("run@1", Path("out"), None)


def test_a_run_that_outruns_its_reader_is_named(monkeypatch):
    monkeypatch.setattr(saved, "_MOST_TRIES", 2)
    with Trainer(tiny(LIVE)) as trainer:
        go_on(monkeypatch, trainer, times=2)
        with pytest.raises(Error, match="removed 2 steps in a row .* checkpoint.keep"):
            export("run", Path("out"), None)

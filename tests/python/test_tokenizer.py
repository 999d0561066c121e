import json
import subprocess
import sys

import huggingface_hub
import pytest

from sennit._core import Refusal
from sennit.data.token_files import tokenizer_of_data
from sennit.data.tokenizer import load_tokenizer, tokenizer_from_files


def write_tokenizer(folder, *, end="</s>", named_end=None, last_id=5):
    """A tokenizer of whole words that begins documents with <s>, and asks to cut them short."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    words = {"?": 0, "<s>": 1, end: 2, "to": 3, "be": 4}
    words |= {f"w{i}": i for i in range(5, last_id + 1)}
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [
            {"id": words[token], "content": token, "special": True, **flags}
            for token in ("<s>", end)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "?"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    if named_end:
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": named_end}))
    return folder


def test_bytes_are_their_own_tokens():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.name, tokenizer.vocab_size, tokenizer.eos_id) == ("bytes", 257, 256)
    assert tokenizer.encode("aé") == [97, 195, 169]
    assert tokenizer.decode([97, 256, 195, 169, 300, 195]) == "aé\ufffd\ufffd"
    assert tokenizer.files() == {}
    assert tokenizer_from_files("bytes", {}).encode("a") == [97]


def test_bytes_need_no_tokenizer_library():
    program = (
        "import sys; from sennit.data.tokenizer import load_tokenizer; load_tokenizer('bytes');"
        "assert not {'tokenizers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["words", "words/tokenizer.json"])
def test_a_tokenizer_loads_from_a_folder_or_a_file_and_from_its_own_files(
    tmp_path, monkeypatch, name
):
    write_tokenizer(tmp_path / "words", end="<stop>", named_end={"content": "<stop>"})
    monkeypatch.chdir(tmp_path)
    loaded = load_tokenizer(name)
    assert set(loaded.files()) == {"tokenizer.json", "tokenizer_config.json"}
    for tokenizer in (loaded, tokenizer_from_files(loaded.name, loaded.files())):
        assert tokenizer.name == str(tmp_path / name)
        assert (tokenizer.vocab_size, tokenizer.eos_id) == (6, 2)
        assert tokenizer.encode("to be or to be") == [1, 3, 4, 0, 3, 4]
        assert tokenizer.decode([1, 3, 4, 2]) == "to be"


@pytest.mark.parametrize(
    ("end", "named_end", "eos_id"), [("</s>", None, 2), ("</s>", "be", 4), ("<stop>", None, None)]
)
def test_the_end_token_is_the_named_one_or_else_a_usual_one(tmp_path, end, named_end, eos_id):
    write_tokenizer(tmp_path, end=end, named_end=named_end)
    assert load_tokenizer(str(tmp_path)).eos_id == eos_id


def test_other_names_come_from_the_hub(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        assert "tokenizer.json" in allow_patterns
        if name != "some/words":
            raise OSError("404 Not Found\nand much more")
        return str(write_tokenizer(tmp_path))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    tokenizer = load_tokenizer("some/words")
    assert (tokenizer.name, tokenizer.encode("be")) == ("some/words", [1, 4])
    with pytest.raises(Refusal, match=r"'some/other'.*404 Not Found$"):
        load_tokenizer("some/other")


def test_what_is_not_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(Refusal, match="has no tokenizer.json"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "spm.model").write_bytes(b"\n\xff\x00")
    with pytest.raises(Refusal, match="spm.model is not a valid tokenizer.json"):
        load_tokenizer(str(tmp_path / "spm.model"))
    (write_tokenizer(tmp_path) / "tokenizer_config.json").write_text("[]")
    with pytest.raises(Refusal, match="damaged tokenizer_config.json"):
        load_tokenizer(str(tmp_path))


def test_data_names_its_tokenizer_only_in_our_own_description(tmp_path):
    prefix, description = str(tmp_path / "v1.5"), tmp_path / "v1.5.json"
    assert tokenizer_of_data(prefix) is None
    description.write_text('{"text": "a"}\n{"text": "b"}\n')
    assert tokenizer_of_data(prefix) is None
    description.write_text('{"format": "sennit-tokens", "version": 1, "tokenizer": "a/b"}')
    assert {tokenizer_of_data(prefix + suffix) for suffix in ("", ".bin", ".idx")} == {"a/b"}
    description.write_text('{"format": "sennit-tokens", "version": 2, "tokenizer": "a/b"}')
    with pytest.raises(Refusal, match="version 2"):
        tokenizer_of_data(prefix)
    description.write_text('{"format": "sennit-tokens", "vers')
    with pytest.raises(Refusal, match="damaged"):
        tokenizer_of_data(prefix)

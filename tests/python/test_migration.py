"""docs/migration.md names only keys and values that a config takes."""

import json
import re

from harness import ROOT, tiny
from sennit import load_config

PAGE = (ROOT / "docs" / "migration.md").read_text()
SECTIONS = json.loads(tiny()._core.to_json())
NAMED = sorted(set(re.findall(r"`([a-z]+)\.([a-z_]+)(?:: ([a-z0-9]+))?`", PAGE)))
FILES = ("json", "jsonl")


def test_each_key_exists():
    keys = {(section, key) for section, key, _ in NAMED if key not in FILES}
    assert len(keys) > 60
    assert [each for each in keys if each[1] not in SECTIONS.get(each[0], ())] == []


def test_each_value_is_taken():
    needed = {"checkpoint.load": "elsewhere", "parallel.pipeline": 2, "parallel.virtual_stages": 2}
    needed |= {"parallel.schedule": "interleaved"}
    settings = [(f"{section}.{key}", value) for section, key, value in NAMED if value]
    assert len(settings) > 10
    for key, word in settings:
        value = json.loads(word) if word.isdecimal() or word in ("true", "false") else word
        decay = {"optimizer.decay_steps": 2} if value == "wsd" else {}
        assert tiny(needed, decay, {key: value})[key] == value


def test_the_config_for_trl_loads(tmp_path):
    file = tmp_path / "trl.yaml"
    file.write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    config = load_config(str(file))
    assert (config["optimizer.lr"], config["lora.rank"]) == (2e-5, 16)

"""The reference in docs/configuration.md is the schema's. Running this file rewrites it."""

import json
import re
from pathlib import Path

from sennit._core import config_reference, load_config

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARKER = "<!-- Generated from csrc/config/schema.cpp by `make reference`. -->\n\n"


def current_page():
    return PAGE.read_text().partition(MARKER)[0] + MARKER + config_reference()


def test_the_reference_is_current():
    assert PAGE.read_text() == current_page(), "run `make reference`"


def test_the_guides_example_loads(tmp_path):
    example = tmp_path / "small.yaml"
    example.write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    config = json.loads(load_config(str(example), ["train.tokens=1e9"]).to_json())
    assert config["run"]["dir"] == "runs/small"
    assert (config["train"]["steps"], config["train"]["tokens"]) == (None, 10**9)


if __name__ == "__main__":
    PAGE.write_text(current_page())

"""From `model.family` to a family."""

import importlib.util
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from sennit import nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.models import deepseek, gemma, gpt2, gpt_oss, llama, moe, olmo2, qwen3_5, smollm3
from sennit.models.family import Family
from sennit.models.shape import EXPERT_KEYS
from sennit.nn.module import named

FAMILIES: dict[str, Family] = {
    name: family
    for module in (deepseek, gemma, gpt2, gpt_oss, llama, moe, olmo2, qwen3_5, smollm3)
    for name, family in module.FAMILIES.items()
}


def model_types(name: str) -> tuple[str, ...]:
    return FAMILIES[name].model_types or (name,)


def check_keys(name: str, family: Family, given: Collection[str], known: Collection[str]) -> None:
    """`given` is the shape keys of the config, and `known` those from any source."""
    for key in family.lacks:
        if key not in given:
            continue
        remedy = "remove it"
        if key in EXPERT_KEYS:
            remedy += ", or take one of " + ", ".join(n for n, f in FAMILIES.items() if f.needs)
        elif key == "ffn":
            remedy = "its experts' width is model.expert_ffn"
        raise Refusal(f"model.{key} is set, but {name} has no such setting; {remedy}")
    if missing := [f"model.{key}" for key in family.needs if key not in known]:
        raise Refusal(f"{name} needs {' and '.join(missing)}")


def unused_keys(config: Config, model: nn.Model, known: Collection[str]) -> Iterator[str]:
    """Warnings of what the config sets, and a built-in model with these layers has no use for.

    `known` is the shape keys from any source. These are not errors, since a config that lowers
    `model.layers` for a trial is still sound.
    """
    last = len(model.blocks) - 1
    if beyond := [n for n in config["model.args"].get("mlp_only_layers", ()) if n > last]:
        yield f"mlp_only_layers has {beyond}, which has no effect, since the layers are 0 to {last}"
    # Without an expert_ffn, the experts take their width from ffn.
    is_all_sparse = all(isinstance(block, moe.MixtureBlock) for block in model.blocks)
    if config["model.ffn"] and "expert_ffn" in known and is_all_sparse:
        yield "model.ffn has no effect, since no layer is dense; experts take model.expert_ffn"
    if "experts" in known and not named(model, nn.Router):
        yield "no layer has experts, since first_k_dense_replace is not below model.layers"


def find_family(name: str) -> Family:
    """`name` is built in, or is FILE.py:CLASS, which runs that file."""
    if name in FAMILIES:
        return FAMILIES[name]
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        known = ", ".join(FAMILIES)
        raise Refusal(f"model.family is '{name}', which is none of {known}, nor FILE.py:CLASS")
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(f"_sennit_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Refusal(f"model.family names the file {file}, which does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # it may import its neighbours, as a script may
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    if not callable(getattr(module, class_name, None)):
        raise Refusal(f"model.family names the class '{class_name}', which {file} does not define")
    return Family(model=getattr(module, class_name))

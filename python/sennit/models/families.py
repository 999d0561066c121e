"""From `model.family` to a model."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sennit import nn
from sennit._core import Refusal
from sennit.models.gpt2 import GPT2
from sennit.models.llama import Llama, Qwen2, Qwen3
from sennit.models.shape import Shape


@dataclass(frozen=True)
class Family:
    model_class: Callable[..., nn.Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gated: bool = True
    lacks: tuple[str, ...] = ()
    """The shape keys that mean nothing to it."""

    def build(self, shape: Shape, args: Mapping[str, Any]) -> nn.Model:
        signature = inspect.signature(self.model_class)
        try:
            signature.bind(shape, **args)
        except TypeError as error:
            raise Refusal(f"the model cannot take a shape and model.args: {error}") from None
        return self.model_class(shape, **args)


FAMILIES = {
    "gpt2": Family(
        GPT2,
        {"tie_embeddings": True, "dropout": 0.1},
        gated=False,
        lacks=("rope_theta", "rope_scaling", "sliding_window"),
    ),
    "llama": Family(Llama, lacks=("sliding_window",)),
    "mistral": Family(Llama, {"sliding_window": 4096}),
    "qwen2": Family(Qwen2, {"norm_eps": 1e-6, "rope_theta": 1e6}, lacks=("sliding_window",)),
    "qwen3": Family(Qwen3, {"norm_eps": 1e-6, "rope_theta": 1e6}, lacks=("sliding_window",)),
}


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
    return Family(getattr(module, class_name))

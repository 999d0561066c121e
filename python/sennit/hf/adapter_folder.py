"""A PEFT adapter's folder, as the start of a run."""

import re
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from sennit._core import SHAPE_LIMITS, Refusal
from sennit.files import read_json
from sennit.hf.folder import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, find_folder
from sennit.hf.names import Bounds, Floats, Joined, bands, counterparts
from sennit.hf.pretrained import PretrainedWeights, bare
from sennit.hf.tensors import StoredTensor, tensors_in

_A, _B, _MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
_EMBEDDINGS, _HEAD = ("embed_tokens.weight", "wte.weight"), "lm_head.weight"
# Each of these changes what an adapter computes, unless it is empty or false.
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "layer_replication", "lora_bias", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora", "arrow_config"),
)
# These change the base's weights too, as they make the adapter.
_SPLITTING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class AdapterFolder:
    def __init__(self, name: str) -> None:
        self.folder = find_folder(name, "lora.adapter", False)
        self.settings = _checked(read_json(self.folder / ADAPTER_SETTINGS), name)
        if not (self.folder / ADAPTER_WEIGHTS).exists():
            raise Refusal(f"{name} has no {ADAPTER_WEIGHTS}; weights in other formats are not read")
        self._factors: dict[str, StoredTensor] = {}
        self._whole: dict[str, StoredTensor] = {}
        for key, tensor in tensors_in(self.folder / ADAPTER_WEIGHTS).items():
            short = bare(key.removeprefix("base_model.")).replace(".modules_to_save.", ".")
            tensor.require_floats(self.folder)
            if ".original_module." not in short:  # which is the base's
                (self._factors if ".lora_" in short else self._whole)[short] = tensor
        if not self.targets:
            raise Refusal(f"{self.folder / ADAPTER_WEIGHTS} has no LoRA factors of linear layers")

    @property
    def lora_keys(self) -> dict[str, Any]:
        """As the config's `lora` section would have them."""
        rank, alpha = self.settings["r"], self.settings["lora_alpha"]
        return {
            "rank": rank,
            "alpha": alpha * rank**0.5 if self.settings.get("use_rslora") else alpha,
            "dropout": self.settings["lora_dropout"],
            "dora": bool(self.settings.get("use_dora")),
            "targets": self.targets,
            "modules_to_save": list({_any_expert(n).rpartition(".")[0]: None for n in self._whole}),
        }

    @property
    def targets(self) -> list[str]:
        return list(
            {_any_expert(n.removesuffix(_A)): None for n in self._factors if n.endswith(_A)}
        )

    def shape_keys(self, is_tied: bool) -> dict[str, Any]:
        """It may have more tokens than its base. And PEFT unties what it trains."""
        by_token = [self._whole[name] for name in (*_EMBEDDINGS, _HEAD) if name in self._whole]
        if not by_token:
            return {}
        stays_tied = (
            _are_equal(*by_token) if by_token[1:] else self.settings.get("ensure_weight_tying")
        )
        return {"vocab": by_token[0].dims[0], "tie_embeddings": is_tied and bool(stays_tied)}


class AdapterWeights:
    """An adapter's values, by the names of a model that has these `shapes`."""

    def __init__(
        self,
        adapter: AdapterFolder,
        family: str,
        shapes: Mapping[str, Sequence[int]],
        experts: int,
        base: PretrainedWeights,
    ) -> None:
        self._folder, self._shapes, self._base = adapter.folder, shapes, base
        self._left, self._rank = dict(adapter._factors), adapter.settings["r"]
        self._values: dict[str, Floats] = {}
        own = {name: dims for name, dims in shapes.items() if ".lora_" not in name}
        for name, tensor in counterparts(family, own, experts).items():
            module = bare(name).removesuffix(".weight")
            if module + _A in self._left and isinstance(tensor, Joined):
                self._take_factors(module, tensor)
        unused = [tensor.name for tensor in self._left.values()]

        self._whole, whole = None, dict(adapter._whole)
        if "head.out.weight" not in shapes and _HEAD in whole:  # it is the embedding
            head = whole.pop(_HEAD)
            if not whole.keys() & _EMBEDDINGS:
                whole[_EMBEDDINGS[0]] = head
        if whole:
            vocab = adapter.shape_keys(False).get("vocab", SHAPE_LIMITS["vocab"])
            sizes = {"experts": experts, "vocab": vocab}
            self._whole = PretrainedWeights(
                self._folder, {}, family, own, **sizes, is_exact=False, tensors=whole
            )
            unused += self._whole.unused
        if unused:
            raise Refusal(f"{self._folder} has {unused[0]}, which matches no parameter")

    def _take(self, name: str, dims: list[int]) -> Floats:
        if (tensor := self._left.pop(name, None)) is None:
            raise Refusal(f"{self._folder} has no tensor {name}, which the adapter needs")
        if tensor.dims != dims:
            raise Refusal(
                f"{self._folder}: {tensor.name} is {tensor.dims}, but the model needs {dims}; is "
                "model.pretrained the model that it was made for?"
            )
        return tensor.read((0, dims[0] if dims[1:] else 1), (0, dims[-1]))

    def _take_factors(self, module: str, tensor: Joined) -> None:
        layers = [part.removesuffix(".weight") for part in tensor.parts]
        if any(f"{layer}.lora_b" not in self._shapes for layer in layers):
            raise Refusal(f"{self._folder} adapts {module}, which lora.targets leaves out")
        heights = [dims[0] for dims in tensor.parts.values()]
        inputs = next(iter(tensor.parts.values()))[1]
        a = self._take(module + _A, [self._rank, inputs])
        b = self._take(module + _B, [sum(heights), self._rank])
        a_name = next(name for x in layers if (name := f"{x}.lora_a") in self._shapes)
        place = self._array(a_name)[tensor.expert * self._rank :][: self._rank]
        if place.any() and not np.array_equal(place, a):
            raise Refusal(
                f"{self._folder}: {module} has a lora_A of its own, but here an expert's gate and "
                "up matrices share one; merge the adapter into its model with PEFT instead"
            )
        place[:] = a
        cuts = np.cumsum(heights)[:-1]
        for layer, rows in zip(layers, np.split(b, cuts), strict=True):
            self._array(f"{layer}.lora_b")[tensor.first_row :][: len(rows)] = rows
        if f"{layers[0]}.lora_magnitude" not in self._shapes:
            return
        lengths = np.split(self._take(module + _MAGNITUDE, [sum(heights)])[0], cuts)
        for layer, own in zip(layers, lengths, strict=True):
            frozen = self._base.read(f"{layer}.weight", (0, len(own)), (0, inputs))
            self._array(f"{layer}.lora_magnitude")[0] = own - np.linalg.norm(frozen, axis=1)

    def _array(self, name: str) -> Floats:
        if name not in self._values:
            self._values[name] = np.atleast_2d(np.zeros(self._shapes[name], np.float32))
        return self._values[name]

    def __contains__(self, name: str) -> bool:
        return name in self._values or (self._whole is not None and name in self._whole)

    def read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        if name in self._values:
            return self._values[name][slice(*rows), slice(*cols)]
        assert self._whole is not None
        return self._whole.read(name, rows, cols)


def _checked(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """With PEFT's defaults."""
    where = f"{name}'s {ADAPTER_SETTINGS}"
    settings = {"r": 8, "lora_alpha": 8, "lora_dropout": 0} | settings
    if (kind := settings.get("peft_type")) != "LORA":
        raise Refusal(f"{where} has the peft_type {kind!r}, and only LORA is implemented")
    for key, kinds, least, most in [
        ("r", (int,), 1, 1 << 16),
        ("lora_alpha", (int, float), 1e-30, inf),
        ("lora_dropout", (int, float), 0, 1),
    ]:
        if type(settings[key]) not in kinds or not least <= settings[key] < most:
            raise Refusal(f"{where}: {key} cannot be {settings[key]!r}")
    unsupported = [key for key in _UNSUPPORTED if settings.get(key)]
    unsupported += ["bias"] * (settings.get("bias", "none") != "none")
    if str(settings.get("init_lora_weights")).lower().startswith(_SPLITTING_STARTS):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise Refusal(
            f"{where} has {unsupported[0]} = {settings[unsupported[0]]!r:.100}, which is not "
            "implemented; merge the adapter into its model with PEFT instead"
        )
    return settings


def _any_expert(name: str) -> str:
    """As `their_modules` spells it."""
    return re.sub(r"(?<=\.experts\.)\d+(?=\.)", "N", name)


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    if a.dims != b.dims or len(a.dims) != 2:
        return False
    boxes = ((band, (0, a.dims[1])) for band in bands(*a.dims))
    return all(np.array_equal(a.read(*box), b.read(*box)) for box in boxes)

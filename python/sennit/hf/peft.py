"""A checkpoint's adapters: merged into its weights, or as PEFT keeps them."""

from functools import cache, partial
from typing import Any

import numpy as np

from sennit._core import Checkpoint, Refusal
from sennit.description import Description
from sennit.hf.base_weights import open_base
from sennit.hf.hub import name_and_revision
from sennit.hf.names import Bounds, Counterpart, Floats, Joined, counterparts, their_module
from sennit.hf.pretrained import BY_TOKEN


class SavedWeights:
    """A checkpoint's model as it computes: where a weight has an adapter, their sum."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        described: Description,
        ema: bool = False,
        base: str | None = None,
    ) -> None:
        """`base` is where the model is now, whose weights the checkpoint may only name."""
        self._checkpoint, self._saved, self._ema = checkpoint, checkpoint.shapes, ema
        self._open_base = cache(partial(open_base, checkpoint, described, base))
        self._family, self._lora = described.named_as, described.lora
        self._is_tied = described.shape is not None and described.shape.tie_embeddings
        ends = (".lora_a", ".lora_b", ".lora_magnitude") if self._lora else ()
        self.shapes = {name: dims for name, dims in self._saved.items() if not name.endswith(ends)}
        biases = checkpoint.router_biases.items()
        self._biases = {f"{name}.bias": np.array([bias], np.float32) for name, bias in biases}
        self.shapes |= {name: [bias.size] for name, bias in self._biases.items()}
        experts = described.shape.experts if described.shape else 0
        self.counterparts = counterparts(described.exported_as or "", self.shapes, experts)
        # Layers that are one to Hugging Face share an `a`, which any one of them has saved.
        layers = [n.removesuffix(".lora_a") for n in self._saved if n.endswith(ends[:1])]
        self._a_of = {their_module(self._family, layer): f"{layer}.lora_a" for layer in layers}

    def _read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        if self._checkpoint.has_weight(name):
            return self._checkpoint.read(name, rows, cols, self._ema)
        return self._open_base().read(name, rows, cols)

    def read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        if name in self._biases:
            return self._biases[name][slice(*rows), slice(*cols)]
        layer = name.removesuffix(".weight")
        if self._lora is None or f"{layer}.lora_b" not in self._saved:
            return self._read(name, rows, cols)
        if not self._lora.dora:
            return self._updated(name, rows, cols)
        whole = self._updated(name, rows, (0, self._saved[name][1]))
        lengths = np.maximum(np.linalg.norm(whole, axis=1), np.finfo(np.float32).tiny)
        scaled: Floats = whole[:, slice(*cols)] * (self._magnitudes(name, rows) / lengths)[:, None]
        return scaled

    def _magnitudes(self, name: str, rows: Bounds) -> Floats:
        """DoRA's length of each row. What is trained is its change from the frozen row's."""
        lengths: Floats = np.linalg.norm(self._read(name, rows, (0, self._saved[name][1])), axis=1)
        if (change := name.removesuffix("weight") + "lora_magnitude") in self._saved:
            lengths += self._read(change, (0, 1), rows)[0]
        return lengths

    def _updated(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        assert self._lora is not None
        values, layer = self._read(name, rows, cols), name.removesuffix(".weight")
        rank, a_name = self._lora.rank, self._a_of[their_module(self._family, layer)]
        # A dense weight is as the stack of one expert.
        height = self._saved[name][0] // (self._saved[a_name][0] // rank)
        for expert in range(rows[0] // height, -(-rows[1] // height)):
            begin, end = max(rows[0], expert * height), min(rows[1], (expert + 1) * height)
            a = self._read(a_name, (expert * rank, (expert + 1) * rank), cols)
            b = self._read(f"{layer}.lora_b", (begin, end), (0, rank))
            values[begin - rows[0] : end - rows[0]] += self._lora.scale * b @ a
        return values

    def adapter_tensors(self) -> dict[str, Floats]:
        """By PEFT's names. They are small enough to be whole."""
        assert self._lora is not None
        tensors, rank = {}, self._lora.rank
        for module, (a_name, weight) in self._adapted().items():
            rows = (weight.expert * rank, (weight.expert + 1) * rank)
            a = self._read(a_name, rows, (0, self._saved[a_name][1]))
            b = [self._b_of(weight, part, rank) for part in weight.parts]
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = np.vstack(b)
            if self._lora.dora:
                lengths = [
                    self._magnitudes(part, (0, dims[0])) for part, dims in weight.parts.items()
                ]
                tensors[f"base_model.model.{module}.lora_magnitude_vector"] = np.hstack(lengths)
        return tensors

    def whole_tensors(self) -> dict[str, Counterpart]:
        """Those of `lora.modules_to_save`, by their names. PEFT has a tied head apart."""
        assert self._lora is not None
        trained = set(self._lora.modules_to_save)
        found = {
            name: each for name, each in self.counterparts.items() if trained & set(each.parts)
        }
        if both := [name for name in found if name.removesuffix(".weight") in self._adapted()]:
            raise Refusal(f"PEFT cannot both adapt {both[0]} and replace it; leave out --adapter")
        tied = [
            each for each in found.values() if self._is_tied and set(BY_TOKEN) & set(each.parts)
        ]
        return found | ({"lm_head.weight": tied[0]} if tied else {})

    def _adapted(self) -> dict[str, tuple[str, Joined]]:
        """Their modules that have an adapter, each with our name for its `a`, and its weight."""
        found = {}
        for name, tensor in self.counterparts.items():
            layer, _, leaf = next(iter(tensor.parts)).rpartition(".")
            if leaf == "weight" and (a_name := self._a_of.get(their_module(self._family, layer))):
                if not isinstance(tensor, Joined):
                    raise Refusal(
                        f"PEFT has no adapter for each expert of {name}; export without --adapter, "
                        "or leave the experts out of lora.targets"
                    )
                found[name.removesuffix(".weight")] = a_name, tensor
        return found

    def adapter_settings(self) -> dict[str, Any]:
        """An adapter_config.json."""
        assert self._lora is not None
        # Servers expect short names, which will do unless they would take in other modules too.
        adapted = self._adapted()
        short = sorted({module.rpartition(".")[2] for module in adapted})
        weights = tuple(f".{end}.weight" for end in short)
        reached = [name for name in self.counterparts if name.endswith(weights)]
        base, revision = name_and_revision(self._lora.base) if self._lora.base else (None, None)
        whole = sorted({name.rpartition(".")[0] for name in self.whole_tensors()})
        options = {"use_dora": self._lora.dora, "modules_to_save": whole}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self._lora.rank,
            "lora_alpha": int(self._lora.alpha) if self._lora.alpha % 1 == 0 else self._lora.alpha,
            "lora_dropout": self._lora.dropout,
            "target_modules": short if len(reached) == len(adapted) else sorted(adapted),
            "fan_in_fan_out": self._family == "gpt2",
            "bias": "none",
            "inference_mode": True,
        } | {key: value for key, value in options.items() if value}

    def _b_of(self, weight: Joined, part: str, rank: int) -> Floats:
        name, height = part.removesuffix("weight") + "lora_b", weight.parts[part][0]
        if name not in self._saved:
            return np.zeros((height, rank), np.float32)
        return self._read(name, (weight.first_row, weight.first_row + height), (0, rank))

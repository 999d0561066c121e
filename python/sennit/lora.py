"""LoRA: which layers of a model are adapted, and how."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from sennit import nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.hf.names import their_module
from sennit.nn.adapter import Adapter


@dataclass(frozen=True)
class Lora:
    """The config's `lora` section, with every default filled in."""

    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    base: str | None
    """The `model.pretrained` that is adapted, if the weights are still those."""

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        rank, targets = config["lora.rank"], config["lora.targets"]
        if rank is None:
            return None
        if targets == []:
            raise Refusal("lora.targets is empty; leave it out to adapt every linear layer")
        alpha, dropout = config["lora.alpha"] or rank, config["lora.dropout"] or 0
        base = None if config["checkpoint.load_only"] else config["model.pretrained"]
        return cls(rank, float(alpha), float(dropout), targets or ["*"], base)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapters(self, model: nn.Model, family: str) -> dict[str, Adapter]:
        """By layer. Layers that are one to Hugging Face, as GPT-2's q, k and v, share their `a`."""
        weights = {
            name.removesuffix(".weight"): parameter
            for name, parameter in model.parameters().items()
            if fnmatchcase(name, "blocks.*.weight") and len(parameter.shape) == 2
        }
        theirs = {layer: their_module(family, layer) for layer in weights}

        def fits(layer: str, target: str) -> bool:
            return any(fnmatchcase(f".{name}", f"*.{target}") for name in (layer, theirs[layer]))

        for target in self.targets:
            if not any(fits(layer, target) for layer in weights):
                ends = {name.rpartition(".")[2]: None for name in (*weights, *theirs.values())}
                raise Refusal(
                    f"lora.targets: '{target}' matches no linear layer of the blocks; they have "
                    f"{', '.join(ends) or 'none'}"
                )
        adapters: dict[str, Adapter] = {}
        inputs: dict[str, nn.Parameter] = {}
        for layer, weight in weights.items():
            if any(fits(layer, target) for target in self.targets):
                adapter = adapters[layer] = Adapter(weight, self.rank, self.scale, self.dropout)
                adapter.a = inputs.setdefault(theirs[layer], adapter.a)
        return adapters

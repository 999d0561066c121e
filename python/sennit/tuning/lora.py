"""LoRA: which layers of a model are adapted, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Self

from sennit import nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.hf.names import their_modules
from sennit.nn.adapter import Adaptation, Adapter, DecomposedAdapter
from sennit.nn.module import by_every_name, named


@dataclass(frozen=True)
class Lora:
    """The config's `lora` section, with every default filled in."""

    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    base: str | None
    """The `model.pretrained` that is adapted, if the weights are still those."""
    dora: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    """Patterns, which `resolved` turns into the names of parameters."""

    @classmethod
    def from_config(cls, config: Config, adapter: Mapping[str, Any], keeps_base: bool) -> Self:
        """`adapter` is the keys of `lora.adapter`. `keeps_base` says whether a checkpoint that the
        run begins from still has the weights of `model.pretrained`."""
        for key in ("rank", "alpha", "dora"):
            if adapter and config[f"lora.{key}"] and config[f"lora.{key}"] != adapter[key]:
                raise Refusal(
                    f"lora.{key} is {config[f'lora.{key}']}, but that of lora.adapter is "
                    f"{adapter[key]}; leave it out"
                )
        given = {k: config[f"lora.{k}"] for k in ("rank", "alpha", "dropout", "targets")}
        keys = {**adapter, **{key: value for key, value in given.items() if value is not None}}
        if keys.get("targets") == []:
            raise Refusal("lora.targets is empty; leave it out to adapt every linear layer")
        # Dropout would make the model differ from its own reference.
        is_still = config["data.format"] == "preference" and given["dropout"] is None
        is_base = keeps_base or not config["checkpoint.load_only"]
        return cls(
            keys["rank"],
            float(keys.get("alpha", keys["rank"])),
            0.0 if is_still else float(keys.get("dropout", 0)),
            keys.get("targets", ["*"]),
            config["model.pretrained"] if is_base else None,
            config["lora.dora"] or keys.get("dora", False),
            [*keys.get("modules_to_save", []), *config["lora.modules_to_save"]],
        )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def resolved(self, model: nn.Model, family: str) -> Self:
        """A pattern fits a parameter, or a module that holds it, by our name or by theirs."""
        first_names = {parameter: name for name, parameter in model.parameters().items()}
        trained: set[str] = set()
        for pattern in self.modules_to_save:
            fitting = {
                first_names[parameter]
                for name, parameter in by_every_name(model, nn.Parameter).items()
                for each in (name, *their_modules(family, name.rpartition(".")[0]))
                if _fits(each, pattern) or _fits(each, f"{pattern}.*")
            }
            if not fitting:
                raise Refusal(
                    f"lora.modules_to_save: '{pattern}' matches no module; names are like "
                    "embed_tokens, lm_head or head.norm"
                )
            trained |= fitting
        return replace(self, modules_to_save=sorted(trained))

    def adaptation(self, model: nn.Model, family: str, names_base: bool = False) -> Adaptation:
        """Of one that is `resolved`."""
        trained = {model.parameters()[name] for name in self.modules_to_save}
        adapters = self._adapters(model, family)
        adapters = {layer: each for layer, each in adapters.items() if each.weight not in trained}
        if not adapters:
            raise Refusal("lora.modules_to_save has all of lora.targets, which leaves no adapter")
        return Adaptation(adapters, trained, names_base)

    def _adapters(self, model: nn.Model, family: str) -> dict[str, Adapter]:
        """By layer. Layers that are one to Hugging Face, as GPT-2's q, k and v, share their `a`."""
        others: list[nn.Router | nn.CausalConv] = [
            *named(model, nn.Router).values(),
            *named(model, nn.CausalConv).values(),
        ]
        not_linear = {each.weight for each in others}
        weights = {
            name.removesuffix(".weight"): parameter
            for name, parameter in model.parameters().items()
            if fnmatchcase(name, "blocks.*.weight")
            and len(parameter.shape) == 2
            and parameter not in not_linear
        }
        theirs = {layer: their_modules(family, layer) for layer in weights}
        names = [name for layer in weights for name in (layer, *theirs[layer])]
        for target in self.targets:
            if not any(_fits(name, target) for name in names):
                ends = {name.rpartition(".")[2]: None for name in (*weights, *names)}
                raise Refusal(
                    f"lora.targets: '{target}' matches no linear layer of the blocks; they have "
                    f"{', '.join(ends) or 'none'}"
                )
        adapters: dict[str, Adapter] = {}
        inputs: dict[str, nn.Parameter] = {}
        for layer, weight in weights.items():
            if not self._is_target(layer, theirs[layer]):
                continue
            if weight._experts and (self.dropout or self.dora):
                key, off = ("dora", "false") if self.dora else ("dropout", "0")
                raise Refusal(
                    f"lora.{key} cannot apply to experts, such as {layer}; set it to {off}, or "
                    "leave them out of lora.targets"
                )
            kind = DecomposedAdapter if self.dora else Adapter
            adapter = adapters[layer] = kind(weight, self.rank, self.scale, self.dropout)
            adapter.a = inputs.setdefault(theirs[layer][0], adapter.a)
        return adapters

    def _is_target(self, layer: str, theirs: list[str]) -> bool:
        """`theirs` is several where we stack an expert's matrices."""
        ours, *named_by_them = (
            any(_fits(name, target) for target in self.targets) for name in (layer, *theirs)
        )
        if any(named_by_them) and not (ours or all(named_by_them)):
            ends = " and ".join(name.rpartition(".")[2] for name in theirs)
            raise Refusal(f"lora.targets: an expert's {ends} are one matrix; name both, or neither")
        return ours or all(named_by_them)


def _fits(name: str, target: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{target}")

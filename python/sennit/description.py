"""What a checkpoint says of its model: enough to export it, and to build it again."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from sennit.models.families import FAMILIES
from sennit.models.shape import SHAPE_KEYS, Shape, keys_of
from sennit.tuning.lora import Lora

# These may change when a run resumes. The other keys decide what the weights mean.
_SETTINGS = ("dropout", "init_std", "max_positions")


@dataclass(frozen=True)
class Carried:
    """The tensors of a published folder that are not trained, and that an export takes along."""

    folder: str
    tensors: int
    digest: str


@dataclass(frozen=True)
class BaseWeights:
    """Those of `model.pretrained` under LoRA, which a checkpoint may name in place of a copy."""

    folder: str
    digest: str


@dataclass(frozen=True)
class Description:
    """A model that was handed to a Trainer has no family and no shape."""

    family: str | None = None
    shape: Shape | None = None
    args: dict[str, Any] = field(default_factory=dict)
    token_ids: dict[str, Any] = field(default_factory=dict)
    """Such as eos_token_id, for an export's config.json."""
    lora: Lora | None = None
    base: str | None = None
    """For a model of one's own: the built-in family that it derives from, or was loaded from."""
    keeps_architecture: bool = False
    """Whether it has just that family's parameters and logits."""
    carried: Carried | None = None
    base_weights: BaseWeights | None = None

    @property
    def named_as(self) -> str:
        """The family whose names on Hugging Face its modules have, if any."""
        return self.base or self.family or ""

    @property
    def exported_as(self) -> str | None:
        """The family as which transformers can load it."""
        name = self.base if self.keeps_architecture else self.family
        return name if name in FAMILIES else None

    def to_json(self, graph: Mapping[str, str] | None = None) -> str:
        """`graph` is the digests of the traced model, by which a resume tells that code changed."""
        parts: dict[str, Any] = {}
        if self.family is not None and self.shape is not None:
            shape = keys_of(self.shape)
            settings = {key: shape.pop(key) for key in _SETTINGS}
            # A model's file may move between jobs; its class says which model it is.
            architecture = {"family": self.family.rpartition(":")[2], "args": self.args, **shape}
            parts = {"source": self.family, "architecture": architecture, "settings": settings}
            parts["token_ids"] = self.token_ids
        if self.lora is not None:
            newer = ("dora", "modules_to_save")  # which earlier releases do not know
            parts["lora"] = {k: v for k, v in asdict(self.lora).items() if v or k not in newer}
            scale = {"lora.rank": self.lora.rank, "lora.alpha": self.lora.alpha}
            parts["architecture"] = parts.get("architecture", {}) | scale
        if self.base is not None:
            parts |= {"base": self.base, "keeps_architecture": self.keeps_architecture}
        if self.carried is not None:
            parts["carried"] = asdict(self.carried)
        if self.base_weights is not None:
            parts["base_weights"] = asdict(self.base_weights)
        if graph is not None:
            parts["graph"] = graph
        return json.dumps(parts)

    @classmethod
    def from_json(cls, text: str) -> Self:
        parts = json.loads(text)
        lora = Lora(**parts["lora"]) if "lora" in parts else None
        weights = BaseWeights(**parts["base_weights"]) if "base_weights" in parts else None
        if "source" not in parts:
            return cls(lora=lora, base_weights=weights)
        keys = parts["architecture"] | parts["settings"]
        shape = Shape(**{key: keys[key] for key in SHAPE_KEYS if key in keys})
        carried = Carried(**parts["carried"]) if "carried" in parts else None
        origin = parts.get("base"), parts.get("keeps_architecture", False), carried, weights
        return cls(parts["source"], shape, keys["args"], parts["token_ids"], lora, *origin)

"""What a folder says of its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from sennit._core import SHAPE_LIMITS, Refusal
from sennit.description import Description
from sennit.files import read_json
from sennit.hf.folder import ADAPTER_SETTINGS, SETTINGS, exported_description
from sennit.hf.pretrained import BY_TOKEN, PretrainedWeights
from sennit.hf.settings import read_settings, text_settings
from sennit.models.families import FAMILIES
from sennit.models.shape import keys_of


@dataclass(frozen=True)
class Origin:
    family: str | None = None
    """None for our export of a model that transformers does not have."""
    settings: dict[str, Any] = field(default_factory=dict)
    shape: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    token_ids: dict[str, Any] = field(default_factory=dict)
    own_family: str | None = None
    """What such an export was trained as."""

    @classmethod
    def read(cls, folder: Path, given_shape: Mapping[str, Any]) -> Self:
        """`given_shape` is the shape keys that stand in for the folder's."""
        if is_adapter(folder):
            raise Refusal(
                f"{folder} holds an adapter; give it as lora.adapter, and the model that it is for "
                "as model.pretrained"
            )
        description = exported_description(folder)
        if description is None:
            settings = read_json(folder / SETTINGS)
            family, shape, args = read_settings(settings, str(folder / SETTINGS), given_shape)
            ids = {k: v for k, v in text_settings(settings).items() if k.endswith("_token_id")}
            return cls(family, settings, shape, args, ids)
        try:
            saved = Description.from_json(description)
        except (ValueError, LookupError, TypeError) as error:
            raise Refusal(
                f"{folder} does not describe its model as Sennit does ({error!r})"
            ) from None
        shape = keys_of(saved.shape) if saved.shape else {}
        return cls(None, {}, shape, saved.args, saved.token_ids, saved.family)

    @property
    def is_tied(self) -> bool:
        defaults = FAMILIES[self.family].defaults if self.family else {}
        return bool({**defaults, **self.shape}.get("tie_embeddings"))

    def weights(
        self,
        folder: Path,
        shapes: Mapping[str, Sequence[int]],
        experts: int,
        *,
        is_exact: bool,
        known_tokens: int | None = None,
    ) -> PretrainedWeights:
        """For a model of these `shapes`. Those of adapters are left out."""
        rows = (shapes[name][0] for name in BY_TOKEN if name in shapes)
        return PretrainedWeights(
            folder,
            self.settings,
            self.family or "",
            {name: dims for name, dims in shapes.items() if ".lora_" not in name},
            experts=experts,
            vocab=self.shape.get("vocab") or next(rows, SHAPE_LIMITS["vocab"]),
            is_exact=is_exact,
            is_tied=self.is_tied,
            known_tokens=known_tokens,
        )


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_SETTINGS).exists() and not (folder / SETTINGS).exists()

"""What a checkpoint says of its model: enough to export it, and to build it again."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from sennit.models.shape import Shape

# These may change when a run resumes. The other keys decide what the weights mean.
_SETTINGS = ("dropout", "init_std", "max_positions")


@dataclass(frozen=True)
class Description:
    """A model that was handed to a Trainer has no family and no shape."""

    family: str | None = None
    shape: Shape | None = None
    args: dict[str, Any] = field(default_factory=dict)
    token_ids: dict[str, Any] = field(default_factory=dict)
    """Such as eos_token_id, for an export's config.json."""

    def to_json(self) -> str:
        if self.family is None or self.shape is None:
            return "{}"
        shape = asdict(self.shape)
        settings = {key: shape.pop(key) for key in _SETTINGS}
        # A model's file may move between jobs; its class says which model it is.
        architecture = {"family": self.family.rpartition(":")[2], "args": self.args, **shape}
        parts = {"architecture": architecture, "settings": settings, "token_ids": self.token_ids}
        return json.dumps({"source": self.family, **parts})

    @classmethod
    def from_json(cls, text: str) -> Self:
        parts = json.loads(text)
        if "architecture" not in parts:
            return cls()
        keys = parts["architecture"] | parts["settings"]
        del keys["family"]
        args = keys.pop("args")
        return cls(parts["source"], Shape(**keys), args, parts["token_ids"])

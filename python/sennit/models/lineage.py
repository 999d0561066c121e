"""Whether a model of one's own is still one that transformers has."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from sennit import nn
from sennit._core import Refusal
from sennit.models.families import FAMILIES
from sennit.models.shape import Shape
from sennit.nn.tracing import trace


def ancestors(model: nn.Model) -> list[str]:
    """The families that it may be: those of the classes that it derives from, the nearest first."""
    families = [(name, family.model) for name, family in FAMILIES.items()]
    return [name for kind in type(model).__mro__ for name, built in families if built is kind]


def has_architecture(
    model: nn.Model, name: str, shape: Shape, args: Mapping[str, Any], seq_len: int
) -> bool:
    """Whether it has the parameters and the logits of that family's model, whatever its loss."""
    family, sizes = FAMILIES[name], asdict(shape)
    if any(sizes[key] for key in ("sliding_window", "experts") if key in family.lacks):
        return False  # no config.json could say so
    try:
        known = {key: value for key, value in args.items() if key in family.keywords}
        usual = family.build(shape, family.complete_args(name, known))
        ours, theirs = (trace(each, seq_len, runs=False) for each in (model, usual))
    except Refusal:
        return False
    return (ours.shapes, ours.logits_digest) == (theirs.shapes, theirs.logits_digest)

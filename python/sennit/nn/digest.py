"""Digests of what a model's code computes, by which ranks and jobs tell that it is the same."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sennit import _core

_ENCODER = json.JSONEncoder(sort_keys=True, default=lambda number: number.item())


def digest_of(*facts: object) -> str:
    """Of texts, numbers, and lists and mappings of them."""
    return hashlib.blake2b(_ENCODER.encode(facts).encode(), digest_size=8).hexdigest()


class TracedGraph(_core.Graph):
    """A graph that keeps a digest of each value: of its op, and of the digests of its inputs.

    These are the author's ops, before any pass. So no layout or device changes a digest, and nor
    does the length of a sequence, the place of a line, or the order of independent statements.
    Checkpoints hold digests, and a new definition would make every resume report new code.
    """

    def __init__(self) -> None:
        super().__init__()
        self.digests = {_core.NONE: ""}

    def name(self, value: int, *facts: object) -> int:
        self.digests[value] = digest_of(*facts)
        return value

    def tokens(self) -> int:
        return self.name(super().tokens(), "tokens")

    def positions(self) -> int:
        return self.name(super().positions(), "positions")

    def targets(self) -> int:
        return self.name(super().targets(), "targets")

    def ahead(self, model: _core.Model, of_targets: bool, distance: int, /) -> int:
        return self.name(super().ahead(model, of_targets, distance), "ahead", of_targets, distance)

    def column(self, model: _core.Model, name: str, /) -> int:
        return self.name(super().column(model, name), "column", name)

    def input(self, index: int, rows: int, cols: int, /) -> int:
        return self.name(super().input(index, rows, cols), "input", index)

    def router_shares(self, index: int, rows: int, cols: int, /) -> int:
        return self.name(super().router_shares(index, rows, cols), "router_shares", index)

    def router_bias(self, index: int, rows: int, cols: int, /) -> int:
        return self.name(super().router_bias(index, rows, cols), "router_bias", index)

    def apply(
        self, op: str, inputs: Sequence[int], attributes: Mapping[str, float], line: str, /
    ) -> list[int]:
        outputs = super().apply(op, inputs, attributes, line)
        # An attribute of 0 or an absent input is the default, so that ops may gain more of either.
        numbers = {name: float(number) for name, number in attributes.items() if number}
        given = [(i, self.digests[each]) for i, each in enumerate(inputs) if each != _core.NONE]
        made = [value for value in outputs if value != _core.NONE]
        return [self.name(value, op, i, given, numbers) for i, value in enumerate(made)]


class TracedBlock(NamedTuple):
    """A value of its graph is given with its width."""

    parameters: list[str]
    outputs: list[tuple[int, int]]
    activations: dict[str, tuple[int, int]]


class TracedModel(_core.Model):
    def __init__(self) -> None:
        super().__init__()
        self.parameter_names: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the parameters, and of the routers' biases."""
        self.blocks: list[TracedBlock] = []
        self.digests: dict[str, str] = {}
        """Of the graphs of `embed`, of all the `blocks`, and of `head`."""
        self.logits_digest = ""
        """Of just the way from the tokens to the logits, whatever the loss."""
        self.parameters_digest = ""
        """Of their shapes, their splits and their initial values."""
        self.columns: set[str] = set()
        """The names of those that it reads."""
        self.has_prefix = False
        """Whether any attention has keys before a sequence's, which documents would hide."""

    def declare(
        self, name: str, shape: tuple[int, ...], saved: _core.Saved, properties: tuple[Any, ...]
    ) -> None:
        """As `add_parameter`."""
        arguments: list[Any] = [*properties, saved]
        self.add_parameter(name, shape, *arguments)
        self.parameter_names.append(name)
        self.shapes[name] = shape
        self.parameters_digest = digest_of(self.parameters_digest, name, shape, *properties)

    def add_digest(self, block: str, outputs: Sequence[str], terms: object) -> None:
        part = block.partition(".")[0]
        self.digests[part] = digest_of(self.digests.get(part, ""), outputs, terms)
        self.logits_digest = digest_of(self.logits_digest, outputs)

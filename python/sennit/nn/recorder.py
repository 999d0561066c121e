"""Where the ops of a running `forward` are written down."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sennit import _core

_PACKAGE = str(Path(__file__).parent) + "/"


def author_line() -> str:
    """The innermost caller outside this package, or the block's name if it is one of our layers."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back is not None:
        if frame.f_code.co_name == "trace":
            return recorder().name
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def refuse(message: str) -> NoReturn:
    raise _core.Refusal(f"{author_line()}: {message}") from None


@dataclass
class Recorder:
    seq_len: int
    parameter_ids: dict[object, int]
    model: _core.Model
    adapters: dict[object, Callable[[Any], Any]]
    """By the weights that they update."""
    constants: dict[Hashable, tuple[int, int, int]] = field(default_factory=dict)
    metrics: dict[str, bool] = field(default_factory=dict)
    """Whether each is a term of the loss."""
    # Of the block at hand.
    name: str = ""
    graph: _core.Graph = field(default_factory=_core.Graph)
    slots: dict[int, int] = field(default_factory=dict)
    terms: list[tuple[int, int]] = field(default_factory=list)
    random_sites: int = 0

    @contextmanager
    def block(self, name: str) -> Iterator[_core.Graph]:
        self.name, self.graph = name, _core.Graph()
        self.slots, self.terms, self.random_sites = {}, [], 0
        token = _current.set(self)
        try:
            yield self.graph
        finally:
            _current.reset(token)
        self.model.add_block(name, self.graph, list(self.slots), self.terms)

    def weight(self, parameter: object, rows: int, cols: int) -> int:
        if parameter not in self.parameter_ids:
            refuse("this parameter is not an attribute of the model; make it in __init__")
        slot = self.slots.setdefault(self.parameter_ids[parameter], len(self.slots))
        return self.graph.weight(slot, rows, cols)

    def constant(self, key: Hashable, make: Callable[[], NDArray[np.float64]]) -> int:
        if key not in self.constants:
            values = make()
            self.model.add_constant(values)
            self.constants[key] = (len(self.constants), values.shape[0], values.shape[1])
        return self.graph.constant(*self.constants[key])

    def add_term(self, name: str, value: int, is_loss: bool) -> None:
        if name not in self.metrics:
            if len(self.metrics) == _core.MOST_METRICS:
                refuse(f"a model has at most {_core.MOST_METRICS} metrics and terms of its loss")
            self.metrics[name] = is_loss
            self.model.add_metric(name, is_loss)
        if self.metrics[name] != is_loss:
            refuse(f"'{name}' names both a metric and a term of the loss")
        self.terms.append((value, list(self.metrics).index(name)))

    def random_site(self) -> int:
        self.random_sites += 1
        return self.random_sites


_current: ContextVar[Recorder] = ContextVar("recorder")


def recorder() -> Recorder:
    found = _current.get(None)
    if found is None:
        refuse("ops run only inside a model's forward, which a Trainer calls")
    return found

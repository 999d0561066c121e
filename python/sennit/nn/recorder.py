"""Where the ops of a running `forward` are written down."""

import hashlib
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from sennit import _core
from sennit.nn.digest import TracedBlock, TracedGraph, TracedModel, digest_of
from sennit.nn.router_settings import RouterSettings

BALANCE_LOSS, Z_LOSS = "router_balance_loss", "router_z_loss"
_PACKAGE = str(Path(__file__).parent) + "/"
_ROWS_AT_ONCE = 4096
# The traced model has one, the engine another, and the arena a third.
_TABLE_COPIES = 3

_RowMaker = Callable[[range], NDArray[np.float64]]


def is_tracing_code(file: str) -> bool:
    return file.startswith(_PACKAGE)


def author_line() -> str:
    """The innermost caller outside this package, or the block's name if it is one of our layers."""
    frame = sys._getframe()
    while is_tracing_code(frame.f_code.co_filename) and frame.f_back is not None:
        if frame.f_code.co_name == "_trace_block":
            return recorder().name
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def located(message: str) -> str:
    """With the author's file and line before it, and the block after it."""
    line, block = author_line(), current.name if (current := _current.get(None)) else ""
    return f"{line}: {message}" + (f" (in {block})" if block not in ("", line) else "")


def refuse(message: str) -> NoReturn:
    raise _core.Refusal(located(message)) from None


class TensorAxis(NamedTuple):
    """Only for showing placements. No graph depends on it."""

    ranks: int = 1
    splits_tokens: bool = True


class Dispatch(NamedTuple):
    experts: int
    choices: int
    """Of each token."""


@dataclass
class Recorder:
    seq_len: int
    parameter_ids: dict[object, int]
    model: TracedModel
    adapters: dict[object, Callable[[Any, Any, Any], Any]]
    """By the weights that they update."""
    runs: bool
    """Whether constants need their values."""
    router_ids: dict[object, int]
    """By their load balancers."""
    balancing: RouterSettings
    module_names: dict[int, str]
    """By their `id`."""
    tensor_axis: TensorAxis
    fixed_biases: dict[object, NDArray[np.float32]] = field(default_factory=dict)
    """Of a teacher's load balancers, which balance nothing."""
    validates_metrics: bool = False
    validates_loss: bool = False
    """Whether validation has the metrics, and the terms of the loss, that are added now."""
    constants: dict[Hashable, tuple[int, int, int]] = field(default_factory=dict)
    metrics: dict[str, bool] = field(default_factory=dict)
    """Whether each is a term of the loss."""
    # Of the block at hand.
    name: str = ""
    graph: TracedGraph = field(default_factory=TracedGraph)
    slots: dict[int, int] = field(default_factory=dict)
    terms: list[tuple[int, int]] = field(default_factory=list)
    random_sites: int = 0
    router_slots: dict[int, int] = field(default_factory=dict)
    called_balancers: set[object] = field(default_factory=set)
    dispatches: dict[int, Dispatch] = field(default_factory=dict)
    """By the row count that stands for theirs."""
    calls: list[str] = field(default_factory=list)
    """The names of the modules that are running, the innermost last."""
    activations: dict[str, tuple[int, int]] = field(default_factory=dict)

    @contextmanager
    def block(self, name: str) -> Iterator[TracedGraph]:
        self.name, self.graph = name, TracedGraph()
        self.slots, self.terms, self.random_sites = {}, [], 0
        self.router_slots, self.dispatches, self.calls, self.activations = {}, {}, [name], {}
        token = _current.set(self)
        try:
            yield self.graph
        finally:
            _current.reset(token)
        self.model.add_block(
            name, self.graph, list(self.slots), self.terms, list(self.router_slots)
        )
        names = [self.model.parameter_names[index] for index in self.slots]
        outputs = [(value, self.graph.shape(value)[1]) for value in self.graph.outputs]
        self.model.blocks.append(TracedBlock(names, outputs, self.activations))
        digests, metrics = self.graph.digests, list(self.metrics.items())
        terms = [(digests[value], *metrics[metric]) for value, metric in self.terms]
        terms = [term for term in terms if term[1] not in (BALANCE_LOSS, Z_LOSS)]  # the config's
        self.model.add_digest(name, [digests[output] for output in self.graph.outputs], terms)

    def weight(self, parameter: object, rows: int, cols: int) -> int:
        if parameter not in self.parameter_ids:
            refuse("this parameter is not an attribute of the model; make it in __init__")
        slot = self.slots.setdefault(self.parameter_ids[parameter], len(self.slots))
        name = self.model.parameter_names[self.parameter_ids[parameter]]
        return self.graph.name(self.graph.weight(slot, rows, cols), "weight", name)

    def router(self, balancer: object) -> int:
        """Its slot in this block."""
        if balancer not in self.router_ids:
            refuse("this LoadBalancer is not an attribute of the model; make it in __init__")
        return self.router_slots.setdefault(self.router_ids[balancer], len(self.router_slots))

    def note_activation(self, name: str, value: int) -> None:
        """A name that comes again in one block gets a number."""
        rows, cols = self.graph.shape(value)
        numbered = (name if turn == 1 else f"{name}#{turn}" for turn in count(1))
        if rows == _core.TOKENS:
            self.activations[next(n for n in numbered if n not in self.activations)] = value, cols

    def constant(self, values: NDArray[np.float32]) -> int:
        key = digest_of(values.shape, hashlib.blake2b(values.tobytes()).hexdigest())
        if key not in self.constants:
            self.model.add_constant(values)
            self.constants[key] = (len(self.constants), len(values), values.shape[1])
        return self.graph.name(self.graph.constant(*self.constants[key]), "constant", key)

    def position_table(self, key: Hashable, cols: int, make_rows: _RowMaker) -> int:
        """A table with a row for each position."""
        if key not in self.constants:
            if self.runs:
                self._add_table(cols, make_rows)
            else:
                self.model.add_blank_constant(self.seq_len, cols)
            self.constants[key] = (len(self.constants), self.seq_len, cols)
        return self.graph.name(self.graph.constant(*self.constants[key]), "constant", key)

    def _add_table(self, cols: int, make_rows: _RowMaker) -> None:
        size = 4 * self.seq_len * cols
        too_long = _core.Refusal(
            f"data.seq_len is {self.seq_len}, and a table of so many positions takes "
            f"{_core.format_bytes(size)} several times over, which is more than is free; lower it"
        )
        if _TABLE_COPIES * size > _core.host_memory():
            raise too_long
        try:
            values = np.empty((self.seq_len, cols), np.float32)
            for first in range(0, self.seq_len, _ROWS_AT_ONCE):
                band = values[first : first + _ROWS_AT_ONCE]
                band[:] = make_rows(range(first, first + len(band)))
            self.model.add_constant(values)
        except MemoryError:
            raise too_long from None

    def add_term(self, name: str, value: int, is_loss: bool) -> None:
        if name not in self.metrics:
            self.metrics[name] = is_loss
            is_validated = self.validates_loss if is_loss else self.validates_metrics
            self.model.add_metric(name, is_loss, is_validated)
        if self.metrics[name] != is_loss:
            refuse(f"'{name}' names both a metric and a term of the loss")
        self.terms.append((value, list(self.metrics).index(name)))

    def random_site(self) -> int:
        self.random_sites += 1
        return self.random_sites


_current: ContextVar[Recorder] = ContextVar("recorder")


def is_tracing() -> bool:
    return _current.get(None) is not None


def recorder() -> Recorder:
    found = _current.get(None)
    if found is None:
        refuse("ops run only inside a model's forward, which a Trainer or nn.run calls")
    return found

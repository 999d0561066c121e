"""Modules, which hold parameters and name them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from sennit._core import TOKENS
from sennit.nn.recorder import is_tracing, recorder, refuse
from sennit.nn.tensor import Parameter, Tensor
from sennit.sealed import Sealed

T = TypeVar("T")


class Module(Sealed):
    """Parameters and modules are attributes, alone or in lists or dicts, and are named by them."""

    forward: Callable[..., Any]
    _instead = "model.freeze keeps parameters from learning, and evaluation turns dropout off"

    def _has_no_effect(self, name: str) -> bool:
        """A user's `forward` may read any other attribute, but none can freeze parameters."""
        return name == "requires_grad" or (name == "training" and super()._has_no_effect(name))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Runs `forward`. Outside a model, given NumPy arrays, it is `nn.run`."""
        if not is_tracing() and any(isinstance(each, np.ndarray) for each in args):
            from sennit.nn.running import run

            return cast(Tensor, run(self, *args, **kwargs))
        if not hasattr(self, "forward"):
            refuse(f"{type(self).__name__} has no forward to call")
        current = recorder()
        name = current.module_names.get(id(self))
        current.calls.append(current.calls[-1] if name is None else name)
        result: Any = self.forward(*args, **kwargs)
        current.calls.pop()
        several = isinstance(result, tuple)
        for index, each in enumerate(result if several else [result]):
            if name and isinstance(each, Tensor) and not isinstance(each, Parameter):
                current.note_activation(f"{name}.{index}" if several else name, each._value())
        return cast(Tensor, result)

    def parameters(self) -> dict[str, Parameter]:
        """The parameters, by name. One that is tied appears once, under its first name."""
        return named(self, Parameter)


class Model(Module):
    """`embed` takes the tokens, each of `blocks` what came before it, and `head` gives the logits.

    Each of them is a unit of pipeline placement and recomputation, and may return a tuple.
    A method `loss(logits)`, which gives a number for each token, replaces their cross-entropy.
    """

    embed: Module
    blocks: Sequence[Module]
    head: Module


def label(name: str, x: Tensor) -> Tensor:
    """Lets `Trainer.activation` read x, by the name of the module that is running and this one."""
    if not isinstance(name, str) or not name.isidentifier():
        refuse(f"a label is made of letters, digits and underscores, not {name!r}")
    if not isinstance(x, Tensor) or x._rows() != TOKENS:
        refuse("only a tensor with a row for each token can have a label")
    recorder().note_activation(f"{recorder().calls[-1]}.{name}", x._value())
    return x


def named(module: Module, kind: type[T]) -> dict[str, T]:
    """All of one kind that a module holds, each under its first name."""
    first: dict[int, tuple[str, T]] = {}
    for name, thing in by_every_name(module, kind).items():
        first.setdefault(id(thing), (name, thing))
    return dict(first.values())


def by_every_name(module: Module, kind: type[T]) -> dict[str, T]:
    """The same, with a tied parameter under each of its names."""
    return {name: thing for name, thing in _walk(module, "", set()) if isinstance(thing, kind)}


def _walk(thing: object, name: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    yield name, thing
    if isinstance(thing, Module | dict | list | tuple) and id(thing) not in seen:
        seen.add(id(thing))
        members = vars(thing) if isinstance(thing, Module) else thing
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _walk(member, f"{name}.{key}" if name else str(key), seen)

"""A low-rank update (LoRA) to a frozen weight, and the same with lengths of its own (DoRA)."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np

from sennit.nn import functions, routing
from sennit.nn.conditions import clamp
from sennit.nn.recorder import author_line, recorder
from sennit.nn.tensor import Parameter, Tensor


class Adapter:
    """Adds `scale * b @ a` to `weight` in every matmul with it. `b` starts at zero.

    The factor that runs along the weight's split is split in the same way, so only values as narrow
    as the rank ever cross between tensor ranks. Each expert's matrix has factors of its own.
    """

    def __init__(self, weight: Parameter, rank: int, scale: float, dropout: float) -> None:
        outputs, inputs = weight.shape
        self.weight, self._scale, self._dropout = weight, scale, dropout

        def factor(rows: int, cols: int, deviation: float, shared_axis: str) -> Parameter:
            if weight._split != shared_axis:
                return Parameter(rows, cols, init_scale=deviation, experts=weight._experts)
            split, heads = weight._split, weight._heads
            return Parameter(rows, cols, init_scale=deviation, split=split, heads=heads)

        deviation = (3 * inputs) ** -0.5  # as PEFT's
        self.a = factor(rank * (weight._experts or 1), inputs, deviation, "columns")
        self.b = factor(outputs, rank, 0, "rows")

    def parameters(self) -> dict[str, Parameter]:
        """By the ends of their names."""
        return {"lora_a": self.a, "lora_b": self.b}

    def __call__(self, x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
        """`y` is what the frozen layer makes of `x`, with its bias."""
        return y + self._update(functions.dropout(x, self._dropout))

    def _update(self, x: Tensor) -> Tensor:
        linear = routing.grouped_linear if self.weight._experts else functions.linear
        narrow = linear(x, self.a)
        return linear(narrow if self._scale == 1 else narrow * self._scale, self.b)


class DecomposedAdapter(Adapter):
    """DoRA: each row of the updated weight gets a length that is trained too.

    `magnitude` is that length less the frozen row's, and so starts at zero whatever the weight.
    """

    def __init__(self, weight: Parameter, rank: int, scale: float, dropout: float) -> None:
        super().__init__(weight, rank, scale, dropout)
        by_rows = weight._split == "rows"
        self.magnitude = Parameter(
            weight.shape[0],
            init_scale=0,
            split="columns" if by_rows else None,
            heads=weight._heads if by_rows else None,
        )

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | {"lora_magnitude": self.magnitude}

    def __call__(self, x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
        # An author's ops refuse this weight, since they would miss its adapter.
        [value] = recorder().graph.apply("detach", [self.weight._value()], {}, author_line())
        frozen, dropped = Tensor(value), functions.dropout(x, self._dropout)
        update = self._update(dropped)
        result = y + update
        if self._dropout:
            unbiased = functions.linear(dropped, frozen) + update
        else:
            unbiased = result if bias is None else result - bias
        return result + unbiased * self._stretch(frozen)

    def _stretch(self, frozen: Tensor) -> Tensor:
        """Each row's trained length over its updated one, less 1: bf16 could not hold the ratio.

        The updated length is a constant to the gradient, and is found without forming `b @ a`.
        """
        linear, scale = functions.linear, self._scale
        a, b = functions.detach(self.a), functions.detach(self.b)
        rank, inputs = self.a.shape
        squares = linear(functions.constant(np.ones((1, inputs))), frozen * frozen)
        b_transposed = linear(functions.constant(np.eye(rank)), b)
        along = linear(a, frozen) * (2 * scale) + linear(linear(a, a), b) * scale**2
        growth = functions.constant(np.ones((1, rank))) @ (b_transposed * along)
        length = clamp(squares + growth, 1e-30, None) ** 0.5
        return (self.magnitude - growth / (squares**0.5 + length)) / length


@dataclass(frozen=True)
class Adaptation:
    """Beside adapters, a model's own parameters are frozen, except for those that are `trained`."""

    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    """By layer."""
    trained: Set[Parameter] = frozenset()
    names_base: bool = False
    """Whether checkpoints leave the frozen ones out."""

    def freezes(self, parameter: Parameter) -> bool:
        return bool(self.adapters) and parameter not in self.trained

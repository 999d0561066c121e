"""Initialisers, for a parameter's `init`. Each gives the same values under every layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sennit._core import Distribution
from sennit.nn.recorder import refuse

__all__ = ["constant", "normal", "truncated_normal", "uniform", "zeros"]


@dataclass(frozen=True)
class Draws:
    """Values that follow from the seed and their position, so that a rank draws only its own."""

    distribution: Distribution
    mean: float
    deviation: float

    def __post_init__(self) -> None:
        for number in (self.mean, self.deviation):
            if not isinstance(number, Real) or not math.isfinite(number):
                refuse(f"an initialiser takes finite numbers, not {number!r}")
        if self.deviation < 0:
            refuse("an initialiser's std is at least 0, and its low is at most its high")


# In quotes, since importing numpy.random would cost every rank 3 MiB.
OwnValues: TypeAlias = Callable[["np.random.Generator", tuple[int, ...]], ArrayLike]
Initialiser: TypeAlias = Draws | OwnValues


def normal(std: float, mean: float = 0) -> Draws:
    """Normal numbers of this deviation, whatever `model.init_std` is."""
    return Draws(Distribution.normal, mean, std)


def truncated_normal(std: float, mean: float = 0) -> Draws:
    """The same, each drawn again until it is within two `std` of the mean."""
    return Draws(Distribution.truncated_normal, mean, std)


def uniform(low: float, high: float) -> Draws:
    """Numbers spread evenly between the two."""
    return Draws(Distribution.uniform, (low + high) / 2, (high - low) / 2)


def constant(value: float) -> Draws:
    """One value for all elements."""
    return Draws(Distribution.normal, value, 0)


def zeros() -> Draws:
    """As `constant(0)`."""
    return constant(0)

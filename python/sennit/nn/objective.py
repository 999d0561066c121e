"""What becomes of a model's logits, where that is not up to the model alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sennit.nn.module import Model
from sennit.nn.tensor import Tensor

TEACHER = "teacher."
"""Before the names of its parameters and blocks."""


@dataclass(frozen=True)
class Teacher:
    """A frozen model. Its layers run first, and its head beside the student's."""

    model: Model
    router_biases: Mapping[str, NDArray[np.float32]]
    """By the names of its load balancers."""


@dataclass(frozen=True)
class Objective:
    loss: Callable[..., Tensor] | None = None
    """Stands in for the model's. It takes the logits, and then any teacher's. Validation has the
    metrics that it logs."""
    validates_loss: bool = False
    """Whether validation takes that loss too, in place of the cross-entropy."""
    teacher: Teacher | None = None
    output: Callable[[Tensor], Tensor] | None = None
    """What a model that only predicts gives for its logits."""

"""The mean of several checkpoints' weights."""

import json
from collections.abc import Sequence

import numpy as np

from sennit._core import Checkpoint, Refusal
from sennit.description import Description
from sennit.hf.names import Bounds, Floats
from sennit.hf.peft import SavedWeights


class MeanWeights:
    """Adapters are merged first. With `ema`, each checkpoint gives its averaged weights."""

    def __init__(
        self, checkpoints: Sequence[Checkpoint], ema: bool, base: str | None = None
    ) -> None:
        self._each = [
            SavedWeights(c, Description.from_json(c.model), ema, base) for c in checkpoints
        ]
        self._steps, self._ema = [each.step for each in checkpoints], ema
        self.first = self._each[0]
        paths = [each.path for each in checkpoints]
        for checkpoint, weights in zip(checkpoints, self._each, strict=True):
            if paths.count(checkpoint.path) > 1:
                raise Refusal(f"{checkpoint.path} is named twice; name other steps as RUN@STEP")
            is_alike = _architecture(checkpoint) == _architecture(checkpoints[0])
            if not is_alike or weights.shapes != self.first.shapes:
                raise Refusal(f"{checkpoint.path} and {paths[0]} hold different models")

    def read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        if len(self._each) == 1:
            return self.first.read(name, rows, cols)
        total = np.zeros((rows[1] - rows[0], cols[1] - cols[0]))
        for weights in self._each:
            total += weights.read(name, rows, cols)
        return (total / len(self._each)).astype(np.float32)

    def __str__(self) -> str:
        steps = ", ".join(map(str, self._steps))
        which = f"the mean of steps {steps}" if len(self._steps) > 1 else f"step {steps}"
        return f"{which} (ema)" if self._ema else which


def _architecture(checkpoint: Checkpoint) -> dict[str, object]:
    keys = json.loads(checkpoint.model).get("architecture", {})
    return {key: value for key, value in keys.items() if not key.startswith("lora.")}

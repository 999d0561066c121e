"""How the next token is drawn from its logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sampling:
    """The three apply in this order, as in transformers."""

    temperature: float
    top_k: int
    top_p: float

    def draw(self, logits: NDArray[np.float32], dice: "np.random.Generator") -> int:
        floor = np.partition(logits, -min(self.top_k, len(logits)))[-min(self.top_k, len(logits))]
        [contenders] = np.nonzero(logits >= floor)
        likeliest = contenders[np.argsort(-logits[contenders], kind="stable")[: self.top_k]]
        if self.temperature > 0 and self.top_p < 1:
            below_best = logits[likeliest].astype(np.float64) - logits[likeliest[0]]
            mass = np.cumsum(np.exp(below_best / self.temperature))
            likeliest = likeliest[: np.searchsorted(mass, self.top_p * mass[-1]) + 1]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        noise = self.temperature * dice.gumbel(size=len(likeliest))
        return int(likeliest[np.argmax(logits[likeliest] + noise)])


GREEDY = Sampling(0, 1, 1)

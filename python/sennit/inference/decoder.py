"""Generation, a token at a time, with a KV cache."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sennit import _core
from sennit._core import Refusal
from sennit.batches import rows_of_tokens
from sennit.inference.frozen import FrozenModel, open_predictor
from sennit.inference.sampling import Sampling

# A run takes this many tokens, since its time goes on reading the weights, and not on the rows.
# Those since the last whole run are taken again for each new token, and then join the cache.
_TOKENS_A_RUN = 8


class Decoder:
    """Unless it is `alone`, the job's ranks share the layers, and all make the same calls."""

    def __init__(
        self, model: FrozenModel, tokens: int, settings: Mapping[str, object], alone: bool = False
    ) -> None:
        """It has space for so many `tokens`, the prompt's included. Its weights are not loaded."""
        self._name, self._context = model.name, min(tokens, model.max_positions or tokens)
        self._ids = model.tokenizer.vocab_size if model.tokenizer else None
        self._length = min(_TOKENS_A_RUN, self._context)
        traced = model.trace(self._context + self._length, lambda logits: logits)
        self.has_cache = not traced.has_prefix
        if self.has_cache:
            traced.cached_tokens = self._context
        else:
            self._length = self._context
        ranks = 1 if alone else _core.ranks()
        stages = max(n for n in range(1, len(traced.blocks) + 1) if ranks % n == 0)
        layout = {"parallel.pipeline": stages, "train.global_batch": ranks // stages}
        self.predictor = open_predictor(
            traced, {**settings, **layout, "data.seq_len": self._length}, alone
        )
        self._cached = 0

    def generate(
        self,
        prompt: Sequence[int],
        most: int,
        stops: Collection[int],
        sampling: Sampling,
        seed: int = 1,
    ) -> Iterator[int]:
        """The new tokens, up to the first that is one of `stops`."""
        ids, dice, self._cached = list(prompt), np.random.default_rng(seed), 0
        for _ in range(most):
            if len(ids) > self._context:
                self._cached = 0  # the window has moved, and with it every position
            if (drawn := sampling.draw(self._next_logits(ids[-self._context :]), dice)) in stops:
                return
            ids.append(drawn)
            yield drawn

    def _next_logits(self, ids: list[int]) -> NDArray[np.float32]:
        while True:
            new = ids[self._cached :][: self._length]
            outputs = self.predictor.predict(rows_of_tokens([new], self._length), self._cached)
            is_last = self._cached + len(new) == len(ids)
            if self.has_cache and len(new) == self._length:
                self.predictor.remember()
                self._cached += len(new)
            if is_last:
                break
        sequences = self.predictor.data_ranks[1]
        logits = outputs.reshape(sequences, self._length, -1)[0, len(new) - 1, : self._ids]
        if not np.isfinite(logits).all():
            raise Refusal(f"{self._name} gives logits that are not finite")
        return logits

"""Log-probabilities and logits of rows of tokens, for Python."""

import hashlib
import heapq
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sennit import _core, nn
from sennit._core import Refusal
from sennit.batches import IGNORED, rows_of_tokens
from sennit.config import load_config
from sennit.data.tokenizer import Tokenizer
from sennit.inference.decoder import Decoder
from sennit.inference.frozen import open_predictor, using_model
from sennit.inference.live import DEVICE_KEYS, LAYOUT_KEYS, frozen_model, settings_of
from sennit.inference.sampling import GREEDY
from sennit.job import first_rank_first, together
from sennit.trainer import Trainer

_SHORTEST_SEQUENCE = 256
_MOST_TOP_K = _core.SHAPE_LIMITS["experts_per_token"]
_SETTINGS = (*DEVICE_KEYS, *LAYOUT_KEYS, "offload.parameters", "offload.dir")

_Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Scores:
    """Of one row of n tokens. Entry i of each array is about the token after token i.

    `log_probs` has n - 1 entries: those of the row's own tokens, from its second on. `logits` is
    [n, vocabulary]. `top_ids` and `top_logits` are [n, top_k], the likeliest first. Those that were
    not asked for are None.
    """

    log_probs: NDArray[np.float32]
    logits: NDArray[np.float32] | None = None
    top_ids: _Ids | None = None
    top_logits: NDArray[np.float32] | None = None


class _Need(NamedTuple):
    length: int = 0
    top_k: int = 0
    logits: bool = False


def _outputs(need: _Need, logits: nn.Tensor) -> nn.Tensor:
    """Side by side. Unless they are one of these, the logits are never stored whole."""
    parts = [-nn.cross_entropy(logits)]
    if need.top_k > logits.features:
        raise Refusal(f"top_k is {need.top_k}, but the model has only {logits.features} tokens")
    if need.top_k:
        ids = nn.top_k(logits, need.top_k)
        parts += [ids.float(), nn.take(logits, ids).float()]
    return nn.concat([*parts, logits.float()] if need.logits else parts)


class Scorer:
    """Runs a model forward only. `source` is a run directory or DIR@STEP, a model's or an adapter's
    folder, a hub name, or a live `Trainer`, whose newest weights each call then takes.

    `settings` are config keys of the device and the layout, such as `{"parallel.tensor": 2}`; a
    Trainer's are its own by default. Under mpirun or srun every rank makes the same calls, and gets
    all the results. A model of your own is named by `model`, as FILE.py:CLASS or as an `nn.Model`.
    `base` is where the model under a LoRA run or an adapter is now.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Trainer,
        settings: Mapping[str, object] | None = None,
        *,
        model: str | nn.Model | None = None,
        base: str | None = None,
    ) -> None:
        self._settings = dict(settings or {})
        if unknown := [key for key in self._settings if key not in _SETTINGS]:
            raise Refusal(f"a Scorer has no setting {unknown[0]}; it takes {', '.join(_SETTINGS)}")
        self._trainer = source if isinstance(source, Trainer) else None
        if not isinstance(source, Trainer):
            name = os.fspath(source)
            self._model = first_rank_first(lambda: using_model(name, model, base, lambda x: x))
        elif model is not None or base is not None:
            raise Refusal("a Trainer brings its own model and base; leave those out")
        else:
            self._model = frozen_model(source._config, source._blueprint)
            self._settings = (
                settings_of(source._config, (*DEVICE_KEYS, *LAYOUT_KEYS)) | self._settings
            )
        sizes = {"data.seq_len": 1, "train.global_batch": 1, "train.steps": 1}
        self._config = together(lambda: load_config(None, self._settings | sizes))
        self._predictor: _core.Predictor | None = None
        self._decoder: Decoder | None = None
        self._has, self._decoder_tokens = _Need(), 0
        self._version: tuple[int, int] | None = None  # of the weights that are loaded

    @property
    def max_positions(self) -> int | None:
        """The longest row that the model was made for, if it says. RoPE takes longer ones too."""
        return self._model.max_positions

    @property
    def eos_id(self) -> int | None:
        """The token that ends a document."""
        return self._tokenizer.eos_id

    @property
    def bos_id(self) -> int | None:
        """The token that the tokenizer names as BOS, whether or not `encode` adds it."""
        text = self._tokenizer.special_tokens().get("bos_token")
        return None if text is None else self._tokenizer.encode_pieces([text])[0][0]

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._model.require_tokenizer("give token ids in place of texts")

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with this text, after any BOS."""
        return self._tokenizer.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """Their text, without special tokens."""
        return self._tokenizer.decode([int(each) for each in tokens])

    def score(
        self, rows: Iterable[str | ArrayLike], *, top_k: int = 0, logits: bool = False
    ) -> list[Scores]:
        """Each row is a text or token ids, of any length. `top_k` is 256 at most.

        Short rows are packed together, so give many at once. A longer row than before, or more of
        the logits, loads the model again.
        """
        ids = together(lambda: self._checked(rows, top_k))
        digest = hashlib.blake2b(
            b"".join(np.append(row, -1).tobytes() for row in ids), digest_size=8
        )
        asked = f"{len(ids)} rows {digest.hexdigest()}, top_k {top_k}, logits {logits}"
        _core.require_agreement([("what is to be scored", asked)], "give all of them the same")
        if not ids:
            return []
        predictor = self._predictor_for(_Need(max(map(len, ids)), top_k, logits))
        sequences = _pack([len(row) for row in ids], self._has.length if self._packs else 0)
        scores: dict[int, Scores] = {}
        for first in range(0, len(sequences), self._batch):
            for index, values in self._run(predictor, ids, sequences[first : first + self._batch]):
                top_ids, top_logits, whole = np.hsplit(
                    values[:, 1:], [self._has.top_k, 2 * self._has.top_k]
                )
                scores[index] = Scores(
                    values[:-1, 0].copy(),
                    whole.copy() if logits else None,
                    top_ids[:, :top_k].astype(np.int64) if top_k else None,
                    top_logits[:, :top_k].copy() if top_k else None,
                )
        return [scores[index] for index in range(len(ids))]

    def generate(self, prompt: str | ArrayLike, tokens: int) -> Iterator[int]:
        """The likeliest token each time, up to so many, or to one at which the model stops."""
        [ids] = together(lambda: self._checked([prompt], 0))
        if self._decoder is None or len(ids) + tokens > self._decoder_tokens:
            self.close()
            self._decoder_tokens = _power_of_two(len(ids) + tokens)
            settings = {k: v for k, v in self._settings.items() if k not in LAYOUT_KEYS}
            self._decoder = Decoder(self._model, self._decoder_tokens, settings)
        self._load(self._decoder.predictor)
        return self._decoder.generate(ids.tolist(), tokens, self._model.stop_tokens(), GREEDY)

    def _checked(self, rows: Iterable[str | ArrayLike], top_k: int) -> list[_Ids]:
        if not isinstance(top_k, int | np.integer) or not 0 <= top_k <= _MOST_TOP_K:
            raise Refusal(f"top_k is from 0 to {_MOST_TOP_K}, not {top_k!r}; for more, take logits")
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise Refusal("rows are a list of texts or of lists of token ids; put one in brackets")
        ids = [np.asarray(self.encode(row) if isinstance(row, str) else row) for row in rows]
        for index, row in enumerate(ids):
            if row.ndim != 1 or row.size == 0 or row.dtype.kind not in "iu":
                raise Refusal(
                    f"a row is a text or token ids, and not empty, but row {index} is {row.dtype} "
                    f"of shape {row.shape}"
                )
        return [row.astype(np.int64) for row in ids]

    def _predictor_for(self, need: _Need) -> _core.Predictor:
        if self._predictor is None or any(a > b for a, b in zip(need, self._has, strict=True)):
            length = max(self._sequence_for(need.length), self._has.length)
            has = _Need(length, max(need.top_k, self._has.top_k), need.logits)
            self.close()
            traced = together(lambda: self._model.trace(length, partial(_outputs, has)))
            sharers = self._config["parallel.tensor"] * self._config["parallel.context"]
            # Each stage of a pipeline gets a micro-batch.
            self._batch, self._packs = max(_core.ranks() // sharers, 1), not traced.has_prefix
            sizes = {"data.seq_len": length, "train.global_batch": self._batch}
            self._predictor, self._has = open_predictor(traced, self._settings | sizes), has
        self._load(self._predictor)
        return self._predictor

    def _sequence_for(self, longest: int) -> int:
        """Longer than it has to be, so that the next row will fit too, if the model allows."""
        roomy = min(_power_of_two(longest), self.max_positions or longest)
        context = self._config["parallel.context"]
        grain: int = self._config["parallel.tensor"] * (1 if context == 1 else 2 * context)
        return -(-max(longest, roomy) // grain) * grain

    def _load(self, predictor: _core.Predictor) -> None:
        trainer = self._trainer
        version = (trainer._changes, trainer.steps_done) if trainer else (0, 0)
        if trainer is None and self._version is None:
            predictor.load(self._model.read)
        elif trainer is not None and version != self._version:
            is_only_trained = self._version is not None and self._version[0] == version[0]
            assert trainer._open is not None
            predictor.copy_weights(trainer._open, is_only_trained)
        self._version = version

    def _run(
        self, predictor: _core.Predictor, ids: Sequence[_Ids], sequences: list[list[int]]
    ) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Each row of these sequences, with its outputs."""
        data_rank, data_ranks = predictor.data_ranks
        share = self._batch // data_ranks
        own = (sequences + [[]] * self._batch)[data_rank * share :][:share]

        def joined(part: Any) -> list[_Ids]:
            return [np.concatenate([np.empty(0, np.int64), *map(part, rows)]) for rows in own]

        batch = rows_of_tokens(
            joined(lambda index: ids[index]),
            self._has.length,
            targets=joined(lambda index: np.append(ids[index][1:], IGNORED)),
            documents=joined(lambda index: np.full(len(ids[index]), index)),
        )
        outputs = predictor.predict(batch, 0).reshape(self._batch, self._has.length, -1)
        for rows, values in zip(sequences, outputs, strict=False):
            ends = np.cumsum([len(ids[index]) for index in rows])
            yield from zip(rows, np.split(values, ends), strict=False)

    def close(self) -> None:
        """Frees the memory. A later call loads the model again."""
        self._predictor = self._decoder = self._version = None
        self._has = _Need()

    def __repr__(self) -> str:
        return f"Scorer({self._trainer or self._model.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()


def _power_of_two(least: int) -> int:
    return max(_SHORTEST_SEQUENCE, 1 << (least - 1).bit_length())


def _pack(lengths: Sequence[int], space: int) -> list[list[int]]:
    """The rows of each sequence. The longest go first, each to the sequence that has most left."""
    sequences: list[list[int]] = []
    emptiest: list[tuple[int, int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not emptiest or emptiest[0][0] + lengths[row] > space:
            heapq.heappush(emptiest, (0, len(sequences)))
            sequences.append([])
        filled, sequence = emptiest[0]
        sequences[sequence].append(row)
        heapq.heapreplace(emptiest, (filled + lengths[row], sequence))
    return sequences

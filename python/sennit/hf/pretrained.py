"""Matches a folder's tensors with a model's parameters, and reads those a box at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sennit._core import Refusal
from sennit.hf.names import Bounds, Counterpart, Floats, Joined, counterparts
from sennit.hf.settings import text_settings
from sennit.hf.tensors import StoredTensor, open_tensors

# Tensors that published files hold, and that are no parameters.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# What a layer of multi-token prediction shares with the model, and stores all the same.
_COPIES = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)\.weight")
# Our parameters that have a row for each token.
BY_TOKEN = ("embed.weight", "embed.tokens.weight", "head.out.weight")
_PREDICTORS = "head.mtp."
_ROWS_AT_ONCE = 1024
_MOST_NAMED = 48


def bare(name: str) -> str:
    """Without the prefix that a head, or a multimodal model around it, gives a model's names."""
    return re.sub(r"^((transformer|model|language_model)\.)*", "", name)


class PretrainedWeights:
    """`shapes` are those of our model, and `family` gives their names for its parameters.

    If `is_exact`, a folder is refused unless it holds just these. Otherwise parameters that it
    lacks are new, and `notes` lists them. Only the embedding and the head may have more rows than
    the `vocab` that was published. Given `known_tokens`, just so many of those rows are taken.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        family: str,
        shapes: Mapping[str, Sequence[int]],
        *,
        experts: int,
        vocab: int,
        is_exact: bool,
        is_tied: bool = False,
        known_tokens: int | None = None,
        tensors: Mapping[str, StoredTensor] | None = None,
    ) -> None:
        """`is_tied` is of the published model. `tensors` stand in for the folder's."""
        self._folder, self._vocab, self._may_cut = folder, vocab, known_tokens is not None
        self.known_tokens = min(vocab, known_tokens or vocab)
        stored = {bare(n): each for n, each in (tensors or open_tensors(folder, settings)).items()}
        embedding = stored.get("embed_tokens.weight") or stored.get("wte.weight")
        if is_tied and embedding and "head.out.weight" in shapes:  # it is untied here
            stored.setdefault("lm_head.weight", embedding)
        stacks = any(name.endswith(".experts.down_proj") for name in stored)
        # By our parameter: its one tensor, or the bands of its experts.
        self._sources: dict[str, list[tuple[StoredTensor, Counterpart]]] = {}
        for name, tensor in counterparts(family, shapes, experts, stacks).items():
            if bare(name) in stored:
                self._match(name, stored.pop(bare(name)), tensor)
                continue
            may_be_new = not is_exact or next(iter(tensor.parts)).startswith(_PREDICTORS)
            if not may_be_new or any(part in self._sources for part in tensor.parts):
                raise Refusal(f"{folder} has no tensor {name}, which the model needs")
        if not self._sources:
            raise Refusal(
                f"no parameter of the model has a tensor in {folder}; name them as the built-in "
                "family does, such as blocks.0.attention.q.weight"
            )

        # A tied head may be stored all the same. In a model of one's own, it is merely unused.
        self._tied_head = stored.pop("lm_head.weight", None) if is_exact else None
        if self._tied_head:  # A head that has learned by itself shows in any row, and so at once.
            first = next(iter(self._sources))
            self.read(first, (0, 1), (0, shapes[first][1]))

        self.carried = carried_tensors(stored.values(), settings, predicts(shapes))
        """For an export to take along."""
        carried = {each.name: None for each in self.carried}
        self.unused = unused = [
            each.name
            for name, each in stored.items()
            if not (each.name in carried or name.endswith(_BUFFERS) or _COPIES.fullmatch(name))
        ]
        if unused and is_exact:
            raise Refusal(f"{folder} has the tensor {unused[0]}, which matches no parameter")
        new = [name for name in shapes if name not in self._sources]
        lists = {"loaded": list(self._sources) if new or not is_exact else [], "new": new}
        lists |= {"unused": unused, "carried": [".".join(name.split(".")[:2]) for name in carried]}
        self.notes = [(title, _in_short(names)) for title, names in lists.items() if names]

    def _match(self, name: str, stored: StoredTensor, tensor: Counterpart) -> None:
        wanted = tensor.dims
        if next(iter(tensor.parts)) in BY_TOKEN:
            wanted[0] = self._vocab if self._may_cut else min(wanted[0], self._vocab)
        if stored.dims != wanted:
            raise Refusal(
                f"{self._folder}: {name} is {stored.dims}, but the model needs {tensor.dims}"
            )
        stored.require_floats(self._folder)
        if isinstance(tensor, Joined) and tensor.first_row and tensor.parts.keys() - self._sources:
            raise Refusal(f"{self._folder} has {name}, but not the experts' tensors before it")
        for part in tensor.parts:
            self._sources.setdefault(part, []).append((stored, tensor))

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        sources = self._sources[name]
        if name in BY_TOKEN:
            return self._read_tokens(sources[0][0], rows, cols)
        if len(sources) > 1:
            height = sources[0][0].dims[0]
            sources = sources[rows[0] // height : -(-rows[1] // height)]
        return np.vstack([tensor.read(stored.read, name, rows, cols) for stored, tensor in sources])

    def _read_tokens(self, stored: StoredTensor, rows: Bounds, cols: Bounds) -> Floats:
        """A new token starts as the mean of the others, so it takes little of their probability."""
        values = np.empty((rows[1] - rows[0], cols[1] - cols[0]), np.float32)
        published = range(rows[0], min(rows[1], self.known_tokens))
        if published:
            box = (published.start, published.stop), cols
            values[: len(published)] = stored.read(*box)
            self._check_tied(stored.dims, box, values[: len(published)])
        if len(published) < len(values):
            bands = pairwise([*range(0, self.known_tokens, _ROWS_AT_ONCE), self.known_tokens])
            total = sum(stored.read(band, cols).sum(axis=0, dtype=np.float64) for band in bands)
            values[len(published) :] = total / self.known_tokens
        return values

    def _check_tied(self, dims: list[int], box: tuple[Bounds, Bounds], embedding: Floats) -> None:
        """Each rank compares the part that it loads, so together they compare it all."""
        head = self._tied_head
        if head and (head.dims != dims or not np.array_equal(head.read(*box), embedding, True)):
            raise Refusal(
                f"{self._folder}: {head.name} differs from the embedding, to which it is to be "
                "tied; set model.tie_embeddings=false"
            )


def predicts(parameters: Iterable[str]) -> bool:
    """Whether a model has layers of multi-token prediction."""
    return any(name.startswith(_PREDICTORS) for name in parameters)


def carried_tensors(
    tensors: Iterable[StoredTensor], settings: Mapping[str, Any], has_predictors: bool
) -> list[StoredTensor]:
    """Those of other modalities, and those of multi-token prediction unless that is trained."""
    text = text_settings(settings)
    layers, extra = text.get("num_hidden_layers", 0), text.get("num_nextn_predict_layers")
    predictors = range(layers, layers + extra if type(extra) is int and not has_predictors else 0)

    def is_carried(name: str) -> bool:
        if layer := re.match(r"layers\.(\d+)\.", name):
            return int(layer[1]) in predictors
        is_text = name.startswith(("embed_tokens.", "norm.", "lm_head."))
        return name.startswith("mtp.") or ("text_config" in settings and not is_text)

    return sorted((each for each in tensors if is_carried(bare(each.name))), key=lambda x: x.name)


def _in_short(names: Iterable[str]) -> str:
    """The count, and the names with a * for each number."""
    listed = list(names)
    kinds = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in listed))
    more = f" and {len(kinds) - _MOST_NAMED} more" if len(kinds) > _MOST_NAMED else ""
    return f"{len(listed)}: {', '.join(kinds[:_MOST_NAMED])}{more}"

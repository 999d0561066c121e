"""A caller's rows of tokens, checked and padded for the core."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sennit._core import Refusal

IGNORED = -100


class Rows(NamedTuple):
    """Each is sequences by their length. The last three are empty unless they were given."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
    documents: NDArray[np.int64]
    weights: NDArray[np.float32]
    columns: dict[str, NDArray[np.float32]]


def rows_of_tokens(
    tokens: ArrayLike,
    length: int,
    *,
    targets: ArrayLike | None = None,
    documents: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    columns: Mapping[str, ArrayLike] | None = None,
) -> Rows:
    """Pads each row to `length`, with targets that do not count."""
    lengths = [len(row) for row in _checked("tokens", tokens, "iu", length)]

    def padded(name: str, values: ArrayLike | None, filler: int, dtype: type) -> NDArray[Any]:
        if values is None:
            return np.empty(0, dtype)
        rows = _checked(name, values, "iu" if dtype is np.int64 else "biuf", length)
        if [len(row) for row in rows] != lengths:
            raise Refusal(f"{name} need as many rows as tokens have, each as long as theirs")
        whole: NDArray[Any] = np.full((len(rows), length), filler, dtype)
        for to, row in zip(whole, rows, strict=True):
            to[: len(row)] = row
        return whole

    if targets is None:
        targets = [np.full(size, IGNORED) for size in lengths]
    rows = Rows(
        padded("tokens", tokens, 0, np.int64),
        padded("targets", targets, IGNORED, np.int64),
        padded("documents", documents, -1, np.int64),
        padded("weights", weights, 0, np.float32),
        {
            n: padded(f"the values of '{n}'", each, 0, np.float32)
            for n, each in (columns or {}).items()
        },
    )
    if not all(np.isfinite(each).all() for each in (rows.weights, *rows.columns.values())):
        raise Refusal("weights and columns have to be finite")
    return rows


def _checked(name: str, values: Any, kinds: str, length: int) -> list[NDArray[Any]]:
    wanted = f"{name} are rows of up to {length} {'integers' if kinds == 'iu' else 'numbers'}"
    try:
        rows = [np.asarray(row) for row in values]
    except (TypeError, ValueError):
        raise Refusal(f"{wanted}, not {type(values).__name__}") from None
    for row in rows:
        if row.ndim != 1 or len(row) > length or (row.size and row.dtype.kind not in kinds):
            raise Refusal(f"{wanted}, and one is {row.dtype} of shape {row.shape}")
    return rows

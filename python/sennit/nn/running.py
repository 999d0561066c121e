"""Runs modules on NumPy arrays, a block at a time, in fp32 on this process's CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sennit import _core
from sennit.batches import Rows, rows_of_tokens
from sennit.config import load_config
from sennit.nn.digest import TracedModel
from sennit.nn.first_values import Bounds, FirstValues
from sennit.nn.module import Model, Module
from sennit.nn.recorder import refuse
from sennit.nn.tracing import trace, trace_module

Floats: TypeAlias = NDArray[np.float32]
WeightReader: TypeAlias = Callable[[str, Bounds, Bounds], Floats | None]

_INIT_STD = 0.02


def run(
    module: Module | Callable[..., Any],
    *inputs: ArrayLike,
    weights: Mapping[str, ArrayLike] | None = None,
    seed: int = 1,
) -> Any:
    """Runs a module or a function of tensors on NumPy arrays, without dropout, and gives arrays.

    An input is floats as [tokens, features] or [sequences, tokens, features], or one array of token
    ids as [tokens] or [sequences, tokens]. An `nn.Model` gives its logits. Parameters that
    `weights` does not name get their initial values. Calling a module with arrays does the same.
    """
    arrays = [np.asarray(each) for each in inputs]
    takes_tokens = len(arrays) == 1 and arrays[0].dtype.kind in "iu"
    leading = {each.shape if takes_tokens else each.shape[:-1] for each in arrays}
    shape = leading.pop() if len(leading) == 1 else ()
    are_numbers = all(each.dtype.kind in "biuf" and each.size for each in arrays)
    if len(shape) not in (1, 2) or not are_numbers:
        given = ", ".join(f"{each.dtype} {list(each.shape)}" for each in arrays) or "nothing"
        refuse(f"nn.run takes token ids, or floats with a row for each token, not {given}")
    tokens = np.atleast_2d(arrays[0] if takes_tokens else np.zeros(shape, int))
    floats = [] if takes_tokens else [x.reshape(tokens.size, -1).astype(np.float32) for x in arrays]

    if not isinstance(module, Model):
        widths = [each.shape[1] for each in floats]
        traced = trace_module(module, tokens.shape[1], _INIT_STD, widths)
    elif takes_tokens:
        traced = trace(module, tokens.shape[1], _INIT_STD)
    else:
        refuse("an nn.Model takes token ids")
    read = _reader(traced, module.parameters() if isinstance(module, Module) else {}, weights, seed)
    rows = rows_of_tokens(tokens, tokens.shape[1])
    for index, block in enumerate(traced.blocks):
        floats = run_block(traced, index, floats, block.outputs, rows, read, seed=seed)
    results = tuple(each.reshape(*shape, -1) for each in floats)
    return results if len(results) > 1 else results[0]


def _reader(
    traced: TracedModel, parameters: Any, weights: Mapping[str, ArrayLike] | None, seed: int
) -> WeightReader:
    given = {name: np.asarray(values, np.float32) for name, values in (weights or {}).items()}
    for name, values in given.items():
        if name not in traced.shapes:
            refuse(f"weights has {name}, but the parameters are {', '.join(traced.shapes)}")
        if values.shape != traced.shapes[name]:
            refuse(f"weights has {name} as {values.shape}, but it is {traced.shapes[name]}")
    own = FirstValues(parameters, seed)
    return lambda name, *box: cut(given[name], *box) if name in given else own.read(name, *box)


def cut(whole: Floats, rows: Bounds, cols: Bounds) -> Floats:
    return np.atleast_2d(whole)[slice(*rows), slice(*cols)]


def run_block(
    traced: TracedModel,
    index: int,
    inputs: Sequence[Floats],
    wanted: Sequence[tuple[int, int]],
    rows: Rows,
    read: WeightReader,
    *,
    seed: int = 1,
) -> list[Floats]:
    """`wanted` is values of the block's graph, each with its width."""
    sequences, length = rows.tokens.shape
    settings = {
        "run": {"device": "cpu", "precision": "fp32", "seed": seed},
        "data": {"seq_len": length, "document_mask": rows.documents.size > 0},
        "train": {"steps": 1, "global_batch": sequences, "micro_batch": sequences},
    }
    values, widths = zip(*wanted, strict=True)
    config = load_config(None, settings)._core
    joined = _core.run_block(config, traced, index, inputs, values, rows, read)
    return np.hsplit(joined, np.cumsum(widths)[:-1])

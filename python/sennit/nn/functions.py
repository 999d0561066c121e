"""The ops, as functions of tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sennit._core import Activation, Refusal
from sennit.nn.recorder import recorder, refuse
from sennit.nn.rope import check_scaling, rotations
from sennit.nn.tensor import COLUMNS, Tensor, apply, as_tensor


def tokens(ahead: int = 0) -> Tensor:
    """The batch's tokens as ids, or those so many later. Past its document's end that gives 0."""
    return later_ids(ahead, of_targets=False)


def later_ids(ahead: int, of_targets: bool) -> Tensor:
    if not isinstance(ahead, int | np.integer) or not 0 <= ahead < 2**31:
        refuse(f"ahead is a number of tokens from 0 up, not {ahead!r}")
    graph = recorder().graph
    if ahead == 0:
        return Tensor(graph.targets() if of_targets else graph.tokens())
    return Tensor(graph.ahead(recorder().model, of_targets, ahead))


def constant(values: ArrayLike) -> Tensor:
    """A number, a row or a matrix that does not learn. Any op also takes a NumPy array as one."""
    return as_tensor("constant", np.asarray(values))


def positions() -> Tensor:
    """Each token's position in its sequence, as ids. Every block can ask for them."""
    return Tensor(recorder().graph.positions())


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """The table's row for each id."""
    return apply("embedding", ids, table)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp32: bool = False) -> Tensor:
    """x times the transpose of `weight`, which is outputs by inputs.

    With `fp32`, it and the arithmetic that follows from it stay in fp32 in a bf16 run too.
    """
    y = apply("linear_fp32" if fp32 else "linear", x, weight, optional=[bias])
    adapter = recorder().adapters.get(weight)
    return y if adapter is None else adapter(x, y, bias)


def rms_norm(x: Tensor, gain: Tensor, eps: float = 1e-5, *, per_head: bool = False) -> Tensor:
    """Normalises each row, or with `per_head` each of its heads, which are as wide as `gain`."""
    heads = {"head_dim": gain.features} if per_head and isinstance(gain, Tensor) else {}
    return apply("norm", x, gain, optional=[None, None], eps=eps, centered=False, **heads)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Gives each row a mean of 0 and a deviation of 1, and then its gain and bias."""
    return apply("norm", x, gain, optional=[bias, None], eps=eps, centered=True)


def normalize(x: Tensor, head_dim: int, eps: float = 1e-6) -> Tensor:
    """Divides each head by the root of `eps` plus its sum of squares, for a length of 1."""
    if not isinstance(head_dim, int | np.integer) or head_dim < 1:
        refuse(f"head_dim has to be a whole number from 1 up, not {head_dim}")
    return rms_norm(x, constant(np.full(head_dim, head_dim**-0.5)), eps / head_dim, per_head=True)


def gelu(x: Tensor) -> Tensor:
    """In its tanh form, as GPT-2 has it."""
    return apply("activation", x, optional=[None], function=Activation.gelu.value)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply("activation", x, optional=[None], function=Activation.silu.value)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return apply("activation", x, optional=[None], function=Activation.relu.value)


def tanh(x: Tensor) -> Tensor:
    """Of each element."""
    return apply("activation", x, optional=[None], function=Activation.tanh.value)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply("activation", x, optional=[None], function=Activation.sigmoid.value)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, which does not overflow."""
    return apply("activation", x, optional=[None], function=Activation.softplus.value)


def exp(x: Tensor) -> Tensor:
    """Of each element."""
    return apply("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm of each element."""
    return apply("log", x)


def sum(x: Tensor) -> Tensor:  # noqa: A001
    """Of each row, as a column."""
    return apply("sum", x)


def mean(x: Tensor) -> Tensor:
    """Of each row, as a column."""
    return sum(x) / x.features


def logsumexp(x: Tensor) -> Tensor:
    """Of each row, as a column."""
    return apply("logsumexp", x)


def softmax(x: Tensor) -> Tensor:
    """Of each row."""
    return exp(-logsumexp(x) + x)


def concat(parts: Sequence[Tensor]) -> Tensor:
    """Their features, side by side."""
    if not isinstance(parts, Sequence) or not parts:
        refuse("concat takes a list of tensors")
    joined = apply("concat", *parts, dim=COLUMNS)
    joined._require_floats("concat")
    return joined


def detach(x: Tensor) -> Tensor:
    """The same values, through which no gradient passes."""
    return apply("detach", x)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drops elements with probability `rate`, in training only.

    The mask is the same under every layout.
    """
    _check_rate(rate)
    return apply("dropout", x, rate=rate, site=recorder().random_site()) if rate else x


def rotary(
    x: Tensor,
    head_dim: int,
    theta: float = 10000,
    scaling: Mapping[str, Any] | None = None,
    *,
    features: range | None = None,
    interleaved: bool = False,
) -> Tensor:
    """RoPE: rotates the halves of each head by the token's position, as Hugging Face's Llama does.

    `scaling` is as `model.rope_scaling`. Given a range of `features`, only those of each head turn.
    With `interleaved`, each feature turns together with its neighbour, as in DeepSeek's models.
    """
    if features is None and (head_dim < 2 or head_dim % 2):
        refuse(f"rotary needs an even head_dim, not {head_dim}")
    part: dict[str, Any] = {}
    if features is not None:
        is_run = isinstance(features, range) and features.step == 1 and len(features) > 0
        if not is_run or len(features) % 2 or features.start < 0 or features.stop > head_dim:
            refuse(f"rotary rotates an even number of the {head_dim} features, not {features!r}")
        part = {"head_dim": head_dim, "first_feature": features.start}
    if not theta > 0:
        refuse(f"rotary needs a positive theta, not {theta}")
    width = head_dim if features is None else len(features)
    try:
        scaling = check_scaling(scaling, "rotary's scaling")
    except Refusal as refusal:
        refuse(str(refusal))
    rows = partial(rotations, head_dim=width, theta=theta, scaling=scaling)
    turns = Tensor(recorder().position_table(("rotary", width, theta, str(scaling)), width, rows))
    return apply("rotary", x, positions(), turns, inverse=False, interleaved=interleaved, **part)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_dim: int,
    dropout: float = 0,
    *,
    window: int = 0,
    scale: float | None = None,
    soft_cap: float = 0,
    sinks: Tensor | None = None,
    prefix: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Causal attention. Heads lie side by side, and k and v may have fewer than q (GQA).

    `head_dim` is the width of a head of q and k; v's heads, and so the result's, may have another.
    A score is `scale` (by default `head_dim ** -0.5`) times a dot product, and then
    `soft_cap * tanh(score / soft_cap)` unless that is 0. A token sees the last `window` keys, its
    own included, or with 0 all of them. `sinks` has a logit for each head, which takes its share of
    the softmax and has no value. `prefix` is rows of keys and of values that stand before those of
    every sequence, so that the queries are at an offset in longer keys.
    """
    if not isinstance(window, int | np.integer) or not 0 <= window < 2**31:
        refuse(f"a window is a number of tokens, or 0 for none, not {window!r}")
    if head_dim < 1 or head_dim % 1:
        refuse(f"head_dim has to be a whole number from 1 up, not {head_dim}")
    scale = head_dim**-0.5 if scale is None else scale
    if not isinstance(scale, Real) or not 0 < float(scale) < np.inf:
        refuse(f"attention's scale is a number above 0, not {scale!r}")
    if not isinstance(soft_cap, Real) or not 0 <= float(soft_cap) < np.inf:
        refuse(f"a soft cap is a number above 0, or 0 for none, not {soft_cap!r}")
    match prefix:
        case None | (Tensor(), Tensor()):
            pass
        case _:
            refuse("a prefix is a pair of tensors: its keys and its values")
    _check_rate(dropout)
    recorder().model.has_prefix |= prefix is not None
    return apply(
        "attention",
        q,
        k,
        v,
        optional=[sinks, *(prefix or (None, None))],
        head_dim=head_dim,
        scale=scale,
        soft_cap=soft_cap,
        window=window,
        rate=dropout,
        site=recorder().random_site(),
    )


def _check_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        refuse(f"a dropout rate is at least 0 and below 1, not {rate}")

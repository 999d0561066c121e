"""The ways to mix tokens besides attention. Like it, they are causal and keep documents apart."""

import numpy as np

from sennit.nn import functions, init
from sennit.nn.layers import Linear, RMSNorm
from sennit.nn.module import Module
from sennit.nn.recorder import refuse
from sennit.nn.tensor import Parameter, Tensor, apply, as_tensor

_MOST_SHIFT = 63


def causal_conv(x: Tensor, weight: Tensor) -> Tensor:
    """A weighted sum of each feature over the last few tokens, with zeros before the first.

    `weight` has a row for each feature, and a column for each of up to 64 tokens, the current last.
    """
    return apply("causal_conv", x, weight, optional=[None])


def token_shift(x: Tensor, by: int = 1) -> Tensor:
    """Gives each token the row of the token so many before it, or zeros if there is none."""
    if not isinstance(by, int | np.integer) or not 0 < by <= _MOST_SHIFT:
        refuse(f"token_shift goes back from 1 to {_MOST_SHIFT} tokens, not {by!r}")
    x = as_tensor("token_shift", x)
    return causal_conv(x, functions.constant(np.eye(1, by + 1).repeat(x.features, axis=0)))


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    head_dim: int,
    *,
    scale: float | None = None,
) -> Tensor:
    """Linear attention by the gated delta rule. Time and memory grow with the length alone.

    Each head of v has a state S. A token sets `S = exp(log_decay) S`, then
    `S += beta k^T (v - k S)`, and gives `scale q S`. `log_decay`, which is at most 0, and `beta`
    have a column for each head of v. q and k may have fewer heads, each `head_dim` wide (at most
    256), and k's should have a length of 1: see `normalize`. `scale` is by default
    `head_dim ** -0.5`.
    """
    if not isinstance(head_dim, int | np.integer) or head_dim < 1:
        refuse(f"head_dim has to be a whole number from 1 up, not {head_dim}")
    scale = head_dim**-0.5 if scale is None else scale
    return apply("delta_rule", q, k, v, log_decay, beta, head_dim=head_dim, scale=scale)


class CausalConv(Module):
    """`causal_conv` over `width` tokens. The tensor ranks split its features, by `heads`."""

    def __init__(self, features: int, width: int = 4, *, heads: int | None = None) -> None:
        bound = max(width, 1) ** -0.5
        spread = init.uniform(-bound, bound)
        self.weight = Parameter(features, width, split="rows", heads=heads, init=spread)

    def forward(self, x: Tensor) -> Tensor:
        return causal_conv(x, self.weight)


class GatedDeltaNet(Module):
    """A layer of linear attention, as Qwen3.5 has it in place of most of its attention.

    It has `delta_rule` between short convolutions and a gated norm, and is split by heads.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        key_heads: int | None = None,
        *,
        head_dim: int = 128,
        value_dim: int | None = None,
        conv_width: int = 4,
        eps: float = 1e-6,
    ) -> None:
        key_heads, value_dim = key_heads or heads, value_dim or head_dim
        sizes = [(key_heads, head_dim), (key_heads, head_dim), (heads, value_dim)]
        self.q, self.k, self.v, self.gate, self.beta, self.decay = (
            Linear(hidden, n * dim, split="column", heads=n)
            for n, dim in (*sizes, (heads, value_dim), (heads, 1), (heads, 1))
        )
        self.q_conv, self.k_conv, self.v_conv = (
            CausalConv(n * dim, conv_width, heads=n) for n, dim in sizes
        )
        self.decay_bias = Parameter(heads, mean=1, init_scale=0, split="columns", heads=heads)
        self.log_rate = Parameter(heads, split="columns", heads=heads, init=_spread_rates)
        self.norm = RMSNorm(value_dim, eps, per_head=True)
        self.out = Linear(heads * value_dim, hidden, split="row", heads=heads)
        self.head_dim = head_dim

    def forward(self, x: Tensor) -> Tensor:
        silu, dim = functions.silu, self.head_dim
        q = functions.normalize(silu(self.q_conv(self.q(x))), dim)
        k = functions.normalize(silu(self.k_conv(self.k(x))), dim)
        v = silu(self.v_conv(self.v(x)))
        step = functions.softplus(self.decay(x).float() + self.decay_bias)
        log_decay = step * -functions.exp(self.log_rate.float())
        mixed = delta_rule(q, k, v, log_decay, functions.sigmoid(self.beta(x).float()), dim)
        return self.out(self.norm(mixed) * silu(self.gate(x)))


def _spread_rates(random: "np.random.Generator", shape: tuple[int, ...]) -> np.ndarray:
    """Some heads start with a long memory, and most with a short one."""
    return np.log(random.uniform(0.01, 16, shape))

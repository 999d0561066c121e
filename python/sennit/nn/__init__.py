"""For model authors, who write forward code alone: no backward pass, and no communication."""

import typing as _typing

from sennit.nn import init
from sennit.nn.balancing import LoadBalancer
from sennit.nn.conditions import clamp, where
from sennit.nn.experts import Experts, GroupedLinear, Router
from sennit.nn.functions import (
    attention,
    concat,
    constant,
    detach,
    dropout,
    embedding,
    exp,
    gelu,
    layer_norm,
    linear,
    log,
    logsumexp,
    mean,
    normalize,
    positions,
    relu,
    rms_norm,
    rotary,
    sigmoid,
    silu,
    softmax,
    softplus,
    sum,  # noqa: A004
    tanh,
    tokens,
)
from sennit.nn.heads import join_heads, repeat_heads, split_heads, sum_heads
from sennit.nn.layers import MLP, Attention, Embedding, LayerNorm, Linear, RMSNorm
from sennit.nn.losses import add_loss, column, cross_entropy, document_sum, metric, sequence_sum
from sennit.nn.module import Model, Module, label
from sennit.nn.parametrisation import mup
from sennit.nn.recurrence import CausalConv, GatedDeltaNet, causal_conv, delta_rule, token_shift
from sennit.nn.routing import combine, dispatch, grouped_linear, take, top_k
from sennit.nn.running import run
from sennit.nn.tensor import Parameter, Tensor
from sennit.nn.unsupported import refuse_name as _refuse_name

__all__ = [
    "MLP",
    "Attention",
    "CausalConv",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "LoadBalancer",
    "Model",
    "Module",
    "Parameter",
    "RMSNorm",
    "Router",
    "Tensor",
    "add_loss",
    "attention",
    "causal_conv",
    "clamp",
    "column",
    "combine",
    "concat",
    "constant",
    "cross_entropy",
    "delta_rule",
    "detach",
    "dispatch",
    "document_sum",
    "dropout",
    "embedding",
    "exp",
    "gelu",
    "grouped_linear",
    "init",
    "join_heads",
    "label",
    "layer_norm",
    "linear",
    "log",
    "logsumexp",
    "mean",
    "metric",
    "mup",
    "normalize",
    "positions",
    "relu",
    "repeat_heads",
    "rms_norm",
    "rotary",
    "run",
    "sequence_sum",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "split_heads",
    "sum",
    "sum_heads",
    "take",
    "tanh",
    "token_shift",
    "tokens",
    "top_k",
    "where",
]

if not _typing.TYPE_CHECKING:  # or mypy would take any name

    def __getattr__(name):
        _refuse_name("sennit.nn", name)

"""For model authors, who write forward code alone: no backward pass, and no communication."""

from sennit.nn.functions import (
    attention,
    dropout,
    embedding,
    gelu,
    layer_norm,
    linear,
    positions,
    relu,
    rms_norm,
    rotary,
    silu,
    tanh,
)
from sennit.nn.layers import Attention, Embedding, LayerNorm, Linear, RMSNorm
from sennit.nn.module import Model, Module
from sennit.nn.tensor import Parameter, Tensor

__all__ = [
    "Attention",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Model",
    "Module",
    "Parameter",
    "RMSNorm",
    "Tensor",
    "attention",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "positions",
    "relu",
    "rms_norm",
    "rotary",
    "silu",
    "tanh",
]

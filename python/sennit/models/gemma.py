"""Gemma 2 and 3: a norm on both sides of each branch, and windows on most layers.

Gemma 2 caps its scores and logits. Gemma 3 normalises q and k instead, and its windowed layers have
a RoPE base of their own.
"""

import math
from collections.abc import Sequence

from sennit import Refusal, Shape, nn
from sennit.models import llama
from sennit.models.family import Family, Settings, every, for_each_layer
from sennit.models.llama import LayerType, window_of

GEMMA3_LAYERS: Sequence[LayerType] = tuple(every(6, "full_attention", "sliding_attention"))


def norm(c: Shape, features: int = 0, per_head: bool = False) -> nn.RMSNorm:
    return nn.RMSNorm(features or c.hidden, c.norm_eps, per_head=per_head, zero_centered=True)


class Embed(nn.Embedding):
    def forward(self, ids: nn.Tensor) -> nn.Tensor:
        return super().forward(ids) * math.sqrt(self.weight.features)


class Block(nn.Module):
    def __init__(self, c: Shape, attention: nn.Attention) -> None:
        self.attention_norm, self.attention, self.attention_out_norm = norm(c), attention, norm(c)
        self.mlp_norm = norm(c)
        self.mlp = nn.MLP(c.hidden, c.ffn, activation=nn.gelu)
        self.mlp_out_norm = norm(c)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.attention_out_norm(self.attention(self.attention_norm(x)))
        return x + self.mlp_out_norm(self.mlp(self.mlp_norm(x)))


class Head(llama.Head):
    def __init__(self, c: Shape, embed: nn.Embedding, cap: float | None) -> None:
        super().__init__(c, embed)
        self.norm, self.cap = norm(c), cap

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        logits = super().forward(x)
        return self.cap * nn.tanh(logits / self.cap) if self.cap else logits


class Gemma2(nn.Model):
    def __init__(
        self,
        c: Shape,
        *,
        layer_types: Sequence[LayerType] = ("sliding_attention", "full_attention"),
        query_pre_attn_scalar: float = 256,
        attn_logit_softcapping: float | None = 50.0,
        final_logit_softcapping: float | None = 30.0,
        attention_bias: bool = False,
    ) -> None:
        def attention(kind: LayerType) -> nn.Attention:
            return llama.make_attention(
                c,
                attention_bias,
                out_bias=attention_bias,
                window=window_of(c, kind),
                scale=query_pre_attn_scalar**-0.5,
                soft_cap=attn_logit_softcapping or 0,
            )

        self.embed = Embed(c.vocab, c.hidden)
        self.blocks = [Block(c, attention(kind)) for kind in for_each_layer(layer_types, c.layers)]
        self.head = Head(c, self.embed, final_logit_softcapping)


class Gemma3(nn.Model):
    def __init__(
        self,
        c: Shape,
        *,
        layer_types: Sequence[LayerType] = GEMMA3_LAYERS,
        query_pre_attn_scalar: float = 256,
        rope_local_base_freq: float = 10000.0,
        final_logit_softcapping: float | None = None,
        attention_bias: bool = False,
    ) -> None:
        def attention(kind: LayerType) -> nn.Attention:
            local = {"rope_theta": rope_local_base_freq, "rope_scaling": None}
            made = llama.make_attention(
                c,
                attention_bias,
                out_bias=attention_bias,
                scale=query_pre_attn_scalar**-0.5,
                **(local if kind == "sliding_attention" else {"window": 0}),
            )
            made.q_norm, made.k_norm = (norm(c, c.head_dim, per_head=True) for _ in "qk")
            return made

        self.embed = Embed(c.vocab, c.hidden)
        self.blocks = [Block(c, attention(kind)) for kind in for_each_layer(layer_types, c.layers)]
        self.head = Head(c, self.embed, final_logit_softcapping)


def read_gemma3(settings: Settings) -> None:
    """transformers 5 keeps RoPE's settings by the type of layer."""
    if not settings.get("layer_types"):
        interval = settings.get("sliding_window_pattern", 6)
        settings["layer_types"] = every(interval, "full_attention", "sliding_attention")
    by_type = settings.pop("rope_parameters", None) or {}
    local = dict(by_type.get("sliding_attention") or {})
    if "rope_theta" in local:
        settings["rope_local_base_freq"] = local.pop("rope_theta")
    if local not in ({}, {"rope_type": "default"}):
        raise Refusal("RoPE scaling is implemented only for the layers without a window")
    settings["rope_parameters"] = by_type.get("full_attention")


NAMES = {
    **llama.NAMES,
    **llama.MLP_NAMES,
    "blocks.#.attention_out_norm": "model.layers.#.post_attention_layernorm",
    "blocks.#.mlp_norm": "model.layers.#.pre_feedforward_layernorm",
    "blocks.#.mlp_out_norm": "model.layers.#.post_feedforward_layernorm",
}
KEYS = llama.KEYS | {"sliding_window": "sliding_window"}
DEFAULTS = {"norm_eps": 1e-6, "tie_embeddings": True, "sliding_window": 4096}
# The text_config of a published Gemma 3 leaves out most of these.
SIZES = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
FIXED = {"hidden_activation": "gelu_pytorch_tanh", "partial_rotary_factor": 1.0}

FAMILIES = {
    "gemma2": Family(
        model=Gemma2,
        defaults=DEFAULTS,
        architecture="Gemma2ForCausalLM",
        names=NAMES,
        keys=KEYS,
        unstated=SIZES | {"vocab_size": 256000, "max_position_embeddings": 8192},
        fixed=FIXED,
    ),
    "gemma3": Family(
        model=Gemma3,
        defaults=DEFAULTS | {"rope_theta": 1e6},
        architecture="Gemma3ForCausalLM",
        model_types=("gemma3_text",),
        names=NAMES,
        keys=KEYS,
        unstated=SIZES | {"vocab_size": 262208, "max_position_embeddings": 131072},
        fixed=FIXED | {"attn_logit_softcapping": None},
        read=read_gemma3,
    ),
}

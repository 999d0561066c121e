"""Llama and Mistral. Qwen2 adds biases on q, k and v, and Qwen3 norms of q and k instead."""

from collections.abc import Sequence
from typing import Any, Literal

from sennit import Shape, nn
from sennit.models.family import Family

LayerType = Literal["sliding_attention", "full_attention"]


def window_of(c: Shape, kind: LayerType) -> int:
    """For a family whose `layer_types` give only some layers the sliding window."""
    return c.sliding_window if kind == "sliding_attention" else 0


def make_attention(
    c: Shape,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    qk_norm_per_head: bool = True,
    **others: Any,
) -> nn.Attention:
    """`others` are keywords of `nn.Attention`, over those that the shape gives."""
    options: dict[str, Any] = {
        "head_dim": c.head_dim,
        "rotary": True,
        "rope_theta": c.rope_theta,
        "rope_scaling": c.rope_scaling,
        "qk_norm_eps": c.norm_eps if qk_norm else None,
        "qk_norm_per_head": qk_norm_per_head,
        "qkv_bias": qkv_bias,
        "dropout": c.dropout,
        "window": c.sliding_window,
    }
    return nn.Attention(c.hidden, c.heads, c.kv_heads, **(options | others))


class Block(nn.Module):
    def __init__(
        self,
        c: Shape,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        *,
        attention: nn.Module | None = None,
        mlp_bias: bool = False,
    ) -> None:
        self.attention_norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.attention = attention or make_attention(c, qkv_bias, qk_norm)
        self.mlp_norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.gate = nn.Linear(c.hidden, c.ffn, bias=mlp_bias, split="column")
        self.up = nn.Linear(c.hidden, c.ffn, bias=mlp_bias, split="column")
        self.down = nn.Linear(c.ffn, c.hidden, bias=mlp_bias, split="row")

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.attention(self.attention_norm(x))
        h = self.mlp_norm(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))


class Head(nn.Module):
    def __init__(self, c: Shape, embed: nn.Embedding) -> None:
        self.norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.out = nn.Linear(c.hidden, c.vocab, split="column")
        if c.tie_embeddings:
            self.out.weight = embed.weight

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.out(self.norm(x))


class Decoder(nn.Model):
    """Llama's embedding and head, around any blocks."""

    embed: nn.Embedding
    head: Head

    def __init__(self, c: Shape, blocks: Sequence[nn.Module]) -> None:
        self.embed = nn.Embedding(c.vocab, c.hidden)
        self.blocks = blocks
        self.head = Head(c, self.embed)


class Llama(Decoder):
    qkv_bias = qk_norm = False

    def __init__(self, c: Shape, *, attention_bias: bool = False, mlp_bias: bool = False) -> None:
        def block() -> Block:
            biased = self.qkv_bias or attention_bias
            attention = make_attention(c, biased, self.qk_norm, out_bias=attention_bias)
            return Block(c, attention=attention, mlp_bias=mlp_bias)

        super().__init__(c, [block() for _ in range(c.layers)])


class Mistral(Llama):
    def __init__(self, c: Shape) -> None:
        super().__init__(c)


class Qwen2(Llama):
    qkv_bias = True

    def __init__(self, c: Shape) -> None:
        super().__init__(c)


class Qwen3(Llama):
    qk_norm = True

    def __init__(self, c: Shape, *, attention_bias: bool = False) -> None:
        super().__init__(c, attention_bias=attention_bias)


NAMES: dict[str, str] = {
    "embed": "model.embed_tokens",
    "blocks.#.attention_norm": "model.layers.#.input_layernorm",
    "blocks.#.attention.q": "model.layers.#.self_attn.q_proj",
    "blocks.#.attention.k": "model.layers.#.self_attn.k_proj",
    "blocks.#.attention.v": "model.layers.#.self_attn.v_proj",
    "blocks.#.attention.q_norm": "model.layers.#.self_attn.q_norm",
    "blocks.#.attention.k_norm": "model.layers.#.self_attn.k_norm",
    "blocks.#.attention.out": "model.layers.#.self_attn.o_proj",
    "blocks.#.mlp_norm": "model.layers.#.post_attention_layernorm",
    "blocks.#.gate": "model.layers.#.mlp.gate_proj",
    "blocks.#.up": "model.layers.#.mlp.up_proj",
    "blocks.#.down": "model.layers.#.mlp.down_proj",
    "head.norm": "model.norm",
    "head.out": "lm_head",
}
# For blocks that have an `nn.MLP`.
MLP_NAMES: dict[str, str] = {
    f"blocks.#.mlp.{x}": NAMES[f"blocks.#.{x}"] for x in ("gate", "up", "down")
}
KEYS: dict[str, str] = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "dropout": "attention_dropout",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "init_std": "initializer_range",
}
UNSTATED = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
FIXED: dict[str, Any] = {"hidden_act": "silu", "partial_rotary_factor": 1.0}
QWEN_DEFAULTS = {"norm_eps": 1e-6, "rope_theta": 1e6}
QWEN_FIXED = FIXED | {"use_sliding_window": False}

FAMILIES = {
    "llama": Family(
        model=Llama,
        architecture="LlamaForCausalLM",
        names=NAMES,
        keys=KEYS,
        unstated=UNSTATED,
        fixed=FIXED,
    ),
    "mistral": Family(
        model=Mistral,
        defaults={"sliding_window": 4096},
        architecture="MistralForCausalLM",
        names=NAMES,
        keys=KEYS | {"sliding_window": "sliding_window"},
        unstated=UNSTATED | {"num_key_value_heads": 8},
        fixed=FIXED,
    ),
    "qwen2": Family(
        model=Qwen2,
        defaults=QWEN_DEFAULTS,
        architecture="Qwen2ForCausalLM",
        names=NAMES,
        keys=KEYS,
        unstated=UNSTATED | {"num_key_value_heads": 32},
        fixed=QWEN_FIXED,
    ),
    "qwen3": Family(
        model=Qwen3,
        defaults=QWEN_DEFAULTS,
        architecture="Qwen3ForCausalLM",
        names=NAMES,
        keys=KEYS,
        unstated=UNSTATED | {"num_key_value_heads": 32, "head_dim": 128},
        fixed=QWEN_FIXED,
    ),
}

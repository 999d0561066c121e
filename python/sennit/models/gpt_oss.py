"""gpt-oss: attention with sinks and a window on every other layer, and experts with biases."""

from collections.abc import Sequence

from sennit import Shape, nn
from sennit.models import llama, moe
from sennit.models.family import Family, Settings, Stored, for_each_layer
from sennit.models.llama import LayerType, window_of


class Experts(nn.Module):
    """Their gate is clamped, and its SiLU sharpened by `alpha`."""

    def __init__(self, c: Shape, limit: float, alpha: float) -> None:
        self.gate_up = nn.GroupedLinear(c.experts, c.hidden, 2 * c.expert_ffn, bias=True)
        self.down = nn.GroupedLinear(c.experts, c.expert_ffn, c.hidden, bias=True)
        self.ffn, self.limit, self.alpha = c.expert_ffn, limit, alpha

    def forward(self, x: nn.Tensor, chosen: nn.Tensor, gates: nn.Tensor) -> nn.Tensor:
        both = self.gate_up(nn.dispatch(x, chosen))
        gate = nn.clamp(both[:, : self.ffn], high=self.limit)
        up = nn.clamp(both[:, self.ffn :], -self.limit, self.limit)
        return nn.combine(self.down(nn.silu(self.alpha * gate) * ((up + 1) / self.alpha)), gates)


class GptOss(llama.Decoder):
    def __init__(
        self,
        c: Shape,
        *,
        layer_types: Sequence[LayerType] = ("sliding_attention", "full_attention"),
        swiglu_limit: float = 7.0,
        swiglu_alpha: float = 1.702,
        attention_bias: bool = True,
    ) -> None:
        def block(kind: LayerType) -> nn.Module:
            window = window_of(c, kind)
            attention = llama.make_attention(
                c, attention_bias, out_bias=attention_bias, window=window, sinks=True
            )
            router = nn.Router(c.hidden, c.experts, c.experts_per_token, bias=True)
            return moe.MixtureBlock(c, attention, router, Experts(c, swiglu_limit, swiglu_alpha))

        super().__init__(c, [block(kind) for kind in for_each_layer(layer_types, c.layers)])


def read(settings: Settings) -> None:
    if not settings.get("rope_scaling") and not settings.get("rope_parameters"):
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        settings["rope_scaling"] = yarn | {"truncate": False}


def write(settings: Settings, _shape: Shape) -> None:
    """Without a `rope_scaling`, transformers takes YaRN."""
    settings["rope_scaling"] = settings["rope_scaling"] or {"rope_type": "default"}


def stacked(name: str, **layout: bool) -> Stored:
    return Stored(f"model.layers.#.mlp.experts.{name}", stacked=True, **layout)


FAMILIES = {
    "gpt_oss": Family(
        model=GptOss,
        defaults={"rope_theta": 150000.0, "sliding_window": 128},
        architecture="GptOssForCausalLM",
        names={
            **llama.NAMES,
            "blocks.#.attention.sinks": "model.layers.#.self_attn.sinks",
            "blocks.#.router": "model.layers.#.mlp.router",
            "blocks.#.experts.gate_up.weight": stacked(
                "gate_up_proj", transposed=True, interleaved=True
            ),
            "blocks.#.experts.gate_up.bias": stacked("gate_up_proj_bias", interleaved=True),
            "blocks.#.experts.down.weight": stacked("down_proj", transposed=True),
            "blocks.#.experts.down.bias": stacked("down_proj_bias"),
        },
        keys=moe.ALL_SPARSE_KEYS
        | {"experts": "num_local_experts", "sliding_window": "sliding_window"},
        unstated={
            "head_dim": 64,
            "num_key_value_heads": 8,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "intermediate_size": 2880,
        },
        fixed=llama.FIXED,
        read=read,
        write=write,
    )
}

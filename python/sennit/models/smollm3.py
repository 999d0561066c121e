"""SmolLM3: a Llama in which every fourth layer has no RoPE (NoPE)."""

from collections.abc import Sequence
from typing import Literal

from sennit import Shape, nn
from sennit.models import llama
from sennit.models.family import Family, Settings, every, for_each_layer
from sennit.models.llama import LayerType, window_of


class SmolLM3(llama.Decoder):
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""

    def __init__(
        self,
        c: Shape,
        *,
        no_rope_layers: Sequence[Literal[0, 1]] = (1, 1, 1, 0),
        layer_types: Sequence[LayerType] = ("full_attention",),
        attention_bias: bool = False,
        mlp_bias: bool = False,
    ) -> None:
        def block(rotary: int, kind: LayerType) -> nn.Module:
            window = window_of(c, kind)
            attention = llama.make_attention(
                c, attention_bias, out_bias=attention_bias, rotary=bool(rotary), window=window
            )
            return llama.Block(c, attention=attention, mlp_bias=mlp_bias)

        kinds = for_each_layer(layer_types, c.layers)
        super().__init__(c, list(map(block, for_each_layer(no_rope_layers, c.layers), kinds)))


def read(settings: Settings) -> None:
    if not settings.get("no_rope_layers"):
        settings["no_rope_layers"] = every(settings.get("no_rope_layer_interval", 4), 0, 1)
    if not settings.get("layer_types") and settings.get("use_sliding_window"):
        kinds = [
            "full_attention" if has else "sliding_attention" for has in settings["no_rope_layers"]
        ]
        settings["layer_types"] = kinds


def write(settings: Settings, _shape: Shape) -> None:
    settings["use_sliding_window"] = "sliding_attention" in settings["layer_types"]


FAMILIES = {
    "smollm3": Family(
        model=SmolLM3,
        defaults={"norm_eps": 1e-6, "rope_theta": 2e6, "tie_embeddings": True},
        architecture="SmolLM3ForCausalLM",
        names=llama.NAMES,
        keys=llama.KEYS | {"sliding_window": "sliding_window"},
        unstated={"num_key_value_heads": 4},
        fixed=llama.FIXED,
        read=read,
        write=write,
    )
}

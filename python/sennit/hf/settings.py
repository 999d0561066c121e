"""Between config.json and our family and shape."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from sennit._core import Refusal
from sennit.hf.tensors import check_quantization
from sennit.models.families import FAMILIES, model_types
from sennit.models.family import Family, for_each_layer
from sennit.models.shape import Shape
from sennit.nn.rope import check_scaling

# transformers heeds these in any model, though it writes none of them by itself.
_ALWAYS_FIXED = {"is_causal": True, "per_layer_config": None, "transformers_weights": None}
# Which of these a file has depends on the version of transformers that wrote it.
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
# The arguments that have an entry for each layer.
BY_LAYER = ("layer_types", "no_rope_layers")
_TIED = "tie_word_embeddings"


class Published(NamedTuple):
    family: str
    shape: dict[str, Any]
    args: dict[str, Any]


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the text model, which in a multimodal config.json are a part of their own."""
    text = settings.get("text_config")
    if not isinstance(text, dict):
        return dict(settings)
    ids = {
        k: v for k, v in settings.items() if k in ("bos_token_id", "eos_token_id") and v is not None
    }
    tied = {_TIED: settings[_TIED] or text.get(_TIED, False)} if _TIED in settings else {}
    return {"model_type": f"{settings.get('model_type')}_text"} | text | ids | tied


def read_settings(
    settings: Mapping[str, Any], where: str, overridden: Mapping[str, Any]
) -> Published:
    """A setting that we do not implement is refused. `overridden` is the config's shape keys."""
    check_quantization(settings.get("quantization_config"), where)
    flat = text_settings(settings)
    kind = flat.get("model_type")
    name = next((name for name in FAMILIES if kind in model_types(name)), None)
    if name is None:
        known = ", ".join(each for name in FAMILIES for each in model_types(name))
        raise Refusal(f"{where}: the model_type {kind!r} is not implemented; these are: {known}")
    family = FAMILIES[name]
    if counts := [flat[key] for key in _EXPERT_COUNTS if key in flat]:
        if counts[0] != counts[-1]:
            raise Refusal(f"{where}: {' and '.join(_EXPERT_COUNTS)} differ; remove one")
        flat |= dict.fromkeys(_EXPERT_COUNTS, counts[0])
    flat = {**family.unstated, **flat, "overridden": list(overridden)}
    try:
        family.read(flat)
    except Refusal as refusal:
        raise Refusal(f"{where}: {refusal}") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise Refusal(
            f"{where}: a setting of RoPE or of the layers is malformed ({error})"
        ) from None

    shape = dict(family.defaults)
    if "rope_theta" in family.keys:
        shape["rope_scaling"] = _take_rope(flat, where, "rope_scaling" in overridden)
    _check_implemented(name, flat, where)
    for ours, theirs in family.keys.items():
        if (value := flat.get(theirs)) is not None:
            shape[ours] = _checked(ours, value, f"{where}: {theirs}")
        elif theirs in flat and ours == "sliding_window":
            shape[ours] = 0
        elif (value := family.unstated.get(theirs)) is not None and ours != "kv_heads":
            shape[ours] = value
    if "layer_types" not in family.keywords:
        _check_layer_types(flat.get("layer_types") or [], shape, where)
    return Published(name, shape, _read_args(family, flat))


def _check_implemented(name: str, settings: Mapping[str, Any], where: str) -> None:
    for key, value in {**FAMILIES[name].fixed, **_ALWAYS_FIXED}.items():
        if settings.get(key, value) != value:
            raise Refusal(f"{where}: {key} is {settings[key]!r}, and only {value!r} is implemented")
    if settings.get("use_bidirectional_attention"):
        raise Refusal(f"{where}: use_bidirectional_attention is set, and attention here is causal")
    if isinstance(code := settings.get("auto_map"), dict) and "AutoModelForCausalLM" in code:
        raise Refusal(
            f"{where}: auto_map names custom model code, which is never run; remove it if "
            f"the model is a plain {name}"
        )


def _read_args(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """To transformers, a list that is null is one that is left out."""
    return {
        key: settings[key]
        for key, keyword in family.keywords.items()
        if key in settings and not (settings[key] is None and isinstance(keyword.default, tuple))
    }


def _take_rope(settings: dict[str, Any], where: str, overridden: bool) -> dict[str, Any] | None:
    """The scaling. What else transformers 5 keeps with it moves to where transformers 4 has it."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, dict):
        raise Refusal(f"{where}: {key} cannot be {rope!r}")
    moved = {k: v for k, v in rope.items() if k in ("rope_theta", "partial_rotary_factor")}
    settings |= moved
    scaling = {k: v for k, v in rope.items() if k not in moved}
    if scaling.get("rope_type", scaling.get("type")) in ("llama3", "yarn"):
        original = "original_max_position_embeddings"
        scaling.setdefault(original, settings.get("max_position_embeddings"))
        scaling[original] = settings.get(original, scaling[original])  # this one wins
    return None if overridden else check_scaling(scaling, f"{where}: {key}")


def _check_layer_types(kinds: object, shape: Mapping[str, Any], where: str) -> None:
    ours = "sliding_attention" if shape.get("sliding_window") else "full_attention"
    if not isinstance(kinds, list) or any(kind != ours for kind in kinds):
        raise Refusal(f"{where}: layer_types is implemented only where every one is {ours!r}")


def _checked(key: str, value: object, where: str) -> object:
    kind = Shape.__annotations__[key]
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and type(value) is int and 0 < value < 2**31:
        return value
    if kind is float and isinstance(value, int | float):
        fits = 0 <= value < 1 if key == "dropout" else 0 < value < 1e30
        if fits:
            return float(value)
    raise Refusal(f"{where} cannot be {value!r}")


def write_settings(
    name: str, shape: Shape, args: Mapping[str, Any], dtype: str, token_ids: Mapping[str, Any]
) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read, if both have the family."""
    family, ours = FAMILIES[name], asdict(shape)
    settings: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": model_types(name)[0],
    }
    settings |= {**family.fixed, **family.complete_args(name, args)}
    settings |= {theirs: ours[key] for key, theirs in family.keys.items()}
    settings |= {
        key: for_each_layer(settings[key], shape.layers) for key in BY_LAYER if key in settings
    }
    if "rope_theta" in family.keys:
        settings["rope_scaling"] = shape.rope_scaling
    if "sliding_window" in family.keys:
        slides = "sliding_attention" in settings.get("layer_types", ())
        settings["sliding_window"] = shape.sliding_window or (
            shape.max_positions if slides else None
        )
    family.write(settings, shape)
    return settings | {"dtype": dtype, "torch_dtype": dtype, **token_ids}

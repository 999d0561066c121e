"""A tiny model of each of the newer families, as changes to the tiny config."""


def _family(name, keys=None, **args):
    shape = {f"model.{key}": value for key, value in (keys or {}).items()}
    return {"model.family": name} | shape | {f"model.args.{k}": v for k, v in args.items()}


_EXPERTS = {"experts": 4, "experts_per_token": 2, "expert_ffn": 11, "ffn": None}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "partial_rotary_factor": 0.5,
}
_WINDOWS = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}

FAMILIES = {
    "llama": _family("llama", attention_bias=True, mlp_bias=True),
    "olmo2": _family("olmo2"),
    "smollm3": _family("smollm3", no_rope_layers=[1, 0]),
    "gemma2": _family(
        "gemma2",
        {"sliding_window": 5},
        query_pre_attn_scalar=6,
        attn_logit_softcapping=2,
        final_logit_softcapping=3,
    ),
    "gemma3": _family(
        "gemma3",
        {"sliding_window": 5},
        layer_types=_WINDOWS,
        query_pre_attn_scalar=6,
        rope_local_base_freq=30,
    ),
    "gpt_oss": _family("gpt_oss", _EXPERTS | {"sliding_window": 5}, swiglu_limit=70),
    "qwen3_5": _family("qwen3_5", **_HYBRID),
    "qwen3_5_moe": _family("qwen3_5_moe", _EXPERTS, **_HYBRID, shared_expert_intermediate_size=13),
    "deepseek_v3": _family(
        "deepseek_v3",
        _EXPERTS | {"ffn": 23, "kv_heads": None, "rope_scaling": YARN | {"mscale_all_dim": 1}},
        q_lora_rank=10,
        kv_lora_rank=9,
        qk_rope_head_dim=4,
        v_head_dim=6,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
    ),
}


def with_steady_norms(settings):
    """For comparing gradients between layouts or precisions.

    At a document's start, a narrow linear attention head's output can be near zero. Its norm then
    magnifies rounding so much that the last bit of the weights moves the gradients by up to 1e-4.
    """
    if "linear_attention" not in settings.get("model.args.layer_types", ()):
        return settings
    return settings | {"model.norm_eps": 0.05}


def with_every_expert(settings):
    """For bf16, in which any rounding may tip a choice."""
    if "model.experts" not in settings:
        return settings
    groups = {"model.args.n_group": 1} if "model.args.n_group" in settings else {}
    return settings | groups | {"model.experts_per_token": settings["model.experts"]}

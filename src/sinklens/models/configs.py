"""From each family's transformers config to TransformerLens's. What is not mapped is refused."""

import math
from collections.abc import Callable
from typing import Any

from sinklens.errors import SinklensError

Settings = dict[str, Any]

_ACTIVATIONS = {
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    # One function under three names; torch has a fused kernel for it.
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "gelu_pytorch_tanh": "gelu_pytorch_tanh",
}


def gpt2(config: Any) -> Settings:
    return _shape(config, config.activation_function) | {
        "original_architecture": "GPT2LMHeadModel",
        "d_mlp": config.n_inner or 4 * config.n_embd,
        "eps": config.layer_norm_epsilon,
        "use_attn_scale": config.scale_attn_weights,
        "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
    }


def pythia(config: Any) -> Settings:
    shape = _shape(config, config.hidden_act)
    return {
        **shape,
        **_rotary(config.rope_parameters, ["default"]),
        "original_architecture": "GPTNeoXForCausalLM",
        "d_mlp": config.intermediate_size,
        "eps": config.layer_norm_eps,
        "parallel_attn_mlp": config.use_parallel_residual,
        "rotary_dim": int(shape["d_head"] * config.rope_parameters["partial_rotary_factor"]),
    }


def llama(config: Any) -> Settings:
    if config.mlp_bias:
        raise _unmapped("mlp_bias", True)
    return {
        **_gated(config, config.hidden_act, config.rope_parameters),
        **_rotary(config.rope_parameters, ["default", "llama3", "linear", "yarn"]),
        "original_architecture": "LlamaForCausalLM",
    }


def qwen2(config: Any) -> Settings:
    return {
        **_gated(config, config.hidden_act, config.rope_parameters),
        **_rotary(config.rope_parameters, ["default", "yarn"]),
        **_window(config),
        "original_architecture": "Qwen2ForCausalLM",
    }


def gemma3(config: Any) -> Settings:
    for setting in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if value := getattr(config, setting, None):
            raise _unmapped(setting, value)
    rope = config.rope_parameters
    settings = {
        **_gated(config, config.hidden_activation, rope["full_attention"]),
        **_rotary(rope["full_attention"], ["default", "linear"]),
        **_window(config),
        "original_architecture": "Gemma3ForCausalLM",
        "rotary_base_local": _rotary(rope["sliding_attention"], ["default"])["rotary_base"],
        "attn_scale": math.sqrt(config.query_pre_attn_scalar),
        "use_qk_norm": True,
        "use_normalization_before_and_after": True,
    }
    if config.final_logit_softcapping:
        settings["output_logits_soft_cap"] = config.final_logit_softcapping
    return settings


def _shape(config: Any, activation: str) -> Settings:
    if activation not in _ACTIVATIONS:
        raise _unmapped("activation function", activation)
    n_heads = config.num_attention_heads
    return {
        "n_layers": config.num_hidden_layers,
        "n_heads": n_heads,
        "n_ctx": config.max_position_embeddings,
        "d_model": config.hidden_size,
        "d_head": getattr(config, "head_dim", None) or config.hidden_size // n_heads,
        "d_vocab": config.vocab_size,
        "act_fn": _ACTIVATIONS[activation],
    }


def _gated(config: Any, activation: str, rope: Settings) -> Settings:
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise _unmapped("partial_rotary_factor", rope["partial_rotary_factor"])
    return _shape(config, activation) | {
        "d_mlp": config.intermediate_size,
        "eps": config.rms_norm_eps,
        "n_key_value_heads": config.num_key_value_heads,
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
    }


def _window(config: Any) -> Settings:
    kinds = {"full_attention": "global", "sliding_attention": "local"}
    for kind in config.layer_types:
        if kind not in kinds or (kinds[kind] == "local" and not config.sliding_window):
            raise _unmapped("layer type", kind)
    if "sliding_attention" not in config.layer_types:
        return {}
    return {
        "use_local_attn": True,
        "window_size": config.sliding_window,
        "attn_types": [kinds[kind] for kind in config.layer_types],
    }


def _rotary(rope: Settings, mapped: list[str]) -> Settings:
    kind = rope.get("rope_type", "default")
    if kind not in mapped:
        raise _unmapped("RoPE type", kind)
    base = {"positional_embedding_type": "rotary", "rotary_base": rope["rope_theta"]}
    return base | _ROPE_SCALINGS[kind](rope)


def _llama3_scaling(rope: Settings) -> Settings:
    return {
        "use_NTK_by_parts_rope": True,
        "NTK_by_parts_factor": rope["factor"],
        "NTK_by_parts_low_freq_factor": rope["low_freq_factor"],
        "NTK_by_parts_high_freq_factor": rope["high_freq_factor"],
        "NTK_original_ctx_len": rope["original_max_position_embeddings"],
    }


def _yarn_scaling(rope: Settings) -> Settings:
    if rope.get("mscale") or (rope.get("factor") or 0) < 1:
        raise _unmapped("YaRN setting", rope)
    return {
        "use_yarn_rope": True,
        "yarn_factor": rope["factor"],
        "yarn_attention_factor": rope.get("attention_factor") or 1 + math.log(rope["factor"]) / 10,
        "yarn_beta_fast": rope.get("beta_fast") or 32,
        "yarn_beta_slow": rope.get("beta_slow") or 1,
        "yarn_truncate": rope.get("truncate", True),
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
    }


_ROPE_SCALINGS: dict[str, Callable[[Settings], Settings]] = {
    "default": lambda rope: {},
    "linear": lambda rope: {"rotary_scaling_factor": rope["factor"]},
    "llama3": _llama3_scaling,
    "yarn": _yarn_scaling,
}


def _unmapped(setting: str, value: object) -> SinklensError:
    return SinklensError(
        f"This checkpoint's {setting} is {value!r}, which sinklens cannot reproduce exactly for "
        "its family. Use a checkpoint without that setting."
    )

"""From each family's tensors to one TransformerLens block's.

TransformerLens's own converters need the whole transformers model in memory. These read one block.
Matrices are views of the [output, input] layout, which its forward pass would otherwise copy them
into on every call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor

State = dict[str, Tensor]
Read = Callable[..., Tensor]
"""From a tensor's name, and optionally a function that rearranges it, to a contiguous copy."""


def gpt2(read: Read, cfg: Any, config: Any) -> State:
    def matrix(name: str) -> Float[Tensor, "d_out d_in"]:
        # GPT-2 alone stores [input, output].
        return read(f"{name}.weight", torch.t)

    weights = matrix("attn.c_attn").chunk(3)
    return {
        **_layer_norms(read, "ln_1", "ln_2"),
        **_projections(cfg, list(weights), list(read("attn.c_attn.bias").chunk(3))),
        "attn.W_O": _per_head_output(cfg, matrix("attn.c_proj")),
        "attn.b_O": read("attn.c_proj.bias"),
        "mlp.W_in": matrix("mlp.c_fc").T,
        "mlp.b_in": read("mlp.c_fc.bias"),
        "mlp.W_out": matrix("mlp.c_proj").T,
        "mlp.b_out": read("mlp.c_proj.bias"),
    }


def pythia(read: Read, cfg: Any, config: Any) -> State:
    def unfused(kind: str) -> list[Tensor]:
        pattern = "(head qkv d_head) ... -> qkv head d_head ..."
        view = partial(einops.rearrange, pattern=pattern, qkv=3, d_head=cfg.d_head)
        return list(read(f"attention.query_key_value.{kind}", view).flatten(1, 2))

    output = read("attention.dense.weight")
    biased = config.attention_bias
    return {
        **_layer_norms(read, "input_layernorm", "post_attention_layernorm"),
        **_projections(cfg, unfused("weight"), unfused("bias") if biased else None),
        "attn.W_O": _per_head_output(cfg, output),
        "attn.b_O": read("attention.dense.bias") if biased else output.new_zeros(cfg.d_model),
        "mlp.W_in": read("mlp.dense_h_to_4h.weight").T,
        "mlp.b_in": read("mlp.dense_h_to_4h.bias"),
        "mlp.W_out": read("mlp.dense_4h_to_h.weight").T,
        "mlp.b_out": read("mlp.dense_4h_to_h.bias"),
    }


def llama(read: Read, cfg: Any, config: Any) -> State:
    return _gated(read, cfg, config.attention_bias, config.attention_bias) | _rms_norms(read)


def qwen2(read: Read, cfg: Any, config: Any) -> State:
    return _gated(read, cfg, input_bias=True, output_bias=False) | _rms_norms(read)


def gemma3(read: Read, cfg: Any, config: Any) -> State:
    norms = {
        "ln1": "input_layernorm",
        "ln1_post": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ln2_post": "post_feedforward_layernorm",
        "attn.q_norm": "self_attn.q_norm",
        "attn.k_norm": "self_attn.k_norm",
    }
    gains = {f"{ours}.w": 1 + read(f"{theirs}.weight") for ours, theirs in norms.items()}
    return _gated(read, cfg, config.attention_bias, config.attention_bias) | gains


def _gated(read: Read, cfg: Any, input_bias: bool, output_bias: bool) -> State:
    weights = [read(f"self_attn.{name}_proj.weight") for name in "qkv"]
    biases = [read(f"self_attn.{name}_proj.bias") for name in "qkv"] if input_bias else None
    zeros = weights[0].new_zeros
    return {
        **_projections(cfg, weights, biases),
        "attn.W_O": _per_head_output(cfg, read("self_attn.o_proj.weight")),
        "attn.b_O": read("self_attn.o_proj.bias") if output_bias else zeros(cfg.d_model),
        "mlp.W_gate": read("mlp.gate_proj.weight").T,
        "mlp.W_in": read("mlp.up_proj.weight").T,
        "mlp.b_in": zeros(cfg.d_mlp),
        "mlp.W_out": read("mlp.down_proj.weight").T,
        "mlp.b_out": zeros(cfg.d_model),
    }


def _projections(cfg: Any, weights: list[Tensor], biases: list[Tensor] | None) -> State:
    biases = biases or [weight.new_zeros(len(weight)) for weight in weights]
    state = {}
    for name, weight, bias in zip("QKV", weights, biases, strict=True):
        grouped = "_" if name != "Q" and cfg.n_key_value_heads else ""
        state[f"attn.{grouped}W_{name}"] = weight.unflatten(0, (-1, cfg.d_head)).mT
        state[f"attn.{grouped}b_{name}"] = bias.unflatten(0, (-1, cfg.d_head))
    return state


def _per_head_output(
    cfg: Any, weight: Float[Tensor, "d_model heads_d_head"]
) -> Float[Tensor, "head d_head d_model"]:
    return weight.T.unflatten(0, (-1, cfg.d_head))


def _layer_norms(read: Read, first: str, second: str) -> State:
    return {
        f"{ours}.{kind[0]}": read(f"{theirs}.{kind}")
        for ours, theirs in (("ln1", first), ("ln2", second))
        for kind in ("weight", "bias")
    }


def _rms_norms(read: Read) -> State:
    return {
        "ln1.w": read("input_layernorm.weight"),
        "ln2.w": read("post_attention_layernorm.weight"),
    }

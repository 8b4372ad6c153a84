"""Fused kernels for the parts of a block that no hook is watching.

TransformerLens spells out each norm and each step of attention so that it can be hooked, and
normalises a block's input three times. Where nothing is hooked, torch does the same in one call.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.components import LayerNorm

_ARCHITECTURES = ("GPT2", "GPTNeoX", "Llama", "Qwen2", "Gemma3")


def can_fuse(cfg: Any) -> bool:
    known = str(cfg.original_architecture).startswith(_ARCHITECTURES)
    return known and cfg.attn_scores_soft_cap <= 0 and cfg.n_devices == 1


@contextmanager
def forwards(replacements: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """Give these modules another `forward` for the length of the block."""
    try:
        for module, forward in replacements.items():
            module.forward = forward
        yield
    finally:
        for module in replacements:
            vars(module).pop("forward", None)


def fused(block: Any) -> AbstractContextManager[None]:
    """For one call of a block, with a cache, once its hooks are in place."""
    replacements: dict[nn.Module, Callable[..., Tensor]] = {}
    # In half precision, another order of rounding would show in the results.
    if can_fuse(block.cfg) and block.cfg.dtype.itemsize >= 4:
        for norm in (block.ln1, getattr(block, "ln2", None)):
            if norm is not None and _untouched(norm, *norm.children()):
                replacements[norm] = _once_per_input(_normaliser(norm))
        attn = block.attn
        if _untouched(attn, attn.hook_attn_scores, attn.hook_pattern, attn.hook_result):
            replacements[attn] = partial(_attend, attn)
    return forwards(replacements)


def project_heads(
    attn: Any, z: Float[Tensor, "batch pos head d_head"]
) -> Float[Tensor, "batch pos d_model"]:
    return F.linear(z.flatten(2), attn.W_O.flatten(0, 1).T, attn.b_O)


def _untouched(*modules: nn.Module) -> bool:
    return not any(
        each._forward_hooks
        or each._forward_pre_hooks
        or each._backward_hooks
        or "forward" in vars(each)
        for each in modules
    )


def _normaliser(norm: Any) -> Callable[[Tensor], Tensor]:
    if type(norm) is LayerNorm:
        return lambda x: F.layer_norm(x, x.shape[-1:], norm.w, norm.b, norm.eps)
    return norm.forward


def _once_per_input(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    last: list[Tensor] = []

    def remembering(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if not last or last[0] is not x:
            last[:] = x, function(x)
        return last[1]

    return remembering


def _attend(
    attn: Any,
    past_kv_cache_entry: Any,
    attention_mask: None,
    **inputs: Float[Tensor, "batch pos ..."],
) -> Float[Tensor, "batch_after_hooks pos d_model"]:
    query, key, value = attn.calculate_qkv_matrices(**inputs)
    start = past_kv_cache_entry.past_keys.shape[1]
    key, value = past_kv_cache_entry.append(key, value)
    if attn.cfg.positional_embedding_type == "rotary":
        query = attn.hook_rot_q(attn.apply_rotary(query, start))
        key = attn.hook_rot_k(attn.apply_rotary(key))
    # Zeros where a query may look, and -inf elsewhere.
    mask = attn.apply_causal_mask(query.new_zeros(query.shape[1], key.shape[1]), start)
    grouped = query.shape[2] != key.shape[2]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    z = F.scaled_dot_product_attention(
        query, key, value, mask, scale=1 / attn.attn_scale, enable_gqa=grouped
    )
    return project_heads(attn, attn.hook_z(z.transpose(1, 2)))

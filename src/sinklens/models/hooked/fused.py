"""A HookedTransformer's block, computed straight from its weights in few, large steps.

The arithmetic is TransformerLens's. But attention is left to the engine, so the tokens of many
prompts can share one matrix product with no padding, and a pattern that nobody reads is never
written out. No module of the model is called, so a model with a user's code does not run here.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import HookedTransformer, components
from transformer_lens.components.mlps.gated_mlp import GatedMLP
from transformer_lens.components.mlps.mlp import MLP
from transformer_lens.utilities.activation_functions import SUPPORTED_ACTIVATIONS, apply_softcap

from sinklens.models.backend import (
    ACT,
    KEYS,
    PATTERN,
    RESID_POST,
    RESID_PRE,
    SCORES,
    BlockTap,
    Tap,
    V,
    Z,
)
from sinklens.models.hooked.streaming import loaded_module
from sinklens.models.kernels import linear, tanh_gelu
from sinklens.models.linears import block_paths, is_of_linear
from sinklens.models.model import checkpoint_behind, window_of

# A model that the user built is fused only if its architecture's name starts with one of these.
_KNOWN_ARCHITECTURES = ("GPT2", "GPTNeoX", "Llama", "Qwen2", "Gemma3")
_UNSUPPORTED_SETTINGS = (
    *("attn_only", "clip_qkv", "load_in_4bit", "rotary_adjacent_pairs", "use_attention_sinks"),
    *("use_dynamic_ntk_rope", "use_logn_attn"),
)
_HOOK_NAMES = {
    *(RESID_PRE, "hook_attn_out", "hook_resid_mid", "hook_mlp_out", RESID_POST),
    *("attn.hook_q", "attn.hook_k", "attn.hook_rot_q", KEYS, V, SCORES, PATTERN, Z),
    *("mlp.hook_pre", "mlp.hook_pre_linear", ACT, "mlp.hook_post"),
}


def can_fuse(model: HookedTransformer, hook_names: Collection[str]) -> bool:
    """Return whether `FusedBackend` knows this model's arithmetic, and has these hooks."""
    cfg = model.cfg
    is_known = str(cfg.original_architecture).startswith(_KNOWN_ARCHITECTURES)
    return (
        (is_known or checkpoint_behind(model) is not None)
        and all(name in _HOOK_NAMES or is_of_linear(name) for name in hook_names)
        and cfg.n_devices == 1
        and not any(getattr(cfg, name, None) for name in _UNSUPPORTED_SETTINGS)
        and all(
            type(block) is components.TransformerBlock
            and type(block.attn) in (components.Attention, components.GroupedQueryAttention)
            and type(block.mlp) in (MLP, GatedMLP)
            for block in model.blocks
        )
    )


class FusedBackend:
    """A `Backend` that reads a HookedTransformer's weights and calls none of its blocks."""

    can_pack, can_gate, taps_linears, has_user_code = True, True, True, False

    def __init__(self, model: HookedTransformer) -> None:
        self.model, self.cfg, self.paths = model, model.cfg, block_paths(model.cfg)
        # Once it has freed a block this large, glibc reuses smaller ones and stops unmapping them.
        torch.empty(2**25 - 2**16, dtype=torch.uint8)

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"], tap: Tap
    ) -> Float[Tensor, "batch pos d_model"]:
        # The ids stay on the CPU, where a streamed model needs them to read its embedding's rows.
        embedded = self.model.embed(tokens)
        if self.cfg.positional_embedding_type == "rotary":
            return embedded
        return embedded + loaded_module(self.model, "pos_embed").W_pos[positions]

    def block(
        self, layer: int, residual: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        block = loaded_module(self.model, f"blocks.{layer}")
        norms_outputs = self.cfg.use_normalization_before_and_after
        resid_pre = tap(RESID_PRE, residual)

        attention_output = self._attention(layer, block.attn, _norm(block.ln1, resid_pre), tap)
        if norms_outputs:
            attention_output = _norm(block.ln1_post, attention_output)
        resid_mid = resid_pre + tap("hook_attn_out", attention_output)

        if self.cfg.parallel_attn_mlp:
            mlp_input = resid_pre
        else:
            mlp_input = resid_mid = tap("hook_resid_mid", resid_mid)
        mlp_output = self._mlp(block.mlp, _norm(block.ln2, mlp_input), tap)
        if norms_outputs:
            mlp_output = _norm(block.ln2_post, mlp_output)
        return tap(RESID_POST, resid_mid + tap("hook_mlp_out", mlp_output))

    def _attention(
        self, layer: int, attn: Any, normed: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        cfg, paths = self.cfg, self.paths
        inputs = {
            path: tap.input_of(path, normed) for path in {paths.query, paths.key, paths.value}
        }

        def project(
            path: str,
            weight: Float[Tensor, "head d_model d_head"],
            bias: Float[Tensor, "head d_head"],
        ) -> Float[Tensor, "batch pos head d_head"]:
            output = tap.project(path, inputs[path], weight.mT.flatten(0, 1), bias.flatten())
            return output.unflatten(-1, bias.shape)

        query = tap("attn.hook_q", project(paths.query, attn.W_Q, attn.b_Q))
        if cfg.n_key_value_heads and not cfg.ungroup_grouped_query_attention:
            # W_K and W_V would repeat each KV head for all the heads that share it.
            key = tap("attn.hook_k", project(paths.key, attn._W_K, attn._b_K))
            value = project(paths.value, attn._W_V, attn._b_V)
        else:
            key = tap("attn.hook_k", project(paths.key, attn.W_K, attn.b_K))
            value = project(paths.value, attn.W_V, attn.b_V)
        if cfg.use_qk_norm:
            query, key = _norm(attn.q_norm, query), _norm(attn.k_norm, key)
        if cfg.positional_embedding_type == "rotary":
            query, key = _rotated(attn, tap.positions, query, key)
        z = tap.attend(
            tap("attn.hook_rot_q", query),
            tap(KEYS, key),
            tap(V, value),
            scale=1 / attn.attn_scale,
            window=window_of(self.model, layer),
            # TransformerLens writes -1 for no cap.
            soft_cap=max(float(cfg.attn_scores_soft_cap), 0.0),
        )
        return _linear_module(tap, paths.output, z.flatten(2), attn.W_O.flatten(0, 1).T, attn.b_O)

    def _mlp(
        self, mlp: Any, normed: Float[Tensor, "batch pos d_model"], tap: BlockTap
    ) -> Float[Tensor, "batch pos d_model"]:
        gated, paths = self.cfg.gated_mlp, self.paths
        if gated:
            pre = _linear_module(tap, paths.gate, normed, mlp.W_gate.T)
        else:
            pre = _linear_module(tap, paths.up, normed, mlp.W_in.T, mlp.b_in)
        is_tanh_gelu = mlp.act_fn is SUPPORTED_ACTIVATIONS["gelu_pytorch_tanh"]
        activation_function = tanh_gelu if is_tanh_gelu else mlp.act_fn
        post = tap(ACT, activation_function(tap("mlp.hook_pre", pre)))
        if gated:
            pre_linear = tap(
                "mlp.hook_pre_linear", _linear_module(tap, paths.up, normed, mlp.W_in.T)
            )
            post = torch.addcmul(mlp.b_in, post, pre_linear)
        return _linear_module(tap, paths.down, tap("mlp.hook_post", post), mlp.W_out.T, mlp.b_out)

    def unembed(
        self, residual: Float[Tensor, "batch pos d_model"], tap: Tap
    ) -> Float[Tensor, "batch pos vocab"]:
        normed = _norm(loaded_module(self.model, "ln_final"), residual)
        unembed = loaded_module(self.model, "unembed")
        logits = linear(normed, unembed.W_U.T, unembed.b_U)
        return apply_softcap(logits, self.cfg.output_logits_soft_cap)


def _linear_module(
    tap: BlockTap,
    path: str,
    inputs: Float[Tensor, "batch pos d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "batch pos d_out"]:
    return tap.project(path, tap.input_of(path, inputs), weight, bias)


def _norm(norm: Any, inputs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Apply one of TransformerLens's norms, in fewer steps if it is of a usual kind."""
    if type(norm) is components.LayerNorm:
        return F.layer_norm(inputs, inputs.shape[-1:], norm.w, norm.b, norm.eps)
    if type(norm) is components.RMSNorm and inputs.dtype.itemsize >= 4:
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square()
        return inputs * (squares / inputs.shape[-1] + norm.eps).rsqrt() * norm.w
    return norm(inputs)


def _rotated(
    attn: Any,
    positions: Int[Tensor, "batch pos"],
    query: Float[Tensor, "batch pos head d_head"],
    key: Float[Tensor, "batch pos kv_head d_head"],
) -> tuple[Tensor, Tensor]:
    """Apply the rotary embedding, from the model's own tables of sines and cosines."""
    if (n_needed := int(positions.max()) + 1) > len(attn.rotary_cos):
        attn._extend_rotary_embeddings(min(2 * n_needed, attn.cfg.n_ctx))
    half = attn.cfg.rotary_dim // 2
    # An ordinary copy to a GPU would wait for all its work so far, in every layer.
    positions = positions.to(attn.rotary_cos.device, non_blocking=attn.rotary_cos.is_cuda)
    cos, sin = (table[positions, None, :half] for table in (attn.rotary_cos, attn.rotary_sin))

    def rotate(vectors: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        first, second, unrotated = vectors.tensor_split([half, 2 * half], -1)
        new_first = (first * cos).addcmul_(second, sin, value=-1)
        new_second = (second * cos).addcmul_(first, sin)
        return torch.cat([new_first, new_second, unrotated], -1)

    return rotate(query), rotate(key)

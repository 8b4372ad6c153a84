"""A model's own modules, called one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import HookedTransformer, TransformerLensKeyValueCacheEntry
from transformer_lens.utilities.activation_functions import apply_softcap

from sinklens.errors import SinklensError
from sinklens.models.devices import check_precision, dtype_name
from sinklens.models.fusing import fused
from sinklens.models.hooks import hooked, user_hooks
from sinklens.models.kernels import fast_kernels

Model: TypeAlias = HookedTransformer
KeyValues: TypeAlias = TransformerLensKeyValueCacheEntry


class LeaveBlock(Exception):
    """Leaves a block of which nothing more will be read."""


def check_model(model: object) -> None:
    if not isinstance(model, HookedTransformer):
        raise SinklensError(
            f"Expected a HookedTransformer, got a {type(model).__name__}. Pass "
            "sinklens.load_model(name), with the hub id or folder of the same checkpoint."
        )
    if model.cfg.positional_embedding_type == "shortformer" or model.cfg.attention_dir != "causal":
        raise SinklensError(
            "Only causal models whose positions are learned, rotary or ALiBi can be measured. "
            "Pass one from sinklens.load_model."
        )
    check_precision(model.cfg)


@contextmanager
def inference() -> Iterator[None]:
    # Not inference_mode: a rotary table that grew under it would break the user's later gradients.
    with torch.no_grad(), fast_kernels():
        yield


def device_of(model: Model, layer: int = 0) -> torch.device:
    return model.blocks[layer].attn.IGNORE.device


def window_of(model: Model, layer: int) -> int | None:
    """How many keys a query of this layer can see, itself included; None for all."""
    return model.cfg.window_size if model.blocks[layer].attn.attn_type == "local" else None


def n_kv_heads(cfg: Any) -> int:
    """The heads that `hook_k` and `hook_v` have."""
    grouped = cfg.n_key_value_heads and not cfg.ungroup_grouped_query_attention
    return cfg.n_key_value_heads if grouped else cfg.n_heads


def padded(sequences: Sequence[Sequence[int]]) -> Int[Tensor, "batch pos"]:
    """Padded on the right, where causal attention keeps real tokens from seeing it."""
    length = max(map(len, sequences))
    return torch.tensor([[*ids] + [ids[-1]] * (length - len(ids)) for ids in sequences])


def embed(
    model: Model,
    tokens: Int[Tensor, "batch pos"],
    start: int = 0,
    mask: Int[Tensor, "batch key"] | None = None,
) -> Float[Tensor, "batch pos d_model"]:
    tokens = tokens.to(device_of(model))
    if model.cfg.use_hook_tokens:
        tokens = model.hook_tokens(tokens)
    embedded = model.hook_embed(model.embed(tokens))
    return model.get_residual(
        embedded, start, attention_mask=mask, tokens=tokens, return_shortformer_pos_embed=False
    )


def key_values(
    model: Model, layer: int, batch: int, past: KeyValues | None = None, stop: int | None = None
) -> KeyValues:
    """A cache for one layer: empty, or starting from one sequence's first `stop` positions."""
    if past is None:
        shape = (batch, 0, n_kv_heads(model.cfg), model.cfg.d_head)
        empty = torch.empty(shape, dtype=model.cfg.dtype, device=device_of(model, layer))
        return KeyValues(empty, empty)
    keys, values = past.past_keys[:, :stop], past.past_values[:, :stop]
    return KeyValues(keys.expand(batch, -1, -1, -1), values.expand(batch, -1, -1, -1))


def run_block(
    model: Model, layer: int, residual: Float[Tensor, "batch pos d_model"], cache: KeyValues
) -> Float[Tensor, "batch_after_hooks pos d_model"]:
    """Run one block on the positions that follow `cache`, and extend it with them."""
    block = model.blocks[layer]

    def check_rows(pattern: Float[Tensor, "batch head query key"]) -> None:
        # TransformerLens turns a row of NaN into zeros.
        if pattern.sum(-1).min() < 0.5:
            raise _not_finite(model, f"The attention of layer {layer}")

    def check_output(z: Float[Tensor, "batch pos head d_head"]) -> None:
        check_finite(model, z, f"The head output of layer {layer}")

    checks = [(block.attn.hook_pattern, check_rows), (block.attn.hook_z, check_output)]
    # Fused first: these checks are no reason to spell attention out, and NaN still reaches z.
    with fused(block), hooked(checks, first=True):
        residual = block(residual.to(device_of(model, layer)), past_kv_cache_entry=cache)
    check_finite(model, residual, f"The output of layer {layer}")
    return residual


def extend_cache(
    model: Model, layer: int, residual: Float[Tensor, "batch pos d_model"], cache: KeyValues
) -> None:
    """Run a block only until it has these positions' keys and values, and add them to `cache`."""
    collector = _Collector(cache.past_keys, cache.past_values)
    with suppress(LeaveBlock):
        run_block(model, layer, residual, collector)
    cache.past_keys, cache.past_values = collector.past_keys, collector.past_values


class _Collector(KeyValues):
    def append(
        self,
        new_keys: Float[Tensor, "batch pos kv_head d_head"],
        new_values: Float[Tensor, "batch pos kv_head d_head"],
    ) -> Any:
        super().append(new_keys, new_values)
        raise LeaveBlock


def logits_at(
    model: Model, residual: Float[Tensor, "batch pos d_model"], positions: Sequence[int]
) -> Float[Tensor, "batch read vocab"]:
    """Only these positions are unembedded, unless a user's hook expects them all."""
    if any(
        user_hooks(module) for module in (getattr(model, "ln_final", None), model.unembed) if module
    ):
        return _unembed(model, residual)[:, list(positions)]
    return _unembed(model, residual[:, list(positions)])


def _unembed(
    model: Model, residual: Float[Tensor, "batch pos d_model"]
) -> Float[Tensor, "batch pos vocab"]:
    if model.cfg.normalization_type is not None:
        residual = model.ln_final(residual)
    logits = apply_softcap(model.unembed(residual), model.cfg.output_logits_soft_cap)
    check_finite(model, logits, "The model's output")
    return logits


def check_finite(model: Model, values: Float[Tensor, "..."], what: str) -> None:
    if not torch.stack(values.detach().aminmax()).isfinite().all():
        raise _not_finite(model, what)


def _not_finite(model: Model, what: str) -> SinklensError:
    fix = "Use float32." if model.cfg.dtype.itemsize < 4 else "Check the weights and any hooks."
    return SinklensError(
        f"{what} holds NaN or infinite activations in {dtype_name(model.cfg.dtype)}. {fix}"
    )

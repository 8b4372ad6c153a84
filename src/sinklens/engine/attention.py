"""Causal attention of one span's queries to all the keys so far. No other code masks attention.

Masks are built for that span's queries alone, so memory grows with the length of a prompt and not
with its square.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sinklens.engine.spans import Gates, Span
from sinklens.models.backend import PATTERN, SCORES

# Fewer queries at a time skip more of the keys that lie in their future.
_GATED_QUERIES = 256


def attend(
    query: Float[Tensor, "batch head query d_head"],
    keys: Float[Tensor, "batch kv_head key d_head"],
    values: Float[Tensor, "batch kv_head key d_value"],
    span: Span,
    layer: int,
    hook: Callable[[str, Tensor], Tensor] | None,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Tensor, " head"] | None = None,
) -> Float[Tensor, "batch head query d_value"]:
    """Return each head's output, `z`.

    Args:
        query, keys, values: The queries belong to the last of the keys' tokens.
        span: The span of those queries, which says what is hidden from them.
        layer: The block's number.
        hook: Gets the scores and then the pattern, each after its hook name, and returns what to go
            on with. Without one, torch's fused attention can be used.
        scale: The factor on the product of a query and a key.
        window: The layer's sliding window, if it has one.
        soft_cap: The bound that a tanh puts on the scores, as in Gemma 2.
        sinks: Each head's learned sink, which is a score with no key or value. The rows of the
            pattern then sum to less than 1.
    """
    batch, n_heads, n_queries, _ = query.shape
    n_kv_heads, n_keys = keys.shape[1:3]
    heads_per_kv_head = n_heads // n_kv_heads
    # The heads that share a KV head are stacked as its queries, so that no key is repeated.
    query = query.reshape(batch, n_kv_heads, heads_per_kv_head * n_queries, -1)
    mask = _causal_mask(query, n_queries, n_keys, window)
    if (is_hidden := _hidden_keys(span, layer, n_queries, query.device)) is not None:
        mask = mask.masked_fill(is_hidden, -torch.inf)
    # In half precision the two ways differ by more than many effects, so all spans take the same.
    can_fuse = not soft_cap and sinks is None and query.dtype.itemsize >= 4
    if hook is None and can_fuse:
        if n_queries > 1:
            mask = mask.tile(heads_per_kv_head, 1)
        z = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return z.reshape(batch, n_heads, n_queries, -1)

    scores = (query @ keys.mT).unflatten(2, (heads_per_kv_head, n_queries))
    if soft_cap:
        scores, scale = (scores * (scale / soft_cap)).tanh(), soft_cap
    scores = torch.add(mask.unsqueeze(-3), scores, alpha=scale).flatten(1, 2)
    if hook:
        scores = hook(SCORES, scores)
    if sinks is None:
        pattern = scores.softmax(-1)
    else:
        sink_scores = sinks.view(-1, 1, 1).expand(batch, -1, n_queries, 1).to(scores.dtype)
        if (first_blind := span.masks[0].learned_sinks_until) < n_keys:
            queries = _key_positions(span, scores.device)[..., -n_queries:].mT
            sink_scores = sink_scores.where(queries < first_blind, -torch.inf)
        pattern = torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1].contiguous()
    if any(edit.hook_name == SCORES for edit in span.edits):
        # As in TransformerLens, a query whose every key is masked attends to nothing.
        pattern = pattern.masked_fill(scores.amax(-1, keepdim=True).isneginf(), 0)
    if hook:
        pattern = hook(PATTERN, pattern)
    z = pattern.to(values.dtype).reshape(batch, n_kv_heads, -1, n_keys) @ values
    return z.view(batch, n_heads, n_queries, -1)


def attend_gated(
    query: Float[Tensor, "batch head query d_head"],
    keys: Float[Tensor, "batch kv_head query d_head"],
    values: Float[Tensor, "batch kv_head query d_value"],
    span: Span,
    layer: int,
    gates: Gates,
    **options: Any,
) -> Float[Tensor, "batch head query d_value"]:
    """Return each head's output as its gate mixes it from two runs of `attend`."""
    heads_per_kv_head = query.shape[1] // keys.shape[1]
    shares = gates.values[layer].repeat_interleave(heads_per_kv_head)[:, None, None]
    outputs = []
    for start in range(0, query.shape[2], _GATED_QUERIES):
        stop = start + _GATED_QUERIES
        inputs = query[:, :, start:stop], keys[:, :, :stop], values[:, :, :stop]
        so_far = replace(span, residual=span.residual[:, :stop])
        full = attend(*inputs, so_far, layer, None, **options)
        masked = attend(*inputs, replace(so_far, masks=[gates.mask]), layer, None, **options)
        outputs.append(masked + shares.to(full.device) * (full - masked))
    return torch.cat(outputs, dim=2).to(values.dtype)


def mask_scores(scores: Float[Tensor, "batch head query key"], span: Span, layer: int) -> None:
    """Set the hidden keys' scores to -inf in place, for a block that attends by itself.

    This is done on the scores because zeros in TransformerLens's `attention_mask` would also
    renumber the positions.
    """
    if (is_hidden := _hidden_keys(span, layer, scores.shape[2], scores.device)) is not None:
        by_kv_head = scores.unflatten(1, (is_hidden.shape[1], -1))
        by_kv_head.masked_fill_(is_hidden.unsqueeze(2), -torch.inf)


def _causal_mask(
    like: Float[Tensor, "..."], n_queries: int, n_keys: int, window: int | None
) -> Float[Tensor, "query key"]:
    """Return 0 where the model lets a query see a key and -inf elsewhere, made like `like`."""
    first_query = n_keys - n_queries
    all_hidden = like.new_full((n_queries, n_keys), -torch.inf)
    mask = all_hidden.triu(first_query + 1)
    if window is not None and n_keys > window:
        mask += all_hidden.tril(first_query - window)
    return mask


def _hidden_keys(
    span: Span, layer: int, n_queries: int, device: torch.device
) -> Bool[Tensor, "#batch #kv_head query key"] | None:
    """Return what the span's masks and padding hide from its queries, or None for nothing."""
    if span.hidden_keys is not None:
        return span.hidden_keys
    if not any(span.padding) and all(mask.first_query >= span.stop for mask in span.masks):
        return None
    keys = _key_positions(span, device)
    queries = keys[..., -n_queries:].mT
    if len(set(span.masks)) == 1:
        is_hidden = span.masks[0].hides(layer, queries, keys)
    else:
        by_row = zip(span.masks, queries, keys, strict=True)
        rows = [mask.hides(layer, own_queries, own_keys) for mask, own_queries, own_keys in by_row]
        is_hidden = torch.stack(torch.broadcast_tensors(*rows))
    is_hidden = is_hidden | (keys < 0)
    # A step of generation has many rows and one query, so it is cheap to keep for the next layer.
    if n_queries == 1 and all(mask.is_same_in_all_heads for mask in span.masks):
        span.hidden_keys = is_hidden
    return is_hidden


def _key_positions(span: Span, device: torch.device) -> Int[Tensor, "#batch 1 1 key"]:
    """Return the position of each key in its own sequence. Padding has negative ones."""
    padding = torch.tensor(span.padding, device=device)
    return torch.arange(span.stop, device=device) - padding[:, None, None, None]

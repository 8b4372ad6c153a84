"""Causal attention of one run's queries to all the keys so far.

Masks are built for that run's queries alone and are shared by all heads, so memory grows with the
length of a prompt and not with its square.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.runs import Run
from sinklens.models.backend import PATTERN, SCORES
from sinklens.prompts.masks import KeyMask


def attend(
    query: Float[Tensor, "batch head query d_head"],
    keys: Float[Tensor, "batch kv_head key d_head"],
    values: Float[Tensor, "batch kv_head key d_value"],
    run: Run,
    hook: Callable[[str, Tensor], Tensor] | None,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Tensor, " head"] | None = None,
) -> Float[Tensor, "batch head query d_value"]:
    """Return each head's output, `z`.

    Args:
        query, keys, values: The queries belong to the last of the keys' tokens.
        run: The run of those queries, which says what is hidden from them.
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
    mask = _additive_mask(run, query, n_queries, n_keys, window)
    # In half precision the two ways differ by more than many effects, so all runs take the same.
    can_fuse = not soft_cap and sinks is None and query.dtype.itemsize >= 4
    if hook is None and can_fuse:
        if mask.ndim == 2:
            mask = mask.repeat(heads_per_kv_head, 1)
        z = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return z.reshape(batch, n_heads, n_queries, -1)

    scores = (query @ keys.mT).view(batch, n_heads, n_queries, n_keys)
    if soft_cap:
        scores, scale = (scores * (scale / soft_cap)).tanh(), soft_cap
    scores = torch.add(mask, scores, alpha=scale)
    if hook:
        scores = hook(SCORES, scores)
    if sinks is None:
        pattern = scores.softmax(-1)
    else:
        sink_scores = sinks.view(-1, 1, 1).expand(batch, -1, n_queries, 1).to(scores.dtype)
        if run.mask and run.mask.learned_sinks_until < n_keys:
            queries = torch.arange(n_keys - n_queries, n_keys, device=scores.device)[:, None]
            sink_scores = sink_scores.where(queries < run.mask.learned_sinks_until, -torch.inf)
        pattern = torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1].contiguous()
    if any(edit.hook_name == SCORES for edit in run.edits):
        # As in TransformerLens, a query whose every key is masked attends to nothing.
        pattern = pattern.masked_fill(scores.amax(-1, keepdim=True).isneginf(), 0)
    if hook:
        pattern = hook(PATTERN, pattern)
    z = pattern.to(values.dtype).reshape(batch, n_kv_heads, -1, n_keys) @ values
    return z.view(batch, n_heads, n_queries, -1)


def _additive_mask(
    run: Run, like: Float[Tensor, "..."], n_queries: int, n_keys: int, window: int | None
) -> Float[Tensor, "..."]:
    """Return 0 where a query sees a key and -inf elsewhere, in the dtype and device of `like`."""
    first_query = n_keys - n_queries
    all_hidden = like.new_full((n_queries, n_keys), -torch.inf)
    mask = all_hidden.triu(first_query + 1)
    if window is not None and n_keys > window:
        mask += all_hidden.tril(first_query - window)
    if run.mask:
        hide_keys(mask, run.mask)
    if run.cache.visible is not None:
        return mask.where(run.cache.visible[:, None, None, :n_keys], -torch.inf)
    return mask


def hide_keys(scores: Float[Tensor, "*heads query key"], mask: KeyMask) -> None:
    """Set the scores that the mask hides to -inf, in place.

    The queries belong to the last of the keys' tokens. This is done on the scores because zeros in
    TransformerLens's `attention_mask` would also renumber the positions.
    """
    n_queries, n_keys = scores.shape[-2:]
    if mask.first_query < n_keys:
        keys = torch.arange(n_keys, device=scores.device)
        scores.masked_fill_(mask.hides(keys[n_keys - n_queries :, None], keys), -torch.inf)

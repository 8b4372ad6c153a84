"""Causal attention, for every back end that leaves it to the engine."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.runs import Run
from sinklens.models.backend import PATTERN, SCORES

Watch = Callable[[str, Tensor], Tensor]


def attend(
    query: Float[Tensor, "batch head query d_head"],
    keys: Float[Tensor, "batch kv_head key d_head"],
    values: Float[Tensor, "batch kv_head key d_value"],
    run: Run,
    watch: Watch | None,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Tensor, " head"] | None = None,
) -> Float[Tensor, "batch head query d_value"]:
    """The heads' outputs. Scores and pattern are spelled out only for `watch` to see them.

    A head's learned sink is a score with no key or value, so its rows sum to less than 1.
    """
    batch, n_heads, n_queries, _ = query.shape
    n_groups, n_keys = keys.shape[1:3]
    # The query heads that share a KV head stand as its queries, so that no key is repeated.
    query = query.reshape(batch, n_groups, n_heads // n_groups * n_queries, -1)
    mask = _mask(run, query, n_queries, n_keys, window)
    if watch is None and not soft_cap and sinks is None:
        mask = mask if mask.ndim == 4 else mask.repeat(n_heads // n_groups, 1)
        z = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return z.reshape(batch, n_heads, n_queries, -1)
    scores = (query @ keys.mT).view(batch, n_heads, n_queries, n_keys)
    if soft_cap:
        scores, scale = (scores * (scale / soft_cap)).tanh(), soft_cap
    watch = watch or (lambda point, activation: activation)
    scores = watch(SCORES, torch.add(mask, scores, alpha=scale))
    if sinks is None:
        pattern = scores.softmax(-1)
    else:
        column = sinks.view(-1, 1, 1).expand(batch, -1, n_queries, 1).to(scores.dtype)
        pattern = torch.cat([scores, column], -1).softmax(-1)[..., :-1].contiguous()
    if any(edit.point == SCORES for edit in run.edits):
        # As in TransformerLens, a query whose every key is masked attends to nothing.
        pattern = pattern.masked_fill(scores.amax(-1, keepdim=True).isneginf(), 0)
    pattern = watch(PATTERN, pattern).to(values.dtype)
    z = pattern.reshape(batch, n_groups, -1, n_keys) @ values
    return z.view(batch, n_heads, n_queries, -1)


def _mask(
    run: Run, like: Float[Tensor, "..."], n_queries: int, n_keys: int, window: int | None
) -> Float[Tensor, "..."]:
    """0 where a query may look, and -inf elsewhere."""
    unseen, n_before = like.new_full((n_queries, n_keys), -torch.inf), n_keys - n_queries
    mask = unseen.triu(n_before + 1)
    if window is not None and n_keys > window:
        mask += unseen.tril(n_before - window)
    if run.hidden:
        hide_keys(mask, run.hidden)
    if run.past.visible is not None:
        return mask.where(run.past.visible[:, None, None, :n_keys], -torch.inf)
    return mask


def hide_keys(scores: Float[Tensor, "*heads query key"], hidden: slice) -> None:
    """Hide some keys from all later queries, in place. The queries are the last of the keys.

    Zeros in an attention mask would also renumber the positions.
    """
    first_query = scores.shape[-1] - scores.shape[-2]
    scores[..., max(hidden.stop - first_query, 0) :, hidden] = -torch.inf

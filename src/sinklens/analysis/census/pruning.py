"""Whether each pair's target is among a head's top k, exactly, without ranking the vocabulary.

A pair misses as soon as k tokens outscore its target. The vocabulary is scanned in growing blocks
and pairs that have missed are dropped, so only true hits are scored against all of it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sinklens.analysis.census.circuits import Heads

_FIRST_BLOCK, _LARGEST_BLOCK = 256, 4096


def top_k_hits(
    heads: Heads,
    embedded: Float[Tensor, "pair d_model"],
    targets: Int[Tensor, " pair"],
    k: Int[Tensor, " pair"],
    unembedding: Float[Tensor, "token d_model"],
) -> Bool[Tensor, "2 head pair"]:
    """Hits among the k most promoted tokens, then among the k most suppressed.

    A tie counts against the target, so that a head that writes nothing has no hits.
    """
    values = heads.values(embedded)
    n_heads, _, d_head = values.shape
    target_directions = F.linear(unembedding[targets], heads.W_O.flatten(0, 1))
    target_logits = (values * target_directions.unflatten(1, (n_heads, -1)).transpose(0, 1)).sum(-1)
    rivals = values.new_zeros(2, *target_logits.shape)

    for block in _blocks(len(unembedding)):
        alive = [each.nonzero().flatten() for each in (rivals < k).any(0)]
        # With fewer pairs left than d_head, their outputs are cheaper to unembed than W_O is.
        factors = [
            heads.W_O[head] if len(pairs) > d_head else values[head, pairs] @ heads.W_O[head]
            for head, pairs in enumerate(alive)
        ]
        products = F.linear(torch.cat(factors), unembedding[block]).split(list(map(len, factors)))
        for head, (pairs, product) in enumerate(zip(alive, products, strict=True)):
            logits = values[head, pairs] @ product if len(pairs) > d_head else product
            columns = targets[pairs] - block.start
            rivals[:, head, pairs] += _count_rivals(logits, target_logits[head, pairs], columns)
    return rivals < k


def _count_rivals(
    logits: Float[Tensor, "pair token"],
    target_logits: Float[Tensor, " pair"],
    target_columns: Int[Tensor, " pair"],
) -> Float[Tensor, "2 pair"]:
    # Rounding could make a target outscore itself. NaN is neither above nor below anything.
    inside = (target_columns >= 0) & (target_columns < logits.shape[1])
    logits[inside, target_columns[inside]] = torch.nan
    # Sums of floats are vectorised, where sums of booleans are not.
    above = torch.ge(logits, target_logits[:, None], out=torch.empty_like(logits)).sum(-1)
    return torch.stack([above, logits.le_(target_logits[:, None]).sum(-1)])


def _blocks(n_tokens: int) -> Iterator[slice]:
    start = 0
    while start < n_tokens:
        size = min(max(start, _FIRST_BLOCK), _LARGEST_BLOCK)
        yield slice(start, start + size)
        start += size

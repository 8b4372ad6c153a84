"""What counts as an attention sink (Gu et al. 2024) and as a massive activation (Sun et al. 2024).

A key's score is the mean attention that it gets from the later queries that the model lets see it.
In a sliding layer those are the next few. A key is a head's sink if its score is above 0.3.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sinklens.engine.passes import QueryBlock
from sinklens.models.devices import double
from sinklens.models.kernels import largest_and_median

SINK_SCORE = 0.3
MASSIVE_SIZE, MASSIVE_RATIO = 100, 1000


class ReceivedAttention:
    """Sums, over one layer's blocks of queries, the attention that each key gets from later ones.

    Args:
        n_keys: How many of the sequence's first keys to score.
        queries: The positions of the queries that count.
        window: The layer's sliding window, if it has one.
    """

    def __init__(self, n_keys: int, queries: range, window: int | None) -> None:
        self._n_keys, self._queries, self._window = n_keys, queries, window
        self._totals: Float[Tensor, "head key"] | None = None

    def add(self, block: QueryBlock) -> None:
        """Count those of this block's queries that are among `queries`."""
        if self._totals is None:
            self._totals = double(block.pattern.new_zeros(len(block.pattern), self._n_keys))
        start = max(block.queries.start, self._queries.start)
        stop = min(block.queries.stop, self._queries.stop)
        if start >= stop:
            return
        rows = slice(start - block.queries.start, stop - block.queries.start)
        pattern = block.pattern[:, rows, : self._n_keys]
        received = pattern.sum(1)
        on_itself = pattern.diagonal(start, 1, 2)
        received[:, start : start + on_itself.shape[1]] -= on_itself
        self._totals[:, : received.shape[1]] += received.to(self._totals.device)

    @property
    def n_queries(self) -> Int[np.ndarray, " key"]:
        """How many of the queries come after each key and can see it."""
        keys = np.arange(self._n_keys)
        first = np.maximum(keys + 1, self._queries.start)
        stop = np.minimum(keys + (self._window or self._queries.stop), self._queries.stop)
        return (stop - first).clip(min=0)

    def scores(self) -> Float[np.ndarray, "head key"]:
        """Return each key's score: 0 if no query sees it, and NaN in a layer with no attention."""
        assert self._totals is not None
        return self._totals.cpu().numpy().clip(min=0) / self.n_queries.clip(min=1)


def share_with_sink(scores: Float[np.ndarray, "head ..."]) -> Float[np.ndarray, "..."]:
    """Return the share of heads whose score is a sink's. It is NaN where the scores are."""
    return np.asarray(np.heaviside(scores - SINK_SCORE, 0).mean(0))


@dataclass(frozen=True)
class LargestEntries:
    """The largest entries of a block's output, largest first.

    Attributes:
        values: The entries, with their signs.
        positions, dimensions: Where they lie.
        median: The median size of all entries.
        n_massive: How many of all entries are massive.
    """

    values: Float[np.ndarray, " rank"]
    positions: Int[np.ndarray, " rank"]
    dimensions: Int[np.ndarray, " rank"]
    median: float
    n_massive: int


def largest_entries(output: Float[Tensor, "pos d_model"], n_entries: int) -> LargestEntries:
    """Find the largest entries on the output's own device, from which only a few numbers move."""
    sizes = output.abs().flatten()
    indices, median = largest_and_median(sizes, n_entries)
    values = output.flatten()[indices].cpu().numpy()
    n_massive = int(is_massive(values, median).sum())
    if n_massive == n_entries:
        n_massive = int(torch.count_nonzero(sizes > _massive_above(median)))
    positions, dimensions = np.divmod(indices.cpu().numpy(), output.shape[1])
    return LargestEntries(values, positions, dimensions, median, n_massive)


def is_massive(values: Float[np.ndarray, " entry"], median: float) -> Bool[np.ndarray, " entry"]:
    """Return whether each entry is massive, given the median size in its block's output."""
    return np.abs(values) > _massive_above(median)


def _massive_above(median: float) -> float:
    return max(MASSIVE_SIZE, MASSIVE_RATIO * median)

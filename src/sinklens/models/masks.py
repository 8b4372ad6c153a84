"""Which keys are hidden from which queries, by layer and KV head. Tokens keep their positions."""

from dataclasses import dataclass
from sys import maxsize

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class HiddenKeys:
    """The queries at some positions may not see the keys at others.

    With `skips_tokens`, a hybrid's recurrent layers skip those tokens too. Otherwise only attention
    loses them, as when they leave a KV cache.
    """

    keys: range
    queries: range = range(maxsize)
    skips_tokens: bool = False


@dataclass(frozen=True)
class Window:
    """A query sees only its last `n_keys` keys, itself included, and the sequence's `n_first`.

    `heads` says for each layer which of its KV heads are windowed. None means all.
    """

    n_keys: int
    n_first: int = 0
    heads: tuple[tuple[bool, ...], ...] | None = None


@dataclass(frozen=True)
class KeyMask:
    """What is hidden from attention, besides the future. A token always sees itself.

    Attributes:
        hidden: Blocks of keys, each with the queries that may not see it.
        windows: A key must lie within all of these to be seen.
        learned_sinks_until: The queries from this position on do not see the heads' learned sinks.
    """

    hidden: tuple[HiddenKeys, ...] = ()
    windows: tuple[Window, ...] = ()
    learned_sinks_until: int = maxsize

    def __or__(self, other: "KeyMask") -> "KeyMask":
        """Return the mask that hides whatever either of the two hides."""
        return KeyMask(
            self.hidden + other.hidden,
            self.windows + other.windows,
            min(self.learned_sinks_until, other.learned_sinks_until),
        )

    @property
    def first_query(self) -> int:
        """The first position that the mask changes. Earlier tokens run as they do without it."""
        starts = [
            max(block.queries.start, block.keys.start + 1)
            for block in self.hidden
            if block.keys and block.queries
        ]
        starts += [window.n_keys + window.n_first for window in self.windows]
        return min([*starts, self.learned_sinks_until])

    @property
    def is_same_in_all_heads(self) -> bool:
        return all(window.heads is None for window in self.windows)

    @property
    def of_recurrent_layers(self) -> "KeyMask":
        """The part of the mask that a hybrid's recurrent layers follow too."""
        return KeyMask(tuple(block for block in self.hidden if block.skips_tokens))

    def hides(
        self, layer: int, queries: Int[Tensor, "*rows query 1"], keys: Int[Tensor, "..."]
    ) -> Bool[Tensor, "..."]:
        """Return whether each query may not see each key, given the positions of both.

        Where only some KV heads are windowed, they lie along the axis before the queries'.
        """
        is_earlier = keys < queries
        is_hidden = torch.zeros_like(is_earlier)
        for block in self.hidden:
            is_hidden |= _within(keys, block.keys) & _within(queries, block.queries)
        for window in self.windows:
            is_outside = (keys <= queries - window.n_keys) & (keys >= window.n_first)
            if window.heads is not None:
                is_windowed = torch.tensor(window.heads[layer], device=keys.device)
                is_outside = is_outside & is_windowed[:, None, None]
            is_hidden = is_hidden | is_outside
        return is_hidden & is_earlier


NO_MASK = KeyMask()


def skipping(keys: range) -> KeyMask:
    """Return the mask under which the tokens after these know nothing of them."""
    return KeyMask((HiddenKeys(keys, range(keys.stop, maxsize), skips_tokens=True),))


def _within(positions: Int[Tensor, "*shape"], span: range) -> Bool[Tensor, "*shape"]:
    return (positions >= span.start) & (positions < span.stop)

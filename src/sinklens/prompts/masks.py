"""Which keys a condition hides from which queries. Hidden tokens keep their positions."""

from dataclasses import dataclass
from sys import maxsize
from typing import Any


@dataclass(frozen=True)
class HiddenKeys:
    """The queries at some positions may not see the keys at others."""

    keys: range
    queries: range = range(maxsize)


@dataclass(frozen=True)
class KeyMask:
    """What is hidden in every layer and head, besides the future. A token always sees itself.

    Attributes:
        hidden: Blocks of keys, each with the queries that may not see it.
        window: If given, a query sees only this many of its last keys, itself included.
        n_first: How many of the sequence's first keys stay visible outside that window.
        learned_sinks_until: The queries from this position on do not see the heads' learned sinks.
        skips_tokens: Whether a hybrid's recurrent layers skip the hidden tokens too. Otherwise
            only attention loses them, as when they leave a KV cache.
    """

    hidden: tuple[HiddenKeys, ...] = ()
    window: int | None = None
    n_first: int = 0
    learned_sinks_until: int = maxsize
    skips_tokens: bool = False

    @property
    def first_query(self) -> int:
        """The first position that the mask changes. Earlier tokens run as they do without it."""
        starts = [
            max(block.queries.start, block.keys.start + 1)
            for block in self.hidden
            if block.keys and block.queries
        ]
        if self.window is not None:
            starts.append(self.window + self.n_first)
        return min([*starts, self.learned_sinks_until])

    def hides(self, queries: Any, keys: Any) -> Any:
        """Return whether each query may not see each key.

        Both are positions, as NumPy arrays or tensors that broadcast against each other.
        """
        is_earlier = keys < queries
        is_hidden = is_earlier & False
        for block in self.hidden:
            is_hidden |= _within(keys, block.keys) & _within(queries, block.queries)
        if self.window is not None:
            is_hidden |= (keys <= queries - self.window) & (keys >= self.n_first)
        return is_hidden & is_earlier


def hiding_from_later(keys: range) -> KeyMask:
    """Return the mask under which the tokens after these keys do not see them."""
    return KeyMask((HiddenKeys(keys, range(keys.stop, maxsize)),), skips_tokens=True)


def _within(positions: Any, span: range) -> Any:
    return (positions >= span.start) & (positions < span.stop)

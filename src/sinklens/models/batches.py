"""Which pairs run together, and in pieces of what length."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sinklens.models.blocks import Model, device_of
from sinklens.prompts.pairs import Pair

CHUNK_SIZE = 32
# Enough tokens to keep matrix products efficient, and few enough to stay in the CPU's cache.
_TOKENS = 640
# A new batch costs about as much as this many tokens of padding.
_PADDING = 48
_PATTERN_ENTRIES = 2**23
_GPU_FACTOR = 8
_MIN_PIECE = 16


@dataclass(frozen=True)
class Batch:
    """Pairs with the same prefix and fillers, by their rows in the caller's list."""

    rows: list[int]
    pairs: list[Pair]


def plan_batches(
    model: Model, pairs: Sequence[Pair], rows: range, conditions: Sequence[str]
) -> list[Batch]:
    """Batch the given rows by context, then by length so that little is padding."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: len(pairs[row].question)):
        groups[pairs[row].prefix, *(pairs[row].fillers[name] for name in conditions)].append(row)
    batches: list[list[int]] = []
    for group in groups.values():
        batches.append([group[0]])
        for row in group[1:]:
            n_queries = (len(batches[-1]) + 1) * len(pairs[row].question)
            n_keys = max(len(pairs[row].ids(name)) for name in conditions)
            padding = n_queries - sum(len(pairs[each].question) for each in [*batches[-1], row])
            if n_queries > _most_queries(model, n_keys) or padding > _PADDING * _factor(model):
                batches.append([])
            batches[-1].append(row)
    return [Batch(batch, [pairs[row] for row in batch]) for batch in batches]


def piece_lengths(model: Model, n_queries: int, n_keys: int) -> list[int]:
    """Split a long run of queries, so that memory grows with its length and not the square."""
    most = max(_most_queries(model, n_keys), _MIN_PIECE)
    return [min(most, n_queries - start) for start in range(0, n_queries, most)]


def rows_per_batch(model: Model, n_queries: int, n_keys: int) -> int:
    return max(_most_queries(model, n_keys) // n_queries, 1)


def _most_queries(model: Model, n_keys: int) -> int:
    return _factor(model) * min(_TOKENS, _PATTERN_ENTRIES // (model.cfg.n_heads * n_keys))


def _factor(model: Model) -> int:
    return 1 if device_of(model).type == "cpu" else _GPU_FACTOR

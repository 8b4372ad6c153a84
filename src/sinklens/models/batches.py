"""Which pairs run together, and in pieces of what length."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sinklens.models.memory import Need, call_bytes, key_value_bytes, residual_bytes
from sinklens.prompts.pairs import Pair

CHUNK_SIZE = 32
# Enough tokens to keep matrix products efficient, and few enough to stay in the CPU's cache.
_TOKENS = 640
# A new batch costs about as much as this many tokens of padding.
_PADDING = 48
_PATTERN_ENTRIES = 2**21
_GPU_FACTOR = 8
_MIN_PIECE = 16
_RESIDENT_SWEEP_BYTES = 2**28


@dataclass(frozen=True)
class Batch:
    """Pairs with the same prefix and fillers, by their rows in the caller's list."""

    rows: list[int]
    pairs: list[Pair]


def pass_need(
    cfg: Any, pairs: Sequence[Pair], n_layers: int, n_conditions: int, unembeds: bool, whole: bool
) -> Need:
    """One batch's scores and patterns in every condition, and the longest pair's residuals.

    `whole` says that some run takes its prompt in one piece.
    """
    n_keys = max(len(pair.filled_ids) for pair in pairs)
    n_queries = min(max(_most_queries(cfg, n_keys), _MIN_PIECE), n_keys * len(pairs))
    working = call_bytes(cfg, n_queries, n_keys, n_patterns=4 + 4 * n_conditions)
    working += n_conditions * (residual_bytes(cfg, n_keys) + 2 * key_value_bytes(cfg, n_keys))
    working += call_bytes(cfg, n_keys, n_keys) * whole
    return Need("The pass over the layers", cfg, working, n_layers, unembeds)


def carried_bytes(cfg: Any, pairs: Sequence[Pair], n_conditions: int) -> int:
    """The residuals that these pairs carry from one block to the next, at most."""
    return n_conditions * residual_bytes(cfg, sum(len(pair.filled_ids) for pair in pairs))


def plan_sweeps(
    cfg: Any, pairs: Sequence[Pair], conditions: Sequence[str], chunk_size: int, spare: int | None
) -> list[list[Batch]]:
    """The batches that go up through the blocks together.

    That is a chunk, or if blocks are streamed as many as fit in `spare` bytes. Batches never span
    chunks, so the numbers do not depend on it.
    """
    sweeps: list[list[Batch]] = []
    room = -1
    for start in range(0, len(pairs), chunk_size):
        rows = range(start, min(start + chunk_size, len(pairs)))
        room = -1 if spare is None else room
        for batch in _plan_batches(cfg, pairs, rows, conditions):
            size = carried_bytes(cfg, batch.pairs, len(conditions))
            if size > room:
                sweeps.append([])
                room = _RESIDENT_SWEEP_BYTES if spare is None else spare
            sweeps[-1].append(batch)
            room -= size
    return sweeps


def context_key(pair: Pair, conditions: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    return pair.prefix, *(pair.fillers[name] for name in conditions)


def _plan_batches(
    cfg: Any, pairs: Sequence[Pair], rows: range, conditions: Sequence[str]
) -> list[Batch]:
    """Batch the given rows by context, then by length so that little is padding."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: len(pairs[row].question)):
        groups[context_key(pairs[row], conditions)].append(row)
    batches: list[list[int]] = []
    for group in groups.values():
        batches.append([group[0]])
        for row in group[1:]:
            n_queries = (len(batches[-1]) + 1) * len(pairs[row].question)
            n_keys = max(len(pairs[row].ids(name)) for name in conditions)
            padding = n_queries - sum(len(pairs[each].question) for each in [*batches[-1], row])
            if n_queries > _most_queries(cfg, n_keys) or padding > _PADDING * _factor(cfg):
                batches.append([])
            batches[-1].append(row)
    return [Batch(batch, [pairs[row] for row in batch]) for batch in batches]


def piece_lengths(cfg: Any, n_queries: int, n_keys: int) -> list[int]:
    """Split a long run of queries, so that memory grows with its length and not the square."""
    most = max(_most_queries(cfg, n_keys), _MIN_PIECE)
    return [min(most, n_queries - start) for start in range(0, n_queries, most)]


def rows_per_batch(cfg: Any, n_queries: int, n_keys: int) -> int:
    return max(_most_queries(cfg, n_keys) // n_queries, 1)


def _most_queries(cfg: Any, n_keys: int) -> int:
    return _factor(cfg) * min(_TOKENS, _PATTERN_ENTRIES // (cfg.n_heads * n_keys))


def _factor(cfg: Any) -> int:
    return 1 if str(cfg.device) == "cpu" else _GPU_FACTOR

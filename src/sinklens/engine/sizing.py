"""How many tokens go through a block at once, and the memory that each kind of job then needs.

The sizes are fixed and never follow the free memory, because they decide the order of sums, and so
the last digits of every number. A `Need` is checked against the memory before a job starts.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

from sinklens.engine.spans import Span
from sinklens.models.backend import Backend
from sinklens.models.config import ModelConfig
from sinklens.models.memory import Need, call_bytes, key_value_bytes, residual_bytes
from sinklens.prompts.pairs import Pair

CHUNK_SIZE = 32
"""The most pairs in one batch of the pass. A study saves its progress after each such chunk."""

CARRIED_BYTES = 2**27
"""The most residual stream that one batch carries from a block to the next."""

# This is enough tokens to keep matrix products efficient, and few enough to stay in a CPU's cache.
_TOKENS = 640
_PATTERN_ENTRIES = 2**21
_GPU_FACTOR = 8
_FEWEST_TOKENS = 16
# While a layer reads a prompt, it may hold the keys of its prefix, of that with the filler, and of
# the whole prompt.
_COPIES_WHILE_READING = 3
# Sampling makes five float64 numbers of each float32 logit.
_BYTES_PER_LOGIT = 44


def most_tokens(cfg: ModelConfig, n_keys: int = 1) -> int:
    """Return how many tokens one call of a block takes, if each has scores over `n_keys` keys."""
    n_tokens = min(_TOKENS, _PATTERN_ENTRIES // (cfg.n_heads * n_keys))
    if str(cfg.device) != "cpu":
        n_tokens *= _GPU_FACTOR
    return max(n_tokens, _FEWEST_TOKENS)


def pack(backend: Backend, spans: Sequence[Span], with_patterns: bool) -> list[list[Span]]:
    """Divide the spans, in order, into groups of about equal size, each for one call of a block.

    `with_patterns` says that the attention patterns are kept, so that fewer tokens fit.
    """
    if not backend.can_pack:
        return [[span] for span in spans]
    # A span's load is the share of one call that it fills.
    loads = [
        span.n_tokens / most_tokens(backend.cfg, span.stop if with_patterns else 1)
        for span in spans
    ]
    # The calls may be a fifth of one too full, which is faster than adding a nearly empty one.
    n_calls = max(round(sum(loads) + 0.3), 1)
    groups: list[list[Span]] = [[] for _ in range(n_calls)]
    calls_per_load = n_calls / (sum(loads) or 1)
    for span, load, end in zip(spans, loads, accumulate(loads), strict=True):
        middle = end - load / 2
        groups[int(middle * calls_per_load)].append(span)
    return [group for group in groups if group]


def longest(pairs: Sequence[Pair]) -> int:
    """Return the number of tokens in the longest of these prompts, in any condition."""
    return max(
        len(pair.context(condition)) + len(pair.question)
        for pair in pairs
        for condition in pair.fillers
    )


def carried_bytes(cfg: ModelConfig, pairs: Sequence[Pair], n_conditions: int) -> int:
    """Return the most residual stream that these pairs carry from one block to the next."""
    return n_conditions * residual_bytes(cfg, sum(longest([pair]) for pair in pairs))


def pass_need(
    cfg: ModelConfig,
    pairs: Sequence[Pair],
    n_layers: int,
    n_conditions: int,
    unembeds: bool,
    whole: bool,
) -> Need:
    """Return the memory that `run_pass` needs for these pairs.

    That is one call's temporaries, its patterns in every condition, and the residuals that are
    carried. `whole` says that some condition runs each prompt in one piece.
    """
    n_keys = longest(pairs)
    n_queries = min(most_tokens(cfg, n_keys), n_keys * len(pairs))
    working = call_bytes(cfg, n_queries, n_keys, n_patterns=4 + 4 * n_conditions)
    working += n_conditions * (residual_bytes(cfg, n_keys) + 2 * key_value_bytes(cfg, n_keys))
    working += min(carried_bytes(cfg, pairs[1:CHUNK_SIZE], n_conditions), CARRIED_BYTES)
    if whole:
        working += call_bytes(cfg, n_keys, n_keys)
    return Need("The pass over the layers", cfg, working, n_layers, unembeds)


def patching_need(
    cfg: ModelConfig,
    n_tokens: int,
    sites: Collection[str],
    gradients: bool,
    batch_size: int | None = None,
) -> Need:
    """Return the memory that patching needs for a prompt of `n_tokens`.

    That is two recordings of these sites and one call. With gradients, every block's temporaries
    and weights are held too.
    """
    per_layer = 2 * (residual_bytes(cfg, n_tokens) + key_value_bytes(cfg, n_tokens))
    per_layer += len(sites) * residual_bytes(cfg, n_tokens)
    if "pattern" in sites:
        per_layer += 2 * cfg.n_heads * n_tokens**2 * cfg.dtype.itemsize
    if gradients:
        per_layer += call_bytes(cfg, n_tokens, n_tokens)
    call = call_bytes(cfg, max(most_tokens(cfg, n_tokens), n_tokens), n_tokens)
    carried = min(residual_bytes(cfg, n_tokens) * cfg.n_layers * cfg.n_heads, CARRIED_BYTES)
    job = "Attribution patching" if gradients else "Patching"
    working = cfg.n_layers * per_layer + call + carried
    need = Need(job, cfg, working, cfg.n_layers, unembeds=True, can_stream=not gradients)
    n_patches = min(batch_size or 1, cfg.n_layers * cfg.n_heads)
    return _batched(need, "patching.batch_size", n_patches, call_bytes(cfg, n_tokens, n_tokens))


def gradient_need(cfg: ModelConfig, job: str, n_tokens: int) -> Need:
    """Return the memory that `backpropagate` needs for sequences of `n_tokens`.

    That is every block's input, and one block's graph with the gradients that go through it.
    """
    n_at_once = max(most_tokens(cfg), n_tokens)
    working = (cfg.n_layers + 4) * residual_bytes(cfg, n_at_once)
    working += 2 * call_bytes(cfg, n_at_once, n_tokens, n_patterns=2)
    return Need(job, cfg, working, cfg.n_layers, unembeds=True)


def generation_need(cfg: ModelConfig, n_tokens: int, batch_size: int) -> Need:
    """Return the memory that a batch of generations needs. `n_tokens` counts the new tokens too."""
    per_sequence = (cfg.n_layers + _COPIES_WHILE_READING) * key_value_bytes(cfg, n_tokens)
    per_sequence += residual_bytes(cfg, n_tokens) + _BYTES_PER_LOGIT * cfg.d_vocab
    # A call takes one prompt whole, or several short ones side by side.
    n_packed = min(most_tokens(cfg), n_tokens * batch_size)
    call = max(call_bytes(cfg, n_tokens, n_tokens), call_bytes(cfg, n_packed, 0))
    working = per_sequence + call
    need = Need("Generation", cfg, working, cfg.n_layers, unembeds=True, can_stream=False)
    return _batched(need, "behaviour.batch_size", batch_size, per_sequence)


def _batched(need_of_one: Need, setting: str, batch_size: int, per_sequence: int) -> Need:
    """Return the need of a batch, with the name of the setting that makes it smaller."""
    return replace(
        need_of_one,
        working=need_of_one.working + (batch_size - 1) * per_sequence,
        batch_setting=setting,
        batch_size=batch_size,
        per_sequence=per_sequence,
    )

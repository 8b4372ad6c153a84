"""The residual stream of all prompts at once, one layer at a time.

A probe is fitted across prompts, so it needs them all at the same layer. The shared pass cannot
give that: it takes each batch through every layer before it starts the next.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from sinklens.engine.layers import run_layers
from sinklens.engine.prompt_spans import SpanMaker
from sinklens.engine.sizing import CHUNK_SIZE, longest, most_tokens
from sinklens.engine.spans import Changes
from sinklens.models.backend import Backend
from sinklens.models.config import ModelConfig
from sinklens.models.memory import call_bytes, key_value_bytes, residual_bytes
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import n_shared


def block_outputs(
    backend: Backend,
    pairs: Sequence[Pair],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int],
) -> Iterator[tuple[int, Float[Tensor, "place prompt d_model"]]]:
    """Yield each of these layers with its output in the filled prompts, at each one's `positions`.

    The tensor is overwritten for the next layer.
    """
    batches = []
    for start in range(0, len(pairs), CHUNK_SIZE):
        chunk = pairs[start : start + CHUNK_SIZE]
        maker = SpanMaker(backend, chunk, shares_questions=False)
        batches.append([maker.spans(pair, "filled", Changes()).in_order for pair in chunk])
    prompts = [spans for batch in batches for spans in batch]
    outputs = prompts[0][0].residual.new_empty(len(positions[0]), len(pairs), backend.cfg.d_model)
    for layer in steps(range(max(layers) + 1)):
        for batch in batches:
            distinct = list(dict.fromkeys(span for spans in batch for span in spans))
            for _ in run_layers(backend, distinct, [layer]):
                pass
            for span in distinct:
                span.cache.clear()
        if layer in layers:
            for row, spans in enumerate(prompts):
                residual = torch.cat([span.residual[0] for span in spans])
                outputs[:, row] = residual[list(positions[row])]
            yield layer, outputs


def block_outputs_bytes(cfg: ModelConfig, pairs: Sequence[Pair], n_places: int) -> int:
    """Return the memory that `block_outputs` takes beside the weights."""
    n_keys, n_common = longest(pairs), n_shared(pair.context("filled") for pair in pairs)
    n_batches = -(-len(pairs) // CHUNK_SIZE)
    n_carried = n_batches * n_common + sum(len(pair.filled_ids) - n_common for pair in pairs)
    return (
        residual_bytes(cfg, n_carried + n_places * len(pairs))
        + 2 * key_value_bytes(cfg, min(CHUNK_SIZE, len(pairs)) * n_keys)
        + call_bytes(cfg, most_tokens(cfg), n_keys)
    )

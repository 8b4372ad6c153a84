"""Letting a model go on greedily from many prompts that share their starts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sinklens.engine.generation import Request, choose_tokens, generate
from sinklens.engine.sizing import generation_need, longest
from sinklens.engine.spans import Changes
from sinklens.engine.stopping import Stopping
from sinklens.models.config import ModelConfig
from sinklens.models.hooked.streaming import reserve
from sinklens.models.memory import Need
from sinklens.models.model import Model
from sinklens.models.stop_tokens import stop_tokens
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair, check_fits


def writing_need(cfg: ModelConfig, n_tokens: int, batch_size: int) -> Need:
    return replace(generation_need(cfg, n_tokens, batch_size), batch_setting="reasoning.batch_size")


def write(
    model: Model, pairs: Sequence[Pair], max_new_tokens: int, batch_size: int
) -> list[tuple[str, bool]]:
    """Return the text after each filled prompt, and whether it ended before the token limit."""
    if not pairs:
        return []
    for pair in pairs:
        check_fits(model.cfg, pair, max_new_tokens)
    n_tokens = longest(pairs) + max_new_tokens
    reserve(model, writing_need(model.cfg, n_tokens, min(batch_size, len(pairs))))
    stop_ids, unused_draws, written = stop_tokens(model), np.random.default_rng(0), []
    choose = partial(choose_tokens, temperature=0.0, top_p=1.0)
    for start in steps(range(0, len(pairs), batch_size)):
        requests = [
            Request(
                pair,
                unused_draws,
                Stopping(model.tokenizer, pair.filled_ids, stop_ids, pair.stop_strings),
            )
            for pair in pairs[start : start + batch_size]
        ]
        generated = generate(model, requests, "filled", Changes(), max_new_tokens, choose)
        for request, ids in zip(requests, generated, strict=True):
            written.append(request.stopping.read(ids))
    return written

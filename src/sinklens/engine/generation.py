"""Batched generation with a KV cache, whose result does not depend on the batch.

The prompts are read first, with their common tokens computed once. Their keys and values then go
into one padded buffer, and each step runs one new token of every sequence that has not ended.
Reading from a GPU waits for it, so a step reads only twice: whether all was finite, and the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sinklens.engine.layers import embed, run_layers, unembed
from sinklens.engine.prompt_spans import SpanMaker
from sinklens.engine.spans import Changes, KeysOrValues, KVCache, Span
from sinklens.engine.stopping import Stopping
from sinklens.models.backend import Backend, checking_finite_once
from sinklens.models.backend_choice import backend_for
from sinklens.models.devices import double, full_precision
from sinklens.models.kernels import sorted_rows
from sinklens.models.model import Model
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair

Chooser = Callable[[Tensor, Sequence[np.random.Generator]], Tensor]
"""A function from one step's logits and each row's random numbers to each row's next token."""


@dataclass(frozen=True)
class Request:
    """One generation to make. It has random numbers of its own, so the batch does not matter."""

    pair: Pair
    draws: np.random.Generator
    stopping: Stopping


def choose_tokens(
    logits: Float[Tensor, "batch vocab"],
    draws: Sequence[np.random.Generator],
    temperature: float,
    top_p: float,
) -> Int[Tensor, " batch"]:
    """Return each row's next token, on the logits' device. A temperature of 0 is greedy."""
    if not temperature:
        return logits.argmax(-1)
    probabilities = (double(logits) / temperature).softmax(-1)
    if top_p < 1:
        falling = -sorted_rows(-probabilities)
        last_kept = (falling.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        probabilities = probabilities.where(probabilities >= falling.gather(-1, last_kept), 0)
    cumulative = probabilities.cumsum(-1)
    uniform = torch.tensor([[generator.random()] for generator in draws], dtype=torch.float64)
    return (cumulative / cumulative[:, -1:] <= uniform.to(cumulative.device)).sum(-1)


@torch.no_grad()
@full_precision()
def generate(
    model: Model,
    requests: Sequence[Request],
    condition: str,
    changes: Changes,
    max_new_tokens: int,
    choose: Chooser,
) -> list[list[int]]:
    """Return each request's new tokens, with the one that stopped it.

    The condition's mask and edits act on the new tokens as they do on the prompt.
    """
    backend = backend_for(model, {edit.hook_name for edit in changes.edits})
    is_batched = backend.can_pack and not any(
        edit.is_user_hook or edit.pair_index is not None for edit in changes.edits
    )
    batches = [requests] if is_batched else [[request] for request in requests]
    generated = []
    for batch in steps(batches):
        logits, ending = _read_prompts(
            backend, batch, condition, changes, max_new_tokens, is_batched
        )
        generated += _decode(backend, ending, logits, batch, max_new_tokens, choose)
        # The next prompt needs the room that these keys and values take.
        del ending
    return generated


def _read_prompts(
    backend: Backend,
    requests: Sequence[Request],
    condition: str,
    changes: Changes,
    max_new_tokens: int,
    is_batched: bool,
) -> tuple[Float[Tensor, "batch vocab"], Span]:
    """Return each request's first logits, and an empty span that starts after the prompts."""
    # The samples of one prompt have the same pair, which is read once.
    pairs = {id(request.pair): request.pair for request in requests}
    maker = SpanMaker(backend, list(pairs.values()), shares_questions=True)
    prompts = {key: maker.spans(pair, condition, changes) for key, pair in pairs.items()}
    spans = list(dict.fromkeys(span for prompt in prompts.values() for span in prompt.in_order))
    last_spans = [prompts[id(request.pair)].private[-1] for request in requests]
    no_tokens = torch.empty(0, 0, 0)
    if is_batched:
        cache = _PaddedCache(last_spans, max_new_tokens)
        masks = [span.masks[0] for span in last_spans]
        ending = Span(
            no_tokens, cache, cache.prompt_width, changes.edits, masks, padding=cache.padding
        )
    else:
        (last,) = last_spans
        ending = Span(no_tokens, last.cache, last.stop, last.edits, last.masks)
    for layer in range(backend.cfg.n_layers):
        for _ in run_layers(backend, spans, [layer]):
            pass
        if isinstance(ending.cache, _PaddedCache):
            # The keys and values move a layer at a time, so that they are never all held twice.
            ending.cache.fill(layer, [span.cache.keys_and_values[layer] for span in last_spans])
            for span in spans:
                span.cache.clear()
    distinct = list(dict.fromkeys(last_spans))
    logits = dict(zip(distinct, unembed(backend, distinct, [[-1]] * len(distinct)), strict=True))
    return torch.stack([logits[span][0, 0] for span in last_spans]), ending


def _decode(
    backend: Backend,
    ending: Span,
    logits: Float[Tensor, "batch vocab"],
    requests: Sequence[Request],
    max_new_tokens: int,
    choose: Chooser,
) -> list[list[int]]:
    """Generate from what `_read_prompts` returns, until every sequence has ended."""
    generated: list[list[int]] = [[] for _ in requests]
    running = list(range(len(requests)))
    for n_generated in steps(range(max_new_tokens)):
        if not running:
            # The progress bar still has to reach the end of this batch.
            continue
        if n_generated:
            tokens = torch.tensor([generated[index][-1:] for index in running])
            logits = _next_logits(backend, ending, tokens, ending.start + n_generated - 1)
        chosen = choose(logits, [requests[index].draws for index in running]).tolist()
        for index, token in zip(running, chosen, strict=True):
            generated[index].append(token)
        unfinished_rows = [
            row
            for row, index in enumerate(running)
            if not requests[index].stopping.is_reached(generated[index])
        ]
        if 0 < len(unfinished_rows) < len(running) and isinstance(ending.cache, _PaddedCache):
            ending.cache.keep(unfinished_rows)
            ending.masks = [ending.masks[row] for row in unfinished_rows]
            ending.padding = [ending.padding[row] for row in unfinished_rows]
        running = [running[row] for row in unfinished_rows]
    return generated


def _next_logits(
    backend: Backend, ending: Span, tokens: Int[Tensor, "batch 1"], start: int
) -> Float[Tensor, "batch vocab"]:
    """Run each sequence's newest token, which has `start` keys before it, and return its logits."""
    span = embed(
        backend,
        tokens,
        ending.cache,
        start=start,
        edits=ending.edits,
        masks=ending.masks,
        padding=ending.padding,
    )
    with checking_finite_once(backend.cfg):
        for _ in run_layers(backend, [span], range(backend.cfg.n_layers)):
            pass
        return next(unembed(backend, [span], [[-1]]))[:, 0]


class _PaddedCache(KVCache):
    """The keys and values of many sequences in one buffer, which is written in place.

    The sequences are padded on the left, so a layer's sliding window covers each one's last tokens.

    Args:
        last_spans: The span that ends each sequence's prompt.
        n_steps: How many new tokens to leave room for.
    """

    def __init__(self, last_spans: Sequence[Span], n_steps: int) -> None:
        super().__init__()
        self.prompt_width = max(span.stop for span in last_spans)
        self.padding = [self.prompt_width - span.stop for span in last_spans]
        self.n_steps = n_steps
        self.n_filled: dict[int, int] = {}

    def fill(self, layer: int, prompts: Sequence[tuple[KeysOrValues, KeysOrValues]]) -> None:
        """Make one layer's buffer, and put each prompt's keys and values in it."""
        n_rows, n_keys = len(prompts), self.prompt_width + self.n_steps
        keys, values = (
            like.new_zeros(n_rows, like.shape[1], n_keys, like.shape[3]) for like in prompts[0]
        )
        for row, (keys_and_values, start) in enumerate(zip(prompts, self.padding, strict=True)):
            columns = slice(start, self.prompt_width)
            keys[row, :, columns], values[row, :, columns] = keys_and_values
        self.keys_and_values[layer] = keys, values
        self.n_filled[layer] = self.prompt_width

    def extend(self, layer: int, keys: KeysOrValues, values: KeysOrValues) -> tuple[Tensor, Tensor]:
        self.n_filled[layer] += 1
        n_keys = self.n_filled[layer]
        all_keys, all_values = (buffer[:, :, :n_keys] for buffer in self.keys_and_values[layer])
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        return all_keys, all_values

    def keep(self, rows: Sequence[int]) -> None:
        """Keep these rows, and drop the other sequences, which have ended."""
        for layer, (keys, values) in self.keys_and_values.items():
            for new_row, row in enumerate(rows):
                if new_row != row:
                    keys[new_row], values[new_row] = keys[row], values[row]
            self.keys_and_values[layer] = keys[: len(rows)], values[: len(rows)]

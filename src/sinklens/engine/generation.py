"""Batched, cached generation, whose result does not depend on the batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sinklens.engine.ascent import ascend, embed, unembed
from sinklens.engine.prompt_runs import RunMaker
from sinklens.engine.runs import Edit, Heads, Past, Run
from sinklens.models.backend import Backend, Model
from sinklens.models.devices import full_precision
from sinklens.models.lens_backends import FusedBackend, backend_for
from sinklens.progress import steps
from sinklens.prompts.pairs import Pair


@dataclass(frozen=True)
class Request:
    pair: Pair
    choose: Callable[[Tensor], int]
    """From one step's logits to the next token."""


@torch.no_grad()
@full_precision()
def generate(
    model: Model,
    requests: Sequence[Request],
    condition: str,
    edits: Sequence[Edit],
    max_new_tokens: int,
    stop: Collection[int],
) -> list[list[int]]:
    """Each request's new tokens, with the one that stopped it."""
    backend = backend_for(model, {edit.point for edit in edits})
    together = backend.packs and not any(edit.alone for edit in edits)
    if isinstance(backend, FusedBackend):
        backend.keep_reordered()
    generated = []
    for batch in steps([requests] if together else [[each] for each in requests]):
        logits, pasts, lengths = _read_prompts(backend, batch, condition, edits)
        hidden = [each.pair.hidden(condition) for each in batch]
        if together:
            past = _PaddedPast(pasts, lengths, hidden, max_new_tokens)
            run = Run(torch.empty(0, 0, 0), past, max(lengths), edits, padding=past.padding)
        else:
            run = Run(torch.empty(0, 0, 0), pasts[0], lengths[0], edits, hidden[0])
        del pasts
        generated += _decode(backend, run, logits, batch, max_new_tokens, stop)
    return generated


def _read_prompts(
    backend: Backend, requests: Sequence[Request], condition: str, edits: Sequence[Edit]
) -> tuple[list[Tensor], list[Past], list[int]]:
    """Each request's first logits, its keys and values, and its length."""
    # Samples of one prompt share its reading.
    pairs = {id(each.pair): each.pair for each in requests}
    maker = RunMaker(backend, list(pairs.values()))
    own = {key: maker.runs(pair, condition, edits).own for key, pair in pairs.items()}
    runs = [run for each in (*maker.shared.values(), *own.values()) for run in each]
    for _ in ascend(backend, runs, range(backend.cfg.n_layers)):
        pass
    ends = [each[-1] for each in own.values()]
    logits = dict(zip(own, unembed(backend, ends, [[-1]] * len(ends)), strict=True))
    keys = [id(each.pair) for each in requests]
    return (
        [logits[key][0, 0] for key in keys],
        [own[key][-1].past for key in keys],
        [own[key][-1].stop for key in keys],
    )


def _decode(
    backend: Backend,
    state: Run,
    logits: Sequence[Tensor],
    requests: Sequence[Request],
    max_new_tokens: int,
    stop: Collection[int],
) -> list[list[int]]:
    """`state` has the past, the edits and the start of the first new token's run."""
    generated: list[list[int]] = [[] for _ in requests]
    running, past, padding = list(range(len(requests))), state.past, list(state.padding)
    for start in steps(range(state.start, state.start + max_new_tokens)):
        if running and start > state.start:
            tokens = torch.tensor([generated[index][-1:] for index in running])
            fields = {"edits": state.edits, "hidden": state.hidden, "padding": padding}
            run = embed(backend, tokens, past, start=start - 1, **fields)
            for _ in ascend(backend, [run], range(backend.cfg.n_layers)):
                pass
            logits = list(next(unembed(backend, [run], [[-1]]))[:, 0])
        for index, own in zip(running, logits, strict=False):
            generated[index].append(requests[index].choose(own))
        rows = [row for row, index in enumerate(running) if generated[index][-1] not in stop]
        if rows and len(rows) < len(running) and isinstance(past, _PaddedPast):
            past.keep(rows)
            padding = [padding[row] for row in rows]
        running = [running[row] for row in rows]
    return generated


class _PaddedPast(Past):
    """Many sequences' keys and values in one buffer, which is written in place.

    They are padded on the left, which keeps a sliding window over each one's own tokens.
    """

    visible: Tensor

    def __init__(
        self,
        pasts: Sequence[Past],
        lengths: Sequence[int],
        hidden: Sequence[slice | None],
        n_steps: int,
    ) -> None:
        super().__init__()
        width = max(lengths)
        self.padding = [width - length for length in lengths]
        self.n_filled = dict.fromkeys(pasts[0].heads, width)
        for layer, first in pasts[0].heads.items():
            keys, values = (
                each.new_zeros(len(pasts), each.shape[1], width + n_steps, each.shape[3])
                for each in first
            )
            for row, (past, start) in enumerate(zip(pasts, self.padding, strict=True)):
                keys[row, :, start:width], values[row, :, start:width] = past.heads[layer]
            self.heads[layer] = keys, values
        self.visible = torch.ones(len(pasts), width + n_steps, dtype=torch.bool, device=keys.device)
        for row, (start, span) in enumerate(zip(self.padding, hidden, strict=True)):
            self.visible[row, :start] = False
            self.visible[row, start:][span or slice(0)] = False

    def extend(self, layer: int, keys: Heads, values: Heads) -> tuple[Tensor, Tensor]:
        self.n_filled[layer] = stop = self.n_filled[layer] + 1
        all_keys, all_values = (each[:, :, :stop] for each in self.heads[layer])
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        return all_keys, all_values

    def keep(self, rows: Sequence[int]) -> None:
        """Drop the other sequences, which have finished."""
        for layer, (keys, values) in self.heads.items():
            for place, row in enumerate(rows):
                if place != row:
                    keys[place], values[place] = keys[row], values[row]
            self.heads[layer] = keys[: len(rows)], values[: len(rows)]
        self.visible = self.visible[list(rows)]

"""The one pass that every measurement shares.

A chunk of pairs goes through block 0 in every condition, then through block 1, and so on. Observers
reduce what each block computed, and its tensors are dropped.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from tqdm.auto import tqdm

from sinklens.models import blocks
from sinklens.models.batches import CHUNK_SIZE, Batch, context_key, pass_need, plan_sweeps
from sinklens.models.blocks import Model
from sinklens.models.groups import Route, SharedContext, Unshared
from sinklens.models.hooks import user_hooks
from sinklens.models.observers import Observer, Visit
from sinklens.models.on_demand import reserve
from sinklens.models.streams import Reach
from sinklens.prompts.answers import read_positions
from sinklens.prompts.pairs import Pair


def run_pass(
    model: Model,
    pairs: Sequence[Pair],
    observers: Sequence[Observer],
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
) -> None:
    interventions = {
        name: hooks for each in observers for name, hooks in each.interventions.items()
    }
    wanted = dict.fromkeys(name for each in observers for name in each.conditions)
    conditions = [name for name in wanted if name not in interventions]
    readers = [each for each in observers if each.reads_output]
    route = Route(model, conditions, interventions, with_answers=bool(readers))
    n_layers = model.cfg.n_layers if readers else 1 + max(max(each.layers) for each in observers)

    whole = bool(interventions or user_hooks(model))
    spare = reserve(model, pass_need(model.cfg, pairs, n_layers, len(wanted), bool(readers), whole))
    bar = tqdm(total=len(pairs) * n_layers, desc="Blocks", leave=False, disable=not progress)
    with bar, torch.no_grad():
        for sweep in plan_sweeps(model.cfg, pairs, conditions, chunk_size, spare):
            groups = _make_groups(route, sweep)
            for layer in range(n_layers):
                watching = [each for each in observers if layer in each.layers]
                visit = Visit(
                    layer, watching, _reach(watching, layer == n_layers - 1 and not readers)
                )
                for group in groups:
                    group.advance(visit)
                bar.update(sum(len(batch.rows) for batch in sweep))
            for group in groups if readers else ():
                _read_outputs(route, group, readers)


def _reach(watching: Sequence[Observer], is_last: bool) -> Reach:
    if any(each.reads_mlp for each in watching):
        return Reach.MLP
    return (
        Reach.ATTENTION
        if is_last and not any(each.reads_block for each in watching)
        else Reach.BLOCK
    )


def _make_groups(route: Route, batches: list[Batch]) -> Sequence[SharedContext | Unshared]:
    if user_hooks(route.model):
        return [Unshared(route, batch) for batch in batches]
    groups = groupby(batches, lambda batch: context_key(batch.pairs[0], route.conditions))
    return [SharedContext(route, list(same)) for _, same in groups]


@blocks.inference()
def _read_outputs(
    route: Route, group: SharedContext | Unshared, readers: Sequence[Observer]
) -> None:
    model = route.model
    for number, batch in enumerate(group.batches):
        for index, (row, pair) in enumerate(zip(batch.rows, batch.pairs, strict=True)):
            residuals, read = group.final_residuals(number, index), read_positions(pair.answer)
            if isinstance(group, Unshared):
                logits = [
                    blocks.logits_at(model, each[None], read)[0] for each in residuals.values()
                ]
            else:
                ends = torch.stack([each[read] for each in residuals.values()])
                logits = list(blocks.logits_at(model, ends, range(len(read))))
            for reader in readers:
                reader.read_output(row, dict(zip(residuals, logits, strict=True)))

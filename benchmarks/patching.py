"""Patching GPT-2's heads against a hooked pass each, and how well attribution ranks heads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from scipy.stats import spearmanr

import sinklens as sl
from benchmarks.baselines import against_both
from benchmarks.measuring import GPT2, PYTHIA, SMOLLM2, Figure
from sinklens.results.statistics import pooled

_N_PREFIX, _N_QUESTION = 17, 50


def run() -> Iterator[Figure]:
    model = sl.load_model(GPT2, device="cpu")
    longest = max(sl.make_pairs(model), key=lambda pair: len(pair.question))
    question = longest.question[:_N_QUESTION]
    pair = replace(longest, prefix=longest.prefix[:_N_PREFIX], question=question, answer=None)
    ours = {
        f"Patching, {method}": (partial(sl.patch_heads, model, [pair], method=method), target)
        for method, target in (("exact", 8), ("attribution", 50))
    }
    yield from against_both(model, partial(_hook_each_head, pair=pair), ours)
    for name in (SMOLLM2, PYTHIA, GPT2):
        yield _rank_correlation(name)


@torch.no_grad()
def _hook_each_head(model: Any, pair: sl.Pair) -> None:
    _, cache = model.run_with_cache(torch.tensor([pair.plain_ids]))

    def swap(z: torch.Tensor, hook: Any, head: int) -> None:
        z[:, -_N_QUESTION:, head] = cache[hook.name][:, -_N_QUESTION:, head]

    for layer, head in product(range(model.cfg.n_layers), range(model.cfg.n_heads)):
        hook = (f"blocks.{layer}.attn.hook_z", partial(swap, head=head))
        model.run_with_hooks(torch.tensor([pair.filled_ids]), fwd_hooks=[hook])


def _rank_correlation(name: str) -> Figure:
    model = sl.load_model(name, device="cpu")
    pairs = sl.make_pairs(model)[:8]
    results = [
        sl.patch_heads(model, pairs, method=m, answers=False) for m in ("exact", "attribution")
    ]
    projection, recovery = (
        spearmanr(*(pooled(result, metric)["mean"].values.ravel() for result in results)).statistic
        for metric in ("projection", "recovery")
    )
    detail = f"of projection over heads, 8 prompts; of recovery {recovery:.2f}"
    return Figure(f"Attribution against exact, {name}, rank correlation", projection, detail)

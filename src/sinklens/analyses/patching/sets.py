"""Patching several heads together."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from sinklens.analyses.base.inputs import as_list, check_pairs, is_index
from sinklens.analyses.patching.aligned import Alignment
from sinklens.analyses.patching.experiment import Experiment, prompt_digest
from sinklens.analyses.patching.heads import HEAD_PATCHING, patch_heads, rank_heads
from sinklens.analyses.patching.metrics import Metric
from sinklens.engine.patches import Replacement
from sinklens.errors import SinklensError, Undefined
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.results.variables import Variable

HEAD_SET = replace(HEAD_PATCHING, name="head_set")
TOP_HEADS = replace(
    HEAD_PATCHING,
    name="top_heads",
    ignores={*HEAD_PATCHING.ignores, "confirm"} - {"n_random", "sizes"},
)


def patch_head_set(
    model: Model,
    pairs: Iterable[Pair],
    heads: Iterable[Sequence[int]],
    site: str = "z",
    *,
    direction: str = "plain_to_filled",
    position_embedding: bool = False,
    metric: Metric | None = None,
    answers: bool | None = None,
) -> xr.Dataset:
    """Patch the given (layer, head) pairs all at once, with the metrics of `patch_heads`.

    Args:
        model, pairs, site, direction, metric, answers: As for `patch_heads`.
        heads: (layer, head) pairs.
        position_embedding: Whether to patch that too. Filler moves the question to later positions,
            and where positions are embedded, as in GPT-2, no head carries that.
    """
    alignment = Alignment(site, direction)
    experiment = Experiment(model, pairs, metric, answers, None, progress=False)
    chosen = _check_heads(model, heads)
    result = experiment.new_result({})
    experiment.include_metrics(result, [])
    with experiment.running("patching"):
        for runs in experiment.runs(
            result, alignment.source, alignment.destination, [site, "resid"]
        ):
            edits = alignment.edits(runs, chosen)
            if position_embedding:
                embedded = alignment.values(runs, 0, "resid")
                edits.append(Replacement(0, "resid", alignment.positions(runs), embedded))
            values = experiment.exact(runs, [edits])
            experiment.put(result, runs, {name: each[0] for name, each in values.items()})
    names = {
        "heads": ", ".join(f"{layer}.{head}" for layer, head in chosen),
        "position_embedding": "patched" if position_embedding else "not patched",
    }
    return experiment.dataset(result, HEAD_SET, alignment.attrs | names)


def patch_top_heads(
    model: Model,
    pairs: Iterable[Pair],
    ranking: xr.Dataset | None = None,
    *,
    sizes: Sequence[int] | None = None,
    n_random: int = 3,
    seed: int = 0,
    metric: Metric | None = None,
    answers: bool | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """The effect recovered by the top k heads together, beside `n_random` draws of k random ones.

    Args:
        model, pairs, metric, answers, batch_size, progress: As for `patch_heads`.
        ranking: What `patch_heads` gave on other prompts, which sets the site and the direction.
            Left out, the first half of `pairs` ranks the heads and the second scores them.
        sizes: The values of k. By default the powers of 2, then all heads.
        n_random: How many random orders of the heads to draw. To show that the top heads beat
            random ones takes 19, and each costs as much as the top heads do.
        seed: The seed that they are drawn from.
    """
    pairs = check_pairs(model, pairs)
    if ranking is None:
        if len(pairs) < 2:
            raise SinklensError(
                "Give two prompts or more: some choose the heads, others score them."
            )
        choosing, pairs = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        ranking = patch_heads(
            model, choosing, answers=False, batch_size=batch_size, progress=progress
        )
    _check_ranking(model, ranking, pairs)
    alignment = Alignment(ranking.site, f"{ranking.source}_to_{ranking.destination}")
    ranked = rank_heads(ranking)
    sizes = _check_sizes(sizes, len(ranked))
    draws = random.Random(int(seed))
    orders = {"top": ranked}
    orders |= {f"random {n + 1}": draws.sample(ranked, len(ranked)) for n in range(n_random)}

    experiment = Experiment(model, pairs, metric, answers, batch_size, progress)
    result = experiment.new_result(
        {"selection": list(orders), "k": sizes, "rank": range(len(ranked))}
    )
    experiment.include_metrics(result, ["selection", "k"])
    for name, column in zip(("layer", "head"), np.array(ranked).T, strict=True):
        result.include(Variable(f"ranked_{name}", "rank", f"{name} of each head, best first", 0))
        result.put(f"ranked_{name}", column)
    with experiment.running("patching"):
        for runs in experiment.runs(
            result, alignment.source, alignment.destination, [alignment.site]
        ):
            edits = dict(zip(ranked, alignment.edits(runs, ranked), strict=True))
            patches = [
                [edits[head] for head in order[:k]] for order, k in product(orders.values(), sizes)
            ]
            values = experiment.exact(runs, patches)
            experiment.put(result, runs, {k: v.view(len(orders), -1) for k, v in values.items()})
    chosen = {
        "ranked_by": ranking.method,
        "n_ranking_prompts": ranking.sizes["prompt"],
        "seed": seed,
    }
    return experiment.dataset(result, TOP_HEADS, alignment.attrs | chosen)


def _check_heads(model: Model, heads: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    cfg, chosen = model.cfg, [as_list(head) for head in heads]
    for head in chosen:
        if len(head) != 2 or not all(map(is_index, head, (cfg.n_layers, cfg.n_heads))):
            raise SinklensError(
                f"Unknown head {head}. Give (layer, head) pairs, with layers 0 to "
                f"{cfg.n_layers - 1} and heads 0 to {cfg.n_heads - 1}."
            )
    if not chosen:
        raise SinklensError("No head was chosen. Give (layer, head) pairs, such as [(0, 3)].")
    return [(layer, head) for layer, head in chosen]


def _check_ranking(model: Model, ranking: Any, pairs: Sequence[Pair]) -> None:
    attrs = getattr(ranking, "attrs", {})
    fits = (attrs.get("analysis"), attrs.get("model")) == ("patching", model.cfg.model_name)
    if not fits or not {"prompt", "layer", "head"} <= set(ranking.dims):
        raise SinklensError(
            "The ranking must be what patch_heads gave for this model, with its prompt, layer and "
            "head dimensions. For heads of your own choice, use patch_head_set."
        )
    if ranking["projection"].isnull().all():
        raise Undefined(
            "The heads' ranking is all NaN, as its two runs barely differ. Use another filler."
        )
    seen = set(ranking["prompt_digest"].values.tolist())
    for pair in pairs:
        if prompt_digest(pair) in seen:
            raise SinklensError(
                f"The prompt in {pair.label} also chose the heads, which would flatter them. Score "
                "them on other prompts."
            )


def _check_sizes(sizes: Sequence[int] | None, n_heads: int) -> list[int]:
    if sizes is None:
        return [*(2**power for power in range((n_heads - 1).bit_length())), n_heads]
    chosen = as_list(sizes)
    if not chosen or not all(is_index(k, n_heads + 1) and k > 0 for k in chosen):
        raise SinklensError(f"sizes must be numbers of heads from 1 to {n_heads}; got {chosen}.")
    return sorted(set(chosen))

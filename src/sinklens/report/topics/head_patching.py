"""Patches of heads at the question's tokens: one by one, the top k together, and named sets."""

from functools import partial

import numpy as np
import xarray as xr

from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.heads import head_title, ranked_heads
from sinklens.report.topic import Head, Topic
from sinklens.report.topics import patches
from sinklens.report.topics.patches import attribution_scatter
from sinklens.results.effects import (
    CHANGES,
    RATIOS,
    defined,
    effect,
    is_defined,
    is_estimate,
    random_heads,
    same_patch,
    top_heads,
)
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import highest
from sinklens.results.statistics import pooled
from sinklens.results.wording import count, number, quote, span

_HEADS_NAMED = 12


def _by_head(results: Results) -> list[xr.Dataset]:
    return sorted(results_of(results, "patching"), key=is_estimate)


def _findings(results: Results) -> list[str]:
    sentences = []
    for given, sentence in [
        (_by_head(results), _best_head),
        (results_of(results, "top_heads"), _heads_needed),
        (results_of(results, "head_set"), _head_set),
    ]:
        sentences += [sentence(each) for each in given if is_defined(each, "recovery")][:1]
    if not sentences:
        first = next(results[name] for name in HEAD_PATCHING.analyses if name in results)
        return [patches.undefined(first)]
    return sentences[:2]


def _best_head(patching: xr.Dataset) -> str:
    best = highest(effect(patching, "projection"))
    layer, head = best["layer"].item(), best["head"].item()
    recovery = effect(patching, "recovery").sel(layer=layer, head=head)
    moves = "is estimated, by attribution, to move" if is_estimate(patching) else "moves"
    sentence = (
        f"Of heads patched one at a time ({patches.label(patching)}), layer {layer}, head {head} "
        f"{moves} the output furthest towards that of {patches.RUNS[patching.attrs['source']]}: "
        f"projection {quote(best)}, recovery {quote(recovery)} "
        f"({patches.prompts(patching, 'recovery')})."
    )
    median = float(effect(patching, "projection")["mean"].median())
    sentence += f" A head picked at random has a median projection of {number(median)}."
    # An estimate can have the wrong sign, so its check belongs beside it.
    if is_defined(patching.sel(layer=layer, head=head), "exact_projection"):
        exact = effect(patching, "exact_projection").sel(layer=layer, head=head)
        sentence += f" Patched exactly, its projection is {quote(exact)}."
    return sentence


def _heads_needed(together: xr.Dataset) -> str:
    top = effect(together, "recovery").sel(selection="top").sortby("k")
    enough = top.isel(k=top["mean"] >= 0.5)
    cell = enough.isel(k=0) if enough.sizes["k"] else highest(top)
    k = cell["k"].item()
    reach = "first reaches 0.5" if enough.sizes["k"] else "stays below 0.5, and is highest"
    single = ""
    if k > 1 and 1 in top["k"].values:
        single = f" The best head alone recovers {quote(top.sel(k=1))}{_by_chance(together, 1)}."
    return (
        f"With the top k heads patched together, chosen on other prompts, recovery {reach} at "
        f"k = {k}: {quote(cell)}{_by_chance(together, k)}.{single}"
    )


def _by_chance(together: xr.Dataset, k: int) -> str:
    if (n_draws := together.sizes["selection"] - 1) < 1:
        return ""
    draws = random_heads(together, "recovery").sel(k=k)
    ends = span([float(draws["ci_low"]), float(draws["ci_high"])], number)
    return f", against {ends} for {count(k, 'random head')} in {count(n_draws, 'draw')}"


def _head_set(head_set: xr.Dataset) -> str:
    n_heads = len(head_set.attrs["heads"].split(", "))
    positions = head_set.attrs["position_embedding"] == "patched"
    return (
        f"Patching a set of {count(n_heads, 'head')} ({patches.label(head_set)})"
        f"{' and the position embedding' if positions else ''} gives a recovery of "
        f"{quote(effect(head_set, 'recovery'))}."
    )


def _single_heads(results: Results, patching: xr.Dataset) -> list[Block]:
    method = f"One head at a time gets the source's {patches.site_name(patching)} at the question."
    if patching.attrs["site"] == "pattern":
        method += " A pattern cannot carry the filler's own values."
    # Heads are ranked by projection, so that is the ratio to map. The table gives both.
    blocks = patches.notes(patching) + patches.maps(patching, method, "projection")
    if is_defined(patching, "projection"):
        blocks.append(top_heads_table(patching))
    for exact in _by_head(results) if is_estimate(patching) else []:
        if not is_estimate(exact) and same_patch(exact, patching):
            blocks += _agreement(exact, patching)
    return blocks


def _agreement(exact: xr.Dataset, estimated: xr.Dataset) -> list[Chart]:
    same_prompts = np.array_equal(exact["prompt_digest"], estimated["prompt_digest"])
    caveat = "" if same_prompts else " The methods ran on different prompts, which lowers it."
    return [
        Chart(
            f"Estimated against exact {variable}: {patches.label(exact)}",
            "Each point is a head; on the dashed line, attribution equals exact patching. The rank "
            f"correlation is Spearman's, over heads, of their values pooled over prompts.{caveat}",
            attribution_scatter(exact, estimated, variable),
            half_width=True,
        )
        for variable in defined(exact, RATIOS)
        if is_defined(estimated, variable)
    ]


def _top_k(together: xr.Dataset) -> list[Block]:
    attrs = together.attrs
    estimated = "attribution estimates of " if attrs["ranked_by"] == "attribution" else ""
    method = (
        f"The top k heads are patched together. They were chosen by {estimated}their projection "
        f"on {count(attrs['n_ranking_prompts'], 'other prompt')}, and are scored on prompts that "
        f"had no part in the choice. Thin lines are single random draws (seed {attrs['seed']}), "
        "and the grey band is their range. "
        "Where positions are embedded, as in GPT-2, even all heads need not give 1."
    )
    charts = patches.curves(together, patches.top_k_curve, "number of heads", method)
    return patches.notes(together) + charts


def top_heads_table(patching: xr.Dataset) -> Table:
    confirmed = defined(patching, tuple(f"exact_{name}" for name in RATIOS))
    variables = [*defined(patching), *confirmed]
    effects = [effect(patching, variable) for variable in variables]
    rows = [
        [head_title(layer, head), *(_cell(means.sel(layer=layer, head=head)) for means in effects)]
        for layer, head in top_heads(patching)
    ]
    caption = (
        f"The {count(len(rows), 'head')} whose projection is largest in size, with 95% intervals. "
        "They were picked on these same prompts, which flatters them."
        + (" A dash marks a head that was not confirmed by an exact patch." if confirmed else "")
        + f" {patches.scope(patching, 'projection')}"
    )
    columns = ["Head", *(patches.measure_name(patching, variable) for variable in variables)]
    title = "Top heads (estimates)" if is_estimate(patching) else "Top heads"
    return Table(f"{title}: {patches.label(patching)}", caption, columns, rows)


def head_sets_table(head_sets: list[xr.Dataset]) -> Table:
    variables = [*RATIOS, *(name for name in CHANGES if any(name in each for each in head_sets))]
    rows = [
        [
            _head_list(each.attrs["heads"]),
            patches.label(each)
            + (", with positions" if each.attrs["position_embedding"] == "patched" else ""),
            patches.prompts(each, "recovery"),
            *(_cell(effect(each, name)) if name in defined(each) else "-" for name in variables),
        ]
        for each in head_sets
    ]
    names = [patches.measure_name(head_sets[0], name) for name in variables]
    caption = (
        "Each row's heads (layer.head) are patched at once, at the question tokens; 'with "
        "positions' patches the position embedding too. A dash marks what is undefined or was not "
        "measured. Brackets hold 95% intervals over prompts."
    )
    return Table("Sets of heads", caption, ["Heads", "Patch", "Pooled over", *names], rows)


def _head_list(heads: str) -> str:
    names = heads.split(", ")
    rest = f" and {len(names) - _HEADS_NAMED} more" if names[_HEADS_NAMED:] else ""
    return ", ".join(names[:_HEADS_NAMED]) + rest


def _cell(means: xr.Dataset) -> str:
    return "-" if means["mean"].isnull() else quote(means)


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [patches.DEFINITIONS]
    blocks += [block for each in _by_head(results) for block in _single_heads(results, each)]
    blocks += [block for each in results_of(results, "top_heads") for block in _top_k(each)]
    if head_sets := results_of(results, "head_set"):
        blocks.append(head_sets_table(head_sets))
    return blocks


def _head_rankings(results: Results) -> list[list[Head]]:
    rankings = []
    for patching in results_of(results, "patching"):
        sizes = abs(pooled(patching, "projection")["mean"])
        rankings.append(ranked_heads(sizes.expand_dims("prompt").to_dataset(), "mean"))
    return rankings


HEAD_PATCHING = Topic(
    "Patching heads",
    ("patching", "top_heads", "head_set"),
    _blocks,
    _findings,
    order=160,
    repeatable=("patching", "head_set"),
    head_facts=partial(patches.head_facts, analysis="patching"),
    head_rankings=_head_rankings,
    settings=patches.settings,
)

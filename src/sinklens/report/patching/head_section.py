"""The report's section on patches of heads at the question's tokens."""

import numpy as np
import xarray as xr

from sinklens.report.blocks import Block, Chart, Options, Results, Section, results_of
from sinklens.report.estimates import count, quote
from sinklens.report.patching import wording
from sinklens.report.patching.charts import curve_charts, maps, viewable_layers
from sinklens.report.patching.effects import (
    RATIOS,
    defined,
    effect,
    highest,
    is_defined,
    is_estimate,
    same_patch,
)
from sinklens.report.patching.plots import attribution_scatter, random_heads, top_k_curve
from sinklens.report.patching.tables import head_sets_table, top_heads_table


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
        return [wording.undefined(first)]
    return [" ".join(sentences[:2])]


def _best_head(patching: xr.Dataset) -> str:
    best = highest(effect(patching, "projection"))
    layer, head = best["layer"].item(), best["head"].item()
    recovery = effect(patching, "recovery").sel(layer=layer, head=head)
    moves = "is estimated, by attribution, to move" if is_estimate(patching) else "moves"
    sentence = (
        f"Of heads patched one at a time ({wording.label(patching)}), layer {layer}, head {head} "
        f"{moves} the output furthest towards that of {wording.RUNS[patching.attrs['source']]}: "
        f"projection {quote(best)}, recovery {quote(recovery)} "
        f"({wording.prompts(patching, 'recovery')})."
    )
    # An estimate can have the wrong sign, so its check belongs beside it.
    if is_defined(patching.sel(layer=layer, head=head), "exact_projection"):
        exact = effect(patching, "exact_projection").sel(layer=layer, head=head)
        sentence += f" Patched exactly, its projection is {quote(exact)}."
    return sentence


def _heads_needed(top_heads: xr.Dataset) -> str:
    top = effect(top_heads, "recovery").sel(selection="top").sortby("k")
    enough = top.isel(k=top["mean"] >= 0.5)
    cell = enough.isel(k=0) if enough.sizes["k"] else highest(top)
    k = cell["k"].item()
    reach = "first reaches 0.5" if enough.sizes["k"] else "stays below 0.5, and is highest"
    chance = ""
    if top_heads.sizes["selection"] > 1:
        chance = f", against {quote(random_heads(top_heads, 'recovery').sel(k=k))} for random heads"
    return (
        f"With the top k heads patched together, chosen on other prompts, recovery {reach} at "
        f"k = {k}: {quote(cell)}{chance}."
    )


def _head_set(head_set: xr.Dataset) -> str:
    n_heads = len(head_set.attrs["heads"].split(", "))
    positions = head_set.attrs["position_embedding"] == "patched"
    return (
        f"Patching a set of {count(n_heads, 'head')} ({wording.label(head_set)})"
        f"{' and the position embedding' if positions else ''} gives a recovery of "
        f"{quote(effect(head_set, 'recovery'))}."
    )


def _single_heads(results: Results, patching: xr.Dataset) -> list[Block]:
    method = f"One head at a time gets the source's {wording.site_name(patching)} at the question."
    if patching.attrs["site"] == "pattern":
        method += " A pattern cannot carry the filler's own values."
    blocks: list[Block] = [*wording.undefined_notes(patching), *maps(results, patching, method)]
    if is_defined(patching, "projection"):
        blocks.append(top_heads_table(patching, viewable_layers(results)))
    if is_estimate(patching):
        for exact in _by_head(results):
            if not is_estimate(exact) and same_patch(exact, patching):
                blocks += _agreement(exact, patching)
    return blocks


def _agreement(exact: xr.Dataset, estimated: xr.Dataset) -> list[Chart]:
    same_prompts = np.array_equal(exact["prompt_digest"], estimated["prompt_digest"])
    caveat = "" if same_prompts else " The methods ran on different prompts, which lowers it."
    return [
        Chart(
            f"Estimated against exact {variable}: {wording.label(exact)}",
            "Each point is a head; on the dashed line, attribution equals exact patching. The rank "
            f"correlation is Spearman's, over heads, of their values pooled over prompts.{caveat}",
            attribution_scatter(exact, estimated, variable),
            half_width=True,
        )
        for variable in defined(exact, RATIOS)
        if is_defined(estimated, variable)
    ]


def _top_k(top_heads: xr.Dataset) -> list[Block]:
    attrs = top_heads.attrs
    estimated = "attribution estimates of " if attrs["ranked_by"] == "attribution" else ""
    method = (
        f"The top k heads are patched together. They were chosen by {estimated}their projection "
        f"on {count(attrs['n_ranking_prompts'], 'other prompt')}, and are scored on prompts that "
        f"had no part in the choice. Thin lines are single random draws (seed {attrs['seed']}). "
        "Where positions are embedded, as in GPT-2, even all heads need not give 1."
    )
    charts = curve_charts(top_heads, top_k_curve, "number of heads", method)
    return [*wording.undefined_notes(top_heads), *charts]


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [wording.DEFINITIONS]
    blocks += [block for each in _by_head(results) for block in _single_heads(results, each)]
    blocks += [block for each in results_of(results, "top_heads") for block in _top_k(each)]
    if head_sets := results_of(results, "head_set"):
        blocks.append(head_sets_table(head_sets))
    return blocks


HEAD_PATCHING = Section("Patching heads", ("patching", "top_heads", "head_set"), _blocks, _findings)

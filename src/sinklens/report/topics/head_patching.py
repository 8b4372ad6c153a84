"""Patches of heads at the question's tokens: one by one, the top k together, and named sets."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.cells import HeadsCell
from sinklens.report.heads import ranked_heads
from sinklens.report.topic import Head, HeadFact, Topic
from sinklens.report.topics import patches
from sinklens.report.topics.patches import attribution_scatter
from sinklens.results.effects import (
    CHANGES,
    RATIOS,
    defined,
    effect,
    first_ranked,
    is_estimate,
    patched_heads,
    same_patch,
    top_heads,
)
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import is_defined, n_prompts
from sinklens.results.patch_wording import label, prompts, site_name
from sinklens.results.statistics import pooled
from sinklens.results.wording import count, quote

_HEADS_NAMED = 12


def _single_heads(results: Results, patching: xr.Dataset) -> list[Block]:
    method = f"One head at a time gets the source's {site_name(patching)} at the question."
    if patching.attrs["site"] == "pattern":
        method += " A pattern cannot carry the filler's own values."
    # Heads are ranked by projection, so that is the ratio to map. The table gives both.
    blocks = patches.notes(patching) + patches.maps(patching, method, "projection")
    if is_defined(patching, "projection"):
        blocks.append(top_heads_table(patching))
    for exact in results_of(results, "patching") if is_estimate(patching) else []:
        if not is_estimate(exact) and same_patch(exact, patching):
            blocks += _agreement(exact, patching)
    return blocks


def _agreement(exact: xr.Dataset, estimated: xr.Dataset) -> list[Chart]:
    same_prompts = np.array_equal(exact["prompt_digest"], estimated["prompt_digest"])
    caveat = "" if same_prompts else " The methods ran on different prompts, which lowers it."
    return [
        Chart(
            f"Estimated against exact {variable}: {label(exact)}",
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
        [
            HeadsCell([(layer, head)]),
            *(_cell(means.sel(layer=layer, head=head)) for means in effects),
        ]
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
    return Table(f"{title}: {label(patching)}", caption, columns, rows)


def head_sets_table(head_sets: list[xr.Dataset]) -> Table:
    variables = [*RATIOS, *(name for name in CHANGES if any(name in patch for patch in head_sets))]
    rows = [
        [
            HeadsCell(patched_heads(patch), short=True, n_shown=_HEADS_NAMED),
            label(patch)
            + (", with positions" if patch.attrs["position_embedding"] == "patched" else ""),
            n_prompts(patch, "recovery"),
            patch.sizes["prompt"],
            *(_cell(effect(patch, name)) if name in defined(patch) else "-" for name in variables),
        ]
        for patch in head_sets
    ]
    names = [patches.measure_name(head_sets[0], name) for name in variables]
    caption = (
        "Each row's heads (layer.head) are patched at once, at the question tokens; 'with "
        "positions' patches the position embedding too. A dash marks what is undefined or was not "
        "measured. Brackets hold 95% intervals over prompts. A prompt is not pooled if its two "
        "runs barely differ."
    )
    return Table(
        "Sets of heads", caption, ["Heads", "Patch", "Prompts pooled", "Prompts run", *names], rows
    )


def _cell(means: xr.Dataset) -> str:
    return "-" if means["mean"].isnull() else quote(means)


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = [patches.DEFINITIONS]
    for patch in results_of(results, "patching"):
        if not is_estimate(patch):
            blocks += _single_heads(results, patch)
    blocks += [block for patch in results_of(results, "top_heads") for block in _top_k(patch)]
    if head_sets := results_of(results, "head_set"):
        blocks.append(head_sets_table(head_sets))
    # An estimate can have the wrong size or sign, so it follows every exact patch.
    for patch in filter(is_estimate, results_of(results, "patching")):
        blocks += _single_heads(results, patch)
    return blocks


def _head_facts(results: Results) -> Iterator[HeadFact]:
    """Yield the top head's exact patch on other prompts, and then each head's own table."""
    for together in results_of(results, "top_heads"):
        if (head := first_ranked(together)) and is_defined(together, "recovery"):
            alone = together.sel(selection="top", k=1)
            cells = {name: quote(effect(alone, name)) for name in defined(alone, RATIOS)}
            caption = (
                "This head ranked first, and was then patched exactly on "
                f"{prompts(alone, 'recovery')} that had no part in the ranking. 0 is no change "
                "and 1 gives the source run's output. Brackets hold 95% intervals."
            )
            rows = [[name.capitalize(), cell] for name, cell in cells.items()]
            title = f"Exact patch, on other prompts: {label(together)}"
            about = f"Recovery from an exact patch: {cells['recovery']}"
            yield HeadFact(head, Table(title, caption, ["Measure", "Effect"], rows), about)
    yield from patches.head_facts(results, "patching")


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
    order=160,
    repeatable=("patching", "head_set"),
    head_facts=_head_facts,
    head_rankings=_head_rankings,
    settings=patches.settings,
)

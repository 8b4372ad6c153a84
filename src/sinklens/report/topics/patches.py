"""What the two topics of patching share: their figures, captions and settings.

A figure's `variable` is "recovery", "projection", or another of the result's.
"""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Note
from sinklens.report.charts import INTERVALS, Line, layer_head_map, layer_lines, line_chart
from sinklens.report.head.facts import ranked_table
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import HeadFact
from sinklens.results.effects import (
    CHANGES,
    RATIOS,
    by_method,
    defined,
    effect,
    is_estimate,
    random_heads,
    rank_correlation,
)
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import is_defined
from sinklens.results.patch_wording import RUNS, SITES, label, prompts, undefined
from sinklens.results.wording import count, number

DEFINITIONS = Note(
    "A patch moves activations from a source run into a destination run. Recovery is the share of "
    "KL(source || destination) that it removes: 0 is no change, 1 gives the source's output, and "
    "below 0 ends further from it. Projection is how far the logits move towards the source's: 0 "
    "is not at all, 1 is all the way, and, unlike recovery, it shows an overshoot, above 1. Both "
    "are pooled over prompts as a ratio of sums."
)
READING = {
    "recovery": "At 1 the output is the source's.",
    "projection": "At 1 the logits move as far as the source's.",
    "answer_logprob": "Above 0, the patch makes the gold answer more likely.",
    "metric": "Above 0, the patch raises the user's metric.",
}
# A page can hold many patches, so what tells them apart is left to their captions.
_IN_CAPTIONS = {
    *("method", "site", "source", "destination", "donor", "layers_patched", "token_scope"),
    *("heads", "position_embedding", "ranked_by", "read_at", "n_ranking_prompts", "seed"),
}
_PER_HEAD = ("exact_recovery", "exact_projection", "recovery", "projection")
_NAMES = {
    "answer_logprob": "Change in answer log-probability",
    "metric": "Change in the user's metric",
    "kl": "KL(source || patched)",
    "kl_from_destination": "KL(destination || patched)",
}


def measure_name(result: xr.Dataset, variable: str) -> str:
    name = _NAMES.get(variable, variable.replace("_", " ").capitalize())
    estimated = is_estimate(result) and not variable.startswith("exact_")
    return f"{name} (estimate)" if estimated else name


def scope(result: xr.Dataset, variable: str) -> str:
    estimates = " These are attribution estimates, from gradients." if is_estimate(result) else ""
    return f"Filler: {result.attrs['filler']}; {prompts(result, variable)}.{estimates}"


def filler_curves(filler_patching: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """Draw the effect of `patch_filler` by layer, with a line for each site and segment."""
    means = effect(filler_patching, variable)
    further = [name for name in ("site", "segment") if name in means.dims]
    if set(means.dims) != {"layer", *further}:
        raise SinklensError(
            "Curves need a result of patch_filler by layer, with no heads. For one by head, use "
            "patching_map."
        )
    lines = []
    for cell in product(*(means[name].values.tolist() for name in further)):
        selection = dict(zip(further, cell, strict=True))
        names = [SITES.get(place, f"segment {place}") for place in cell]
        if selection.get("segment") == 0:
            names[-1] += " (first tokens)"
        lines.append(Line(", ".join(names) or variable, means.sel(selection)))
    return _mark_source(layer_lines(lines, measure_name(filler_patching, variable)), variable)


def patching_map(result: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """Map each head's effect, centred on 0, from `patch_heads`, `hide_filler` or `patch_filler`.

    The answer's log-probability and the user's metric are drawn as changes from the destination.
    """
    means = effect(result, variable)["mean"]
    dims = ("layer", "kv_head" if "kv_head" in means.dims else "head")
    if set(means.dims) != set(dims):
        raise SinklensError(
            f"A map needs one value per layer and head, but {variable!r} varies over "
            f"{', '.join(map(str, means.dims)) or 'prompts alone'}. Patch by head, and select "
            "along further dimensions first, such as result.sel(site='k')."
        )
    name, sizes = measure_name(result, variable), np.abs(means.values)
    limit = float(np.nanmax(sizes)) or 1.0
    if variable == "recovery":
        # It has no lower bound, and one disruptive head would wash out those that recover.
        usual = max(float(means.max()), float(np.nanquantile(sizes, 0.95)))
        if 0 < 2 * usual < limit:
            name, limit = f"{name}, clipped (lowest: {number(-limit)})", usual
    return layer_head_map(means, name, dims, colorscale="RdBu_r", zmin=-limit, zmax=limit)


def top_k_curve(top_heads: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """Draw the effect of the top k heads together, beside that of each draw of k random heads."""
    if not {"selection", "k"} <= set(top_heads.dims):
        raise SinklensError("The top-k curve needs the whole result of patch_top_heads.")
    top_heads = top_heads.sortby("k")
    means, sizes = effect(top_heads, variable), top_heads["k"].values
    draws = [name for name in means["selection"].values.tolist() if name != "top"]
    lines = [Line("top k heads", means.sel(selection="top"), style.RED)]
    if draws:
        name = f"k random heads, mean of {len(draws)}" if draws[1:] else "k random heads"
        lines.append(Line(name, random_heads(top_heads, variable), style.GREY, "dash"))
    # The last k, all heads, can lie so near the one before that their labels would collide.
    ticks = [k for k in sizes.tolist() if k == sizes[-1] or 1.3 * k < sizes[-1]]
    figure = line_chart({"": lines}, "k", measure_name(top_heads, variable), tickvals=ticks)
    thin = {"color": style.translucent(style.GREY, 0.5), "width": 0.7}
    look = {"mode": "lines", "line": thin, "hoverinfo": "skip", "showlegend": False}
    for draw in draws:
        figure.add_scatter(name=draw, x=sizes, y=means["mean"].sel(selection=draw).values, **look)
    figure.update_xaxes(title="Heads patched together, k (log scale)", type="log")
    return _mark_source(figure.update_layout(showlegend=True), variable)


def attribution_scatter(
    exact: xr.Dataset, estimated: xr.Dataset, variable: str = "recovery"
) -> go.Figure:
    """Draw each head's attribution estimate against its exact effect, and their correlation."""
    heads = by_method(exact, estimated, variable)
    values, correlation = heads.to_dataarray().values, rank_correlation(heads)
    ends, equal = [values.min(), values.max()], {"color": style.GREY, "dash": "dash", "width": 1}
    figure = go.Figure(go.Scatter(x=ends, y=ends, mode="lines", line=equal, hoverinfo="skip"))
    figure.add_scatter(
        x=heads["exact"].values,
        y=heads["estimated"].values,
        text=[f"Layer {layer}, head {head}" for layer, head in heads["cell"].values],
        mode="markers",
        marker={"color": style.translucent(style.BLUE, 0.6), "size": 6},
        hovertemplate="%{text}: exact %{x:.3g}, estimate %{y:.3g}<extra></extra>",
    )
    text = f"Rank correlation: {'undefined' if np.isnan(correlation) else number(correlation)}"
    corner = {"x": 0, "y": 1, "yanchor": "bottom", "xref": "paper", "yref": "paper"}
    figure.add_annotation(text=text, showarrow=False, **corner)
    figure.update_xaxes(title=f"{measure_name(exact, variable)} (exact)")
    figure.update_yaxes(title=measure_name(estimated, variable))
    return style.styled(figure, height=360, showlegend=False, margin={"t": 28})


def _mark_source(figure: go.Figure, variable: str) -> go.Figure:
    """Add a line at 1, the source's output, which keeps small effects from looking large."""
    if variable in RATIOS:
        figure.add_hline(1, line={"color": style.GREY, "dash": "dot", "width": 1})
    return figure


def maps(result: xr.Dataset, method: str, ratio: str = "recovery") -> list[Block]:
    """Return a map of one of the two ratios, which look much alike, and of each change."""
    by = "KV head" if "kv_head" in result.dims else "head"
    method += " Each map has its own scale, centred on 0."
    return _charts(result, patching_map, by, method, (ratio, *CHANGES))


def curves(
    result: xr.Dataset, draw: Callable[[xr.Dataset, str], go.Figure], by: str, method: str
) -> list[Block]:
    return _charts(result, draw, by, f"{method} {INTERVALS}", RATIOS)


def notes(result: xr.Dataset) -> list[Block]:
    return [] if is_defined(result, "recovery") else [Note(undefined(result))]


def _charts(
    result: xr.Dataset,
    draw: Callable[[xr.Dataset, str], go.Figure],
    by: str,
    method: str,
    variables: tuple[str, ...],
) -> list[Block]:
    """Return a chart for each variable. Each caption gives the `method`, as it may stand alone."""
    source, destination = (RUNS[result.attrs[name]] for name in ("source", "destination"))
    return [
        Chart(
            f"{measure_name(result, variable)} by {by}: {label(result)}",
            f"{method} Source: {source}. Destination: {destination}. {READING[variable]} "
            f"{result[variable].attrs.get('caption', '')} {scope(result, variable)}",
            draw(result, variable),
            half_width=True,
            starts_row=at == 0,
        )
        for at, variable in enumerate(defined(result, variables))
    ]


def head_facts(results: Results, analysis: str) -> Iterator[HeadFact]:
    """Yield each head's table for every result of an analysis that patches heads one by one."""
    for result in sorted(results_of(results, analysis), key=is_estimate):
        lines = [
            (measure_name(result, name), result, name, number)
            for name in _PER_HEAD
            if name in result
        ]
        pooling = count(result.sizes["prompt"], "prompt")
        if result.sizes["prompt"] > 1:
            pooling += ", with 95% intervals"
        caption = f"0 is no change and 1 gives the source run's output. From {pooling}."
        yield from ranked_table(f"Patching: {label(result)}", caption, "Effect", lines)


def settings(result: xr.Dataset) -> dict[str, str]:
    """Return a patch's rows of the settings page. Its captions give its prompts and layers."""
    rows = provenance_rows(result, unlisted=_IN_CAPTIONS)
    rows = {
        name: value for name, value in rows.items() if name not in ("Prompts", "Layers measured")
    }
    if "read_at" in result.attrs:
        rows["Patches"] = f"read at the {result.attrs['read_at']}; captions give their own prompts"
    return rows

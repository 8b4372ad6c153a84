"""The figures of patching. `variable` is "recovery", "projection", or another of the result's."""

from itertools import cycle, product

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.estimates import number
from sinklens.report.lines import DASHES, Line, curves, layer_lines
from sinklens.report.maps import layer_head_map, wrapped
from sinklens.report.patching.effects import RATIOS, by_method, effect, rank_correlation
from sinklens.report.patching.wording import SITES, measure_name, segment_name


def filler_curves(filler_patching: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """The effect of `patch_filler` by layer, with a line for each site and segment."""
    means = effect(filler_patching, variable)
    further = [name for name in ("site", "segment") if name in means.dims]
    if set(means.dims) != {"layer", *further}:
        raise SinklensError(
            "Curves need a result of patch_filler by layer, with no heads. For one by head, use "
            "patching_map."
        )
    cells = product(*(means[name].values.tolist() for name in further))
    lines = []
    for cell, colour, dash in zip(cells, cycle(style.PALETTE), cycle(DASHES)):
        selection = dict(zip(further, cell, strict=True))
        names = [SITES[at] if by == "site" else segment_name(at) for by, at in selection.items()]
        lines.append(Line(", ".join(names) or variable, means.sel(selection), colour, dash))
    return _mark_source(layer_lines(lines, measure_name(filler_patching, variable)), variable)


def patching_map(result: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """Each head's effect, centred on zero, from `patch_heads`, `hide_filler` or `patch_filler`.

    The answer's log-probability and the user's metric are drawn as changes from the destination.
    """
    means = effect(result, variable)["mean"]
    by_kv_head = "kv_head" in means.dims
    if set(means.dims) != {"layer", "kv_head" if by_kv_head else "head"}:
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
    heatmap: dict[str, object] = {"colorscale": "RdBu_r", "zmin": -limit, "zmax": limit}
    if not by_kv_head:
        return layer_head_map(means, wrapped(name), **heatmap)
    # Under another name a click opens nothing: the viewer's heads are query heads.
    heatmap["name"] = "layer-by-kv-head"
    heatmap["hovertemplate"] = "Layer %{y}, KV head %{x}: %{z:.3g}<extra></extra>"
    figure = layer_head_map(means.rename(kv_head="head"), wrapped(name), **heatmap)
    return figure.update_xaxes(title="KV head")


def top_k_curve(top_heads: xr.Dataset, variable: str = "recovery") -> go.Figure:
    """The effect of the top k heads together, beside the mean and each draw of k random heads."""
    if not {"selection", "k"} <= set(top_heads.dims):
        raise SinklensError("The top-k curve needs the whole result of patch_top_heads.")
    top_heads = top_heads.sortby("k")
    means, sizes = effect(top_heads, variable), top_heads["k"].values
    draws = [name for name in means["selection"].values.tolist() if name != "top"]
    lines = [Line("top k heads", means.sel(selection="top"), style.RED)]
    if draws:
        name = f"k random heads, mean of {len(draws)}" if draws[1:] else "k random heads"
        lines.append(Line(name, random_heads(top_heads, variable), style.GREY, "dash"))
    each_draw = [
        go.Scatter(
            name=draw,
            x=sizes,
            y=means["mean"].sel(selection=draw).values,
            mode="lines",
            line={"color": style.translucent(style.GREY, 0.5), "width": 0.7},
            hoverinfo="skip",
            showlegend=False,
        )
        for draw in draws
    ]
    # The last k, all heads, can lie so near the one before that their labels would collide.
    ticks = [k for k in sizes.tolist() if k == sizes[-1] or 1.3 * k < sizes[-1]]
    figure = style.styled(
        go.Figure([*each_draw, *curves(lines, "k")]),
        height=360,
        showlegend=True,
        legend={"traceorder": "reversed"},
        hovermode="x unified",
        xaxis={"title": "Heads patched together, k (log scale)", "type": "log", "tickvals": ticks},
        yaxis={"title": measure_name(top_heads, variable), **style.FROM_ZERO},
    )
    return _mark_source(figure, variable)


def random_heads(top_heads: xr.Dataset, variable: str) -> xr.Dataset:
    """The effect by k, with the random draws averaged within each prompt."""
    draws = top_heads[variable].drop_sel(selection="top").mean("selection", keep_attrs=True)
    return effect(top_heads.assign({variable: draws}), variable)


def attribution_scatter(
    exact: xr.Dataset, estimated: xr.Dataset, variable: str = "recovery"
) -> go.Figure:
    """Each head's attribution estimate against its exact effect, with their rank correlation."""
    heads = by_method(exact, estimated, variable)
    values = heads.to_dataarray().values
    ends = [values.min(), values.max()]
    equal = {"color": style.GREY, "dash": "dash", "width": 1}
    traces = [
        go.Scatter(x=ends, y=ends, mode="lines", line=equal, hoverinfo="skip"),
        go.Scatter(
            x=heads["exact"].values,
            y=heads["estimated"].values,
            text=[f"Layer {layer}, head {head}" for layer, head in heads["cell"].values],
            mode="markers",
            marker={"color": style.translucent(style.BLUE, 0.6), "size": 6},
            hovertemplate="%{text}: exact %{x:.3g}, estimate %{y:.3g}<extra></extra>",
        ),
    ]
    correlation = rank_correlation(heads)
    return style.styled(
        go.Figure(traces),
        height=360,
        showlegend=False,
        margin={"t": 28},
        xaxis={"title": f"{measure_name(exact, variable)} (exact)"},
        yaxis={"title": measure_name(estimated, variable)},
    ).add_annotation(
        text=f"Rank correlation: {'undefined' if np.isnan(correlation) else number(correlation)}",
        x=0,
        y=1,
        yanchor="bottom",
        xref="paper",
        yref="paper",
        showarrow=False,
    )


def _mark_source(figure: go.Figure, variable: str) -> go.Figure:
    """A line at 1, the source's output, which also keeps small effects from looking large."""
    if variable in RATIOS:
        figure.add_hline(1, line={"color": style.GREY, "dash": "dot", "width": 1})
    return figure

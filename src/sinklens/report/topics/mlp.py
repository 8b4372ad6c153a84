"""What each condition does to the activations of the MLPs."""

from functools import partial

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.blocks import Chart, Options
from sinklens.report.charts import INTERVALS, Curve, layer_lines, line_chart, lines_of
from sinklens.report.selections import with_dimensions
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import Topic
from sinklens.results.findings.activations import SCOPES, STATISTICS
from sinklens.results.lookup import Results
from sinklens.results.means import FALSE_DISCOVERY_RATE, can_discover_one, estimate
from sinklens.results.wording import ranges

# What each statistic is, and what the paper claims of it.
_READING = {
    "near_zero": ("The share of activations below the plain run's median size.", "a fall"),
    "l1": ("The activations' mean size (L1).", "a rise"),
    "l2": ("The activations' root mean square (L2).", "a rise"),
    "gini": ("The Gini coefficient of the activations' sizes.", "a fall, a smoother spread,"),
}
_RATE = f"a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}"


def mlp_change(mlp: xr.Dataset, variable: str = "near_zero") -> go.Figure:
    """Draw the paired change from the plain run in `near_zero`, `l1`, `l2` or `gini`, by layer.

    A strip above marks the layers that are significant after false-discovery control.
    """
    check_choice("variable", variable, list(STATISTICS))
    lines = Curve("layer", variable, change=True).lines(with_dimensions(mlp))
    figure = layer_lines(lines, f"Change in {STATISTICS[variable]}")
    for row, line in enumerate(lines):
        is_significant = line.estimate["q_value"].sortby("layer") < FALSE_DISCOVERY_RATE
        layers = is_significant["layer"][is_significant]
        # The squares' heights mean nothing, so a CSV file has a column in their place.
        for curve in figure.select_traces({"name": style.as_text(line.label)}):
            columns = {"significant": is_significant.values.tolist()}
            curve.meta = {**(curve.meta or {}), "columns": columns}
        figure.add_scatter(
            name=f"{style.as_text(line.label)}, significant",
            meta={"is_mark": True},
            legendgroup=line.label,
            x=layers.values.tolist(),
            y=[row] * len(layers),
            yaxis="y2",
            mode="markers",
            marker={"color": line.colour, "symbol": "square", "size": 5},
            hoverinfo="skip",
            showlegend=False,
        )
    edge, rows = max(1 - 0.026 * len(lines), 0.7), [len(lines) - 0.5, -0.5]
    strip = {"tickvals": [sum(rows) / 2], "ticktext": ["significant"], "tickfont": {"size": 11}}
    strip |= {"domain": [edge, 1], "range": rows, "ticks": "", "showline": False, "showgrid": False}
    figure.update_layout(yaxis_domain=[0, edge - 0.02], yaxis2={**strip, "fixedrange": True})
    return figure.update_layout(height=400, showlegend=True)


def mlp_histogram(mlp: xr.Dataset, layer: int | None = None) -> go.Figure:
    """Draw each condition's histogram of activation sizes in `layer`; by default, the first."""
    mlp = with_dimensions(mlp)
    layers = mlp["layer"].values.tolist()
    layer = min(layers) if layer is None else layer
    if layer not in layers:
        raise SinklensError(f"Layer {layer} was not measured. Choose from {ranges(layers)}.")
    shares = estimate(mlp.sel(layer=layer), "histogram")
    if (used := np.flatnonzero((shares["mean"] > 0).any("condition"))).size:
        shares = shares.isel(size=slice(max(used[0] - 1, 0), used[-1] + 2))
    figure = line_chart({"": lines_of(shares, "condition")}, "size", "Share of activations")
    figure.data = tuple(trace for trace in figure.data if not trace.fill)
    figure.update_xaxes(title=f"Size of an activation in layer {layer}", type="log", dtick=1)
    return figure.update_xaxes(hoverformat=".2g").update_traces(mode="lines", line_shape="hvh")


def _blocks(results: Results, options: Options) -> list[Chart]:
    mlp = results["mlp"]
    scope, is_fixed = SCOPES[mlp.attrs["token_scope"]], "first_mlp" in mlp.attrs
    method = (
        f"Changes from the plain run are paired by prompt, {scope}. {INTERVALS} Squares mark "
        f"layers where a sign test is significant at {_RATE} over layers, in a row for each line."
    )
    if not can_discover_one(mlp.sizes["prompt"], mlp.sizes["layer"]):
        method += " With so few prompts, a change in one layer alone cannot earn a square."
    here = ", which does not apply to this model" if is_fixed else ""
    charts = []
    for name, (what, claim) in _READING.items():
        caption = f"{what} The paper claims {claim} in the first layer{here}. {method}"
        charts.append(Chart(f"Change in {STATISTICS[name]}", caption, mlp_change(mlp, name), True))
    # In a first layer that cannot change, every histogram would be the same.
    layers = sorted(mlp["layer"].values.tolist())
    layer = layers[1] if is_fixed and layers[0] == 0 and layers[1:] else layers[0]
    caption = (
        f"Sizes after the MLP's non-linearity (act(gate) in a gated MLP), {scope}, averaged over "
        "prompts. Bins are even on the log axis, and the outermost also hold what lies beyond "
        "them. Fewer near-zero activations would move weight from left to right."
    )
    return [
        *charts,
        Chart(f"Activation sizes in layer {layer}", caption, mlp_histogram(mlp, layer)),
    ]


MLP = Topic(
    "MLP activations",
    ("mlp",),
    _blocks,
    order=60,
    settings=partial(provenance_rows, unlisted=("token_scope",)),
)

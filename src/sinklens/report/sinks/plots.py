"""Sinks by layer, and the largest entry of the residual stream with where it lies."""

from collections import Counter
from math import log10

import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import check_choice
from sinklens.report import style
from sinklens.report.conditions import conditions_of
from sinklens.report.estimates import condition_label
from sinklens.report.lines import layer_lines, variable_lines
from sinklens.report.selections import with_dimensions

_LABELS = {
    "sink_rate": "Share of heads",
    "first_token_value_drain": "First token's value norm / others'",
    "filler_value_drain": "Filler's value norm / others'",
    "first_token_weighted_mass": "First token's share",
    "filler_weighted_mass": "Filler's share",
}


def sinks_by_layer(sinks: xr.Dataset, variable: str = "sink_rate") -> go.Figure:
    """The sink rate, a value drain or a share of norm-weighted attention, under each condition."""
    check_choice("variable", variable, list(_LABELS))
    sinks = with_dimensions(sinks)
    if variable.startswith("filler_"):
        # These two runs have no filler that a question token could see.
        sinks = sinks.drop_sel(condition=["plain", "position"], errors="ignore")
    figure = layer_lines(variable_lines(sinks, variable), _LABELS[variable])
    return figure.update_layout(showlegend=True)


def peak_activation(sinks: xr.Dataset) -> go.Figure:
    """The largest entry of each block's output on a log axis, with its dimension and position."""
    sinks = with_dimensions(sinks).sortby("layer")
    figure = layer_lines(variable_lines(sinks, "peak_activation"), "Size of the largest entry")
    for name in conditions_of(sinks):
        figure.update_traces(
            text=[peak_site(sinks, name, layer) for layer in sinks["layer"].values.tolist()],
            hovertemplate="%{y:,.4~r} at %{text}",
            selector={"name": style.as_text(condition_label(name))},
        )
    layer, size = highest_peak(sinks, "plain")
    first, last = sinks["layer"].values[[0, -1]]
    figure.add_annotation(
        x=layer,
        y=log10(size),
        text=f"no filler: {peak_site(sinks, 'plain', layer)}",
        xanchor=("left", "center", "right")[int(3 * (layer - first) / (last - first + 1))],
        ax=0,
        ay=-22,
        arrowwidth=1,
    )
    return figure.update_yaxes(type="log", tickformat=",~r", dtick="D2", zeroline=False)


def highest_peak(sinks: xr.Dataset, condition: str) -> tuple[int, float]:
    """The layer whose mean peak is largest, and that mean."""
    means = sinks["peak_activation"].sel(condition=condition).mean("prompt")
    return int(means.idxmax()), float(means.max())


def peak_site(sinks: xr.Dataset, condition: str, layer: int) -> str:
    """The commonest site over prompts, since a mean of dimensions would mean nothing."""
    dimensions, positions = (
        sinks[f"peak_{name}"].sel(condition=condition, layer=layer).values.tolist()
        for name in ("dimension", "position")
    )
    (dimension, position), n = Counter(zip(dimensions, positions, strict=True)).most_common(1)[0]
    return f"dimension {dimension}, position {position}, in {n:,} of {len(positions):,} prompts"

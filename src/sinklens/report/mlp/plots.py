"""The statistics of the MLPs' activations as changes by layer, and their histograms."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.conditions import changes
from sinklens.report.estimates import estimate
from sinklens.report.heads import list_numbers
from sinklens.report.lines import Line, condition_lines, curves, layer_lines
from sinklens.report.selections import with_dimensions

FALSE_DISCOVERY_RATE = 0.05
STATISTICS = {
    "near_zero": "near-zero share",
    "l1": "mean size",
    "l2": "root mean square",
    "gini": "Gini coefficient",
}
_STRIP_ROW = 0.045


def mlp_change(mlp: xr.Dataset, variable: str = "near_zero") -> go.Figure:
    """The paired change from the plain run in `near_zero`, `l1`, `l2` or `gini`, by layer.

    A strip above marks the layers that are significant after false-discovery control.
    """
    check_choice("variable", variable, list(STATISTICS))
    lines = condition_lines(changes(with_dimensions(mlp), variable))
    figure = layer_lines(lines, f"Change in {STATISTICS[variable]}")
    figure.add_traces([_marks(line, row) for row, line in enumerate(lines)])
    strip = _STRIP_ROW * len(lines)
    return figure.update_layout(
        height=430,
        showlegend=True,
        yaxis={"domain": [0, 0.96 - strip]},
        yaxis2={
            "domain": [1 - strip, 1],
            "range": [len(lines) - 0.5, -0.5],
            "tickvals": list(range(len(lines))),
            "ticktext": [style.as_text(line.label) for line in lines],
            "tickfont": {"size": 10},
            "ticks": "",
            "showline": False,
            "fixedrange": True,
        },
    )


def _marks(line: Line, row: int) -> go.Scatter:
    layers = line.estimate["layer"].values[line.estimate["q_value"].values < FALSE_DISCOVERY_RATE]
    return go.Scatter(
        name=f"{style.as_text(line.label)}, significant",
        legendgroup=line.label,
        x=layers.tolist(),
        y=[row] * len(layers),
        yaxis="y2",
        mode="markers",
        marker={"color": line.colour, "symbol": "square", "size": 7},
        hoverinfo="skip",
        showlegend=False,
    )


def mlp_histogram(mlp: xr.Dataset, layer: int | None = None) -> go.Figure:
    """Each condition's histogram of the activations' sizes in `layer`; by default, the first."""
    mlp = with_dimensions(mlp)
    layers = mlp["layer"].values.tolist()
    if layer is not None and layer not in layers:
        raise SinklensError(f"Layer {layer} was not measured. Choose from {list_numbers(layers)}.")
    shares = estimate(mlp.sel(layer=min(layers) if layer is None else layer), "histogram")
    used = np.flatnonzero((shares["mean"] > 0).any("condition"))
    shares = shares.isel(size=slice(max(used[0] - 1, 0), used[-1] + 2))
    figure = go.Figure(curves(condition_lines(shares), "size", bands=False))
    return style.styled(
        figure.update_traces(mode="lines", line_shape="hvh"),
        height=360,
        legend={"traceorder": "reversed"},
        hovermode="x unified",
        xaxis={
            "title": f"Size of an activation in layer {shares['layer'].item()}",
            "type": "log",
            "dtick": 1,
            "hoverformat": ".2g",
        },
        yaxis={"title": "Share of activations", **style.FROM_ZERO},
    )

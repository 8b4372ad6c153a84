"""Layer-by-head maps. On a page, a click on a cell opens that head."""

import textwrap
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError, check_choice
from sinklens.report.estimates import estimate
from sinklens.report.style import as_text, colour_bar, styled

# The trace names by which charts.js knows what a click opens: the viewer, or the census's card.
HEAD_MAP, CARD_MAP = "layer-by-head", "census-by-head"


def head_map(result: xr.Dataset, variable: str, **selection: str) -> go.Figure:
    """The mean of `variable` over prompts in every head.

    Choose along any further dimension by name: `head_map(shift, "share", term="bias")`.
    """
    means = estimate(result, variable)["mean"]
    for dimension, label in selection.items():
        check_choice("dimension", dimension, [str(name) for name in means.dims])
        check_choice(dimension, label, [str(name) for name in means[dimension].values])
        means = means.sel({dimension: label})
    if set(means.dims) != {"layer", "head"}:
        raise SinklensError(
            f"A map needs one value per layer and head, but {variable!r} varies over "
            f"{', '.join(map(str, means.dims)) or 'prompts alone'}. Choose another variable, or "
            "select along further dimensions by name, such as condition='filled'."
        )
    return layer_head_map(means, ", ".join([axis_label(result, variable), *selection.values()]))


def layer_head_map(values: xr.DataArray, label: str, **heatmap: Any) -> go.Figure:
    """A map of `values` (layer, head). Keywords override those of the Plotly heatmap."""
    values = values.transpose("layer", "head")
    # Colour starts from zero, so that small differences do not look large.
    signed = bool((values < 0).any())
    largest = float(np.abs(values.values[np.isfinite(values.values)]).max(initial=0)) or 1.0
    trace = go.Heatmap(
        name=HEAD_MAP,
        z=values.values,
        x=[str(head) for head in values["head"].values],
        y=[str(layer) for layer in values["layer"].values],
        colorscale="RdBu_r" if signed else "Viridis",
        zmin=-largest if signed else 0,
        zmax=largest,
        colorbar=colour_bar(label),
        hoverongaps=False,
        hovertemplate="Layer %{y}, head %{x}: %{z:.3g}<extra></extra>",
    ).update(**heatmap)
    # Category axes leave no empty rows between layers that were not measured.
    axis = {"type": "category", "showgrid": False, "showline": False, "tickangle": 0}
    return styled(
        go.Figure(trace),
        height=int(np.clip(70 + 15 * values.sizes["layer"], 340, 700)),
        xaxis={**axis, "title": "Head", "dtick": 1 + (values.sizes["head"] - 1) // 16},
        yaxis={**axis, "title": "Layer", "autorange": "reversed"},
    )


def axis_label(result: xr.Dataset, variable: str) -> str:
    """The variable's long name, broken into lines that fit beside a figure."""
    return wrapped(str(result[variable].attrs.get("long_name", variable.replace("_", " "))))


def wrapped(name: str) -> str:
    return "<br>".join(map(as_text, textwrap.wrap(name[:1].upper() + name[1:], 42)))

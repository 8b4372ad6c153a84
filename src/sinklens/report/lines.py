"""Means by layer, with 95% intervals over prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float, Real

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.estimates import condition_label, estimate, without_own_baseline
from sinklens.report.maps import axis_label

READING_INTERVALS = "Bands or bars are 95% intervals over prompts."
READING_BANDS = (
    "Heads are averaged within each prompt; bands or bars are 95% intervals over prompts."
)

# Dashes tell the lines apart in greyscale.
DASHES = ("solid", "dash", "dot", "dashdot")
_CONDITION_LOOKS = {
    **{name: (colour, "solid") for name, colour in style.CONDITION_COLOURS.items()},
    "arm": (style.INK, "7px,2px"),
    "position": (style.GREEN, "dash"),
    "other_filler": (style.ORANGE, "dot"),
    "prose": (style.PINK, "dashdot"),
}


@dataclass(frozen=True)
class Line:
    label: str
    estimate: xr.Dataset
    """`mean`, `ci_low` and `ci_high` along one dimension, usually `layer`."""
    colour: str
    dash: str = "solid"


def by_layer(result: xr.Dataset, variable: str) -> go.Figure:
    """`variable` by layer, averaged over heads, beside its controls where the result has them.

    A variable with a further dimension, such as condition or term, gets a line for each label.
    """
    result = without_own_baseline(result)
    lines = variable_lines(result, variable)
    if f"control_{variable}" in result:
        lines += variable_lines(result, f"control_{variable}")
    if f"uniform_{variable}" in result:
        uniform = estimate(result, f"uniform_{variable}")
        lines.append(Line("uniform attention", uniform, style.GREY, "longdash"))
    return layer_lines(lines, axis_label(result, variable))


def variable_lines(result: xr.Dataset, variable: str) -> list[Line]:
    means = estimate(result, variable, over=("head",))
    further = [str(dimension) for dimension in means.dims if dimension != "layer"]
    if "layer" not in means.dims or len(further) > 1:
        raise SinklensError(
            f"{variable!r} cannot be drawn by layer: its dimensions are "
            f"{', '.join(map(str, result[variable].dims))}. Choose a variable with a layer "
            "dimension and at most one more besides prompt and head."
        )
    if not further:
        return [Line("filler", means, style.RED)]
    (dimension,) = further
    if dimension in ("condition", "control"):
        return condition_lines(means, dimension)
    looks = zip(means[dimension].values.tolist(), cycle(style.PALETTE), cycle(DASHES))
    return [Line(str(name), means.sel({dimension: name}), *look) for name, *look in looks]


def condition_lines(means: xr.Dataset, dimension: str = "condition") -> list[Line]:
    names = means[dimension].values.tolist()
    return [condition_line(name, means.sel({dimension: name})) for name in names]


def condition_line(name: str, means: xr.Dataset) -> Line:
    colour, dash = _CONDITION_LOOKS.get(name, (style.GREY, "dash"))
    return Line(condition_label(name), means, colour, dash)


def side_by_side(n_lines: int, gap: float) -> Float[np.ndarray, " line"]:
    """Offsets that keep the points of several lines from hiding each other."""
    return gap * (np.arange(n_lines) - (n_lines - 1) / 2)


def layer_lines(lines: Sequence[Line], label: str) -> go.Figure:
    """Lines with bands; or, where layers are skipped or only one is measured, points with bars."""
    lines = [replace(line, estimate=line.estimate.sortby("layer")) for line in lines]
    layers = lines[0].estimate["layer"].values
    consecutive = len(layers) > 1 and bool((np.diff(layers) == 1).all())
    if consecutive:
        traces = curves(lines, "layer")
    else:
        offsets = zip(lines, side_by_side(len(lines), 0.08), strict=True)
        traces = [interval_points(line, layers + offset) for line, offset in offsets]
    return style.styled(
        go.Figure(traces),
        height=360,
        showlegend=len(lines) > 1,
        legend={"traceorder": "reversed" if consecutive else "normal"},
        hovermode="x unified" if consecutive else "closest",
        xaxis={
            "title": "Layer",
            "tickvals": layers[:: 1 + (len(layers) - 1) // 16].tolist(),
            "range": [layers[0] - 0.5, layers[-1] + 0.5],
        },
        yaxis={"title": label, **style.FROM_ZERO},
    )


def curves(lines: Sequence[Line], along: str, bands: bool = True) -> list[go.Scatter]:
    # Reversed, so that the first line, the effect, lies on top of its controls.
    shaded = [_band(line, along) for line in lines[::-1] if bands]
    return shaded + [_means(line, line.estimate[along].values) for line in lines[::-1]]


def _means(line: Line, x: Real[np.ndarray, " point"]) -> go.Scatter:
    return go.Scatter(
        name=style.as_text(line.label),
        legendgroup=line.label,
        x=x,
        y=line.estimate["mean"].values,
        mode="lines+markers" if line.dash == "solid" else "lines",
        line={"color": line.colour, "dash": line.dash, "width": 2},
        marker={"size": 5},
        cliponaxis=False,
        hovertemplate="%{y:.3g}",
    )


def _band(line: Line, along: str) -> go.Scatter:
    known = line.estimate.dropna(along)
    return go.Scatter(
        name=f"{style.as_text(line.label)}, 95% interval",
        legendgroup=line.label,
        x=np.concatenate([known[along].values, known[along].values[::-1]]),
        y=np.concatenate([known["ci_low"].values, known["ci_high"].values[::-1]]),
        mode="none",
        fill="toself",
        fillcolor=style.translucent(line.colour, 0.18),
        hoverinfo="skip",
        showlegend=False,
    )


def interval_points(line: Line, x: Real[np.ndarray, " point"]) -> go.Scatter:
    means = line.estimate
    return _means(line, x).update(
        mode="markers",
        marker={"size": 8, "symbol": _symbol(line.dash)},
        error_y={
            "array": (means["ci_high"] - means["mean"]).values,
            "arrayminus": (means["mean"] - means["ci_low"]).values,
            "thickness": 1.5,
            "width": 3,
        },
    )


def _symbol(dash: str) -> str:
    symbols = {"solid": "circle", "dash": "square", "dot": "diamond", "dashdot": "triangle-up"}
    return symbols.get(dash, "circle-open")

"""The two taxonomies of heads, and the layer-by-head map of either."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.maps import CARD_MAP, HEAD_MAP, layer_head_map

_MAX_LETTERED = 32  # layers or heads; beyond it a cell is too small for a letter


class Look(NamedTuple):
    colour: str
    letter: str = ""
    """Tells the types apart in greyscale."""


FUNCTION_LOOKS = {
    "general": Look(style.GREEN, "G"),
    "language": Look(style.BLUE, "L"),
    "semantic": Look("#F0E442", "S"),
    "unnatural": Look("#ABABAB", "U"),
    "none": Look(style.PALE),
}
RESPONSE_LOOKS = {
    "absorb": Look(style.RED, "Ab"),
    "redistribute": Look(style.ORANGE, "R"),
    "avoid": Look(style.SKY, "Av"),
    "neutral": Look(style.PALE),
}
_SOURCES = {
    "function_type": "classify_heads",
    "response_type": "classify_responses",
    "prose_response_type": "classify_responses, on attention measured with the prose control",
}


def types_of(result: xr.Dataset, variable: str) -> xr.DataArray:
    """Each head's type (layer, head), or "" where it has none."""
    if variable not in result:
        raise SinklensError(
            f"This result has no {variable!r} to draw. Pass the result of {_SOURCES[variable]}."
        )
    return result[variable].transpose("layer", "head")


def members(types: xr.DataArray, names: Iterable[str], dimension: str = "type") -> xr.DataArray:
    """Whether each head is of each type, along a new `dimension`."""
    listed = list(names)
    return types == xr.DataArray(listed, coords={dimension: listed})


def tally(types: xr.DataArray, names: Iterable[str]) -> str:
    """Such as "3 general, 0 language and 1 semantic"."""
    *first, last = (f"{int((types == name).sum()):,} {name}" for name in names)
    return f"{', '.join(first)} and {last}"


def type_map(census: xr.Dataset) -> go.Figure:
    """Each head's function type."""
    types = types_of(census, "function_type")
    return category_map(types, FUNCTION_LOOKS, "not labelled", CARD_MAP)


def category_map(
    types: xr.DataArray, looks: Mapping[str, Look], missing: str, name: str = HEAD_MAP
) -> go.Figure:
    """A colour for each type. Heads with no type are white, and are called `missing`."""
    if (types == "").any():
        # A colour of their own rather than a gap, which could not be clicked.
        types, looks = types.where(types != "", missing), {**looks, missing: Look("#FFFFFF")}
    codes = members(types, looks).argmax("type")
    assert isinstance(codes, xr.DataArray)
    colours, letters = zip(*looks.values(), strict=True)
    figure = layer_head_map(
        codes,
        "",
        name=name,
        zmin=-0.5,
        zmax=len(looks) - 0.5,
        colorscale=[
            ((at + side) / len(looks), colour)
            for at, colour in enumerate(colours)
            for side in (0, 1)
        ],
        showscale=False,
        xgap=1,
        ygap=1,
        text=np.array(letters)[codes.values].tolist(),
        texttemplate="%{text}" if max(types.shape) <= _MAX_LETTERED else "",
        textfont={"size": 10},
        hovertext=types.values.tolist(),
        hovertemplate="Layer %{y}, head %{x}: %{hovertext}<extra></extra>",
    )
    # A heatmap has no legend of its own.
    figure.add_traces([_swatch(label, look) for label, look in looks.items()])
    return figure.update_layout(legend={"itemclick": False, "itemdoubleclick": False})


def _swatch(label: str, look: Look) -> go.Scatter:
    outline = {"color": style.GREY, "width": 0.5}
    return go.Scatter(
        name=f"{label} ({look.letter})" if look.letter else label,
        x=[None],
        y=[None],
        mode="markers",
        marker={"symbol": "square", "size": 12, "color": look.colour, "line": outline},
    )

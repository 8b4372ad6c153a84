"""The look that all figures share."""

import html
from typing import Any

import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, RED, GREEN, ORANGE, PINK, SKY = PALETTE = (
    "#0072B2",
    "#D5401A",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
)
INK, GREY, PALE = "#1F2933", "#6B7280", "#E9ECEF"

CONDITION_COLOURS = {"plain": BLUE, "filled": RED}
CONDITION_LABELS = {"plain": "w/o meaningless tokens", "filled": "w/ meaningless tokens"}

_AXIS = {
    "automargin": True,
    "gridcolor": "#ECEEF1",
    "linecolor": "#9AA1AB",
    "showline": True,
    "tickcolor": "#9AA1AB",
    "ticklen": 4,
    "ticks": "outside",
    "title": {"standoff": 8, "font": {"size": 13}},
    "zeroline": False,
    "exponentformat": "power",
}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": INK},
        "colorway": PALETTE,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 60, "r": 16, "t": 16, "b": 48},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "namelength": -1},
        "xaxis": {**_AXIS, "showgrid": False},
        "yaxis": _AXIS,
    }
)
FROM_ZERO = {"rangemode": "tozero", "zeroline": True, "zerolinecolor": "#C9CDD3"}
LEGEND_ABOVE_TITLES = {"yref": "container", "y": 0.995, "yanchor": "top"}


def styled(figure: go.Figure, height: int, **layout: Any) -> go.Figure:
    """`figure` in the house style. The page reserves `height` before it draws."""
    # Assigned, since update_layout would merge it into Plotly's much larger default.
    figure.layout.template = _TEMPLATE
    return figure.update_layout(height=height, **layout)


def colour_bar(label: str) -> dict[str, Any]:
    title = {"text": label, "side": "right", "font": {"size": 13}}
    return {"title": title, "thickness": 12, "outlinewidth": 0}


def translucent(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*hex_to_rgb(colour), opacity)


def as_text(text: object) -> str:
    """A label that Plotly shows as written: it would read tags as markup and $...$ as LaTeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def token_text(token: object) -> str:
    """A token for a hover label, quoted so that its white space shows."""
    return as_text(repr(str(token)))

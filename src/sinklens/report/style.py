"""The look that all figures share."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from sinklens.results.wording import capitalised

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

# Pink is left to prose, as in the figures of the controls.
FILLER_COLOURS = (RED, SKY, ORANGE, GREEN, INK)
CONDITION_COLOURS = {"plain": BLUE, "filled": RED}
CONDITION_LABELS = {"plain": "plain", "filled": "filler"}
# Dashes, or the markers that stand for them, tell lines apart in greyscale.
DASHES = {"solid": "circle", "dash": "square", "dot": "diamond", "dashdot": "triangle-up"}
CONDITION_LOOKS = {
    **{name: (colour, "solid") for name, colour in CONDITION_COLOURS.items()},
    "arm": (INK, "7px,2px"),
    "position": (GREEN, "dash"),
    "other_filler": (ORANGE, "dot"),
    "prose": (PINK, "dashdot"),
    "blind": (GREY, "dash"),
}
# For the conditions that users name: no built-in one has these.
SPARE = ("#6A3D9A", SKY, "#8C564B", "#999933", "#117733")


class Look(NamedTuple):
    colour: str
    letter: str = ""
    """Tells the types apart in greyscale."""


FUNCTION_LOOKS = {
    "general": Look(GREEN, "G"),
    "language": Look(BLUE, "L"),
    "semantic": Look("#F0E442", "S"),
    "unnatural": Look("#ABABAB", "U"),
    "none": Look(PALE),
}
RESPONSE_LOOKS = {
    "absorb": Look(RED, "Ab"),
    "redistribute": Look(ORANGE, "R"),
    "avoid": Look(SKY, "Av"),
    "neutral": Look(PALE),
}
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
        "margin": {"l": 60, "r": 16, "t": 16, "b": 58},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "tracegroupgap": 0},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "namelength": -1},
        "xaxis": {**_AXIS, "showgrid": False},
        "yaxis": _AXIS,
    }
)
FROM_ZERO = {"rangemode": "tozero", "zeroline": True, "zerolinecolor": "#C9CDD3"}
LEGEND_ABOVE_TITLES = {"yref": "container", "y": 0.995, "yanchor": "top"}


def styled(figure: go.Figure, height: int, **layout: Any) -> go.Figure:
    """Return `figure` in the house style. The page reserves `height` before it draws."""
    # Assigned, since update_layout would merge it into Plotly's much larger default.
    figure.layout.template = _TEMPLATE
    return figure.update_layout(height=height, **layout)


def panels(titles: Sequence[str], shared_y: bool = True, **subplots: Any) -> go.Figure:
    """Return a row of empty panels, unless the keywords of `make_subplots` say otherwise."""
    grid = {"cols": len(titles), "horizontal_spacing": 0.04 if shared_y else 0.1, **subplots}
    figure = make_subplots(subplot_titles=titles, shared_yaxes=shared_y, **grid)
    return figure.update_annotations(font_size=13, yshift=4)


def ticks(labels: Sequence[object], width: int = 0) -> dict[str, Any]:
    """Return an integer axis with these labels. A category axis would merge equal ones."""
    places = list(range(len(labels)))
    span = [-0.5, len(labels) - 0.5]
    texts = []
    for label in map(str, labels):
        lines = textwrap.wrap(label, width, break_long_words=False) if width else [label]
        texts.append("<br>".join(map(as_text, lines)))
    return {"tickvals": places, "ticktext": texts, "range": span}


def colour_bar(label: str) -> dict[str, Any]:
    title = {"text": label, "side": "right", "font": {"size": 13}}
    return {"title": title, "thickness": 12, "outlinewidth": 0}


def translucent(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*hex_to_rgb(colour), opacity)


def paler(colour: str) -> str:
    channels = (round(0.4 * channel + 0.6 * 255) for channel in hex_to_rgb(colour))
    return "#{:02X}{:02X}{:02X}".format(*channels)


def as_text(text: object) -> str:
    """Return a label that Plotly shows as written, with no tag as markup or $...$ as LaTeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def token_text(token: object) -> str:
    """Return a token for a hover label, quoted so that its white space shows."""
    return as_text(repr(str(token)))


def wrapped(name: str, width: int = 42) -> str:
    """Return an axis's title, broken into lines that fit beside a figure."""
    return "<br>".join(map(as_text, textwrap.wrap(capitalised(name), width)))

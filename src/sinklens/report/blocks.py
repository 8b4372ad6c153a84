"""What a section of a report is made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import plotly.graph_objects as go
from markupsafe import Markup

from sinklens.results.experiment import Experiment

Heads = Sequence[Sequence[int]]
"""(layer, head) pairs, counted from 0."""

LayerRanges = int | Sequence[int]
"""A number of ranges, or their edges, such as [0, 2, 6, 12]."""


@dataclass(frozen=True)
class Options:
    heads: Heads | None = None
    skip_first_token: bool = False
    layer_ranges: LayerRanges = 4


@dataclass(frozen=True)
class Chart:
    """A figure, with a caption that says how to read it. Half-width charts stand in pairs.

    `hint` says what to do with the mouse, so it is shown on screen and never exported.
    """

    title: str
    caption: str
    figure: go.Figure
    half_width: bool = False
    starts_row: bool = False
    hint: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of numbers, links and text (see `cells`). Text is escaped unless it is Markup.

    With `n_shown`, a page and a paper get only the first rows, and the CSV file gets them all.
    """

    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    n_shown: int | None = None


@dataclass(frozen=True)
class Html:
    """Markup from an autoescaped template (see `rendering.render`)."""

    title: str
    caption: str
    markup: Markup


@dataclass(frozen=True)
class Note:
    """Text between figures, such as why one is missing."""

    text: str


Block = Chart | Table | Html | Note


def measured_on(experiment: Experiment, blocks: Iterable[Block]) -> list[Block]:
    """Name the experiment in each caption, for a page that has figures of several."""
    named = f"Measured on {experiment.describe()}."
    return [
        block if isinstance(block, Note) else replace(block, caption=f"{block.caption} {named}")
        for block in blocks
    ]

"""What a topic gives a report. Each file of `topics/` with a `Topic` in it is found by itself.

Only `title` and `analyses`, with `blocks`, are needed. Every function gets all of the report's
results, and is called only when one of the topic's own is among them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.settings import provenance_rows
from sinklens.results.lookup import Results
from sinklens.results.wording import Form

Head = tuple[int, int]
"""A layer and a head, counted from 0."""


@dataclass(frozen=True)
class HeadMeasure:
    """A row of the table of the filler's effect that opens each head's page."""

    analysis: str
    variable: str
    title: str
    form: Form
    leading: bool = False
    """Whether it sums the head up, and decides which heads get figures when not all fit."""


@dataclass(frozen=True)
class HeadFact:
    """What one head's page says: a table, a phrase for the line that sums it up, or both."""

    head: Head
    table: Table | None = None
    about: str = ""


@dataclass(frozen=True)
class HeadFigure:
    """The data of one figure of a head's page, on one example prompt."""

    name: str
    """The name by which assets/head_figures.js knows how to draw it."""
    prompt: int
    labels: Any
    """What all heads share, such as the tokens."""
    numbers: Callable[[int, int], Any]
    """Gives the numbers of a layer and head, or None if it was not measured."""


@dataclass(frozen=True)
class PromptMeasure:
    """A column of the table of prompts: a variable's filled value, averaged over any heads."""

    analysis: str
    variable: str
    title: str
    form: Form
    rank: int
    """Prompts are sorted by the measure whose rank is lowest, and its ties by the next."""
    is_change: bool = False
    """Whether the plain value is subtracted. A rise then means that the filler helped."""
    conditions: tuple[str, str] = ("filled", "plain")
    """The names of the filled and the plain run."""


@dataclass(frozen=True)
class PromptPart:
    """What a topic adds to one prompt's page."""

    markup: Markup = field(default_factory=Markup)
    marked_tokens: Collection[int] = ()
    """The places among the question's tokens that are marked as sinks. -1 is the last."""


def _nothing(*_: Any) -> list[Any]:
    return []


@dataclass(frozen=True)
class Topic:
    """One entry of the menu, and all that its analyses add to the other pages.

    Attributes:
        title: Its heading, from which its address is made. Findings name that as their evidence.
        analyses: The analyses whose results it shows.
        blocks: Its page's figures and tables.
        order: Its place in the menu, lowest first.
        repeatable: Those of its analyses of which a report takes several results.
        opening: Its figures on the overview. Its own page has them only if `blocks` does.
        side_by_side: A figure of several runs, each given with its label.
        compared: What else the comparison of such runs shows.
        head_measures: Its rows in the first table of a head's page.
        head_facts: Its further tables there.
        head_evidence: A long table for each head, made only for as many heads as fit.
        head_figures: Its figures there.
        head_rankings: Lists of heads, most notable first, which decide whose figures are kept.
        prompt_measures: Its columns in the table of prompts.
        prompt_parts: Gives a function from a prompt's label to its part of that prompt's page.
        settings: The rows of the settings page for one of its results.
    """

    title: str
    analyses: tuple[str, ...]
    blocks: Callable[[Results, Options], Sequence[Block]]
    order: int = 1000
    repeatable: tuple[str, ...] = ()
    opening: Callable[[Results, Options], list[Chart]] = _nothing
    side_by_side: Callable[[Sequence[tuple[str, Results]]], list[Chart]] | None = None
    compared: Callable[[Sequence[tuple[str, Results]]], list[Block]] = _nothing
    head_measures: tuple[HeadMeasure, ...] = ()
    head_facts: Callable[[Results], Iterable[HeadFact]] = _nothing
    head_evidence: Callable[[Results], Iterable[tuple[Head, Callable[[], Table]]]] = _nothing
    head_figures: Callable[[Results], Iterable[HeadFigure]] = _nothing
    head_rankings: Callable[[Results], list[list[Head]]] = _nothing
    prompt_measures: tuple[PromptMeasure, ...] = ()
    prompt_parts: Callable[[Results], Callable[[int], PromptPart]] | None = None
    settings: Callable[[xr.Dataset], Mapping[str, str]] = provenance_rows

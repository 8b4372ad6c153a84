"""The landing page of several reports."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from sinklens.errors import SinklensError
from sinklens.report.attention.profiles import READING_PROFILES
from sinklens.report.blocks import Block, Chart
from sinklens.report.rendering import render
from sinklens.report.sections import findings
from sinklens.report.verdicts import verdict_rows
from sinklens.results.files import write_atomically

__all__ = ["READING_PROFILES", "Chart", "Entry", "findings", "write_index"]


@dataclass(frozen=True)
class Entry:
    """One run: a `link` to its report and its `findings`, or else a `failure`."""

    title: str
    model: str
    link: str | None = None
    """A path relative to the landing page, with forward slashes."""
    findings: Sequence[str] = ()
    failure: str | None = None
    """Why there is no report, and the fix."""
    verdicts: pd.DataFrame | None = field(default=None, compare=False)
    """What `judge_claims` gives for the run."""

    def __post_init__(self) -> None:
        if bool(self.link) == bool(self.failure):
            raise SinklensError(
                f"Give the entry {self.title!r} either a link or a failure message."
            )


def write_index(
    path: str | os.PathLike[str],
    entries: Sequence[Entry],
    title: str,
    comparisons: Sequence[Block] = (),
) -> Path:
    """Write one self-contained page: verdicts, `comparisons`, then each report's findings."""
    judged = [
        (entry, rows) for entry in entries if entry.link and (rows := verdict_rows(entry.verdicts))
    ]
    page = render(
        "index.html", title=title, entries=entries, judged=judged, comparisons=comparisons
    )
    write_atomically(Path(path), page)
    return Path(path)

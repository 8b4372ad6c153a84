"""The landing page of several reports."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import Block, Chart, Options
from sinklens.report.headline import headline
from sinklens.report.privacy import shareable, shareable_reasons
from sinklens.report.rendering import render
from sinklens.report.sections import by_analysis, findings, side_by_side, written_topics
from sinklens.report.settings import short_name
from sinklens.report.verdicts import verdict_rows
from sinklens.results.built import BUILT_MODELS
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.lookup import Results

__all__ = ["Chart", "Entry", "findings", "write_index"]

_BUILT = "Tiny models built to test the verdicts"


@dataclass(frozen=True)
class Entry:
    """One run: a `link` to its report and its `findings`, or else a `failure` or `pending`."""

    title: str
    model: str
    link: str | None = None
    """A path relative to the landing page, with forward slashes."""
    findings: Sequence[str] = ()
    failure: str | None = None
    """Why there is no report, and the fix."""
    verdicts: pd.DataFrame | None = field(default=None, compare=False)
    """What `judge_claims` gives for the run."""
    results: Collection[xr.Dataset] | Mapping[str, xr.Dataset] = field(default=(), compare=False)
    """The run's Datasets, for its opening sentences and figures."""
    pending: bool = False
    """Whether the study has yet to finish."""
    prompt_set: str = ""
    """The name of its prompts, which results do not record."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """Each part of the run that failed, with the reason. With any, its report is partial."""
    undefined: Mapping[str, str] = field(default_factory=dict)
    """Each part that has no value on this model and these prompts, with the reason."""
    is_first_look: bool = False
    """Whether the report holds only the study's quick analyses, and the rest have yet to finish."""
    earlier_link: str | None = None
    """The report that the study's folder held before, which stands until there is a `link`."""

    def __post_init__(self) -> None:
        if bool(self.link) + bool(self.failure) + self.pending != 1:
            raise SinklensError(
                f"Give the entry {self.title!r} either a link or a failure message, or mark it as "
                "pending."
            )

    @property
    def datasets(self) -> Collection[xr.Dataset]:
        return self.results.values() if isinstance(self.results, Mapping) else self.results


def write_index(
    path: str | os.PathLike[str],
    entries: Sequence[Entry],
    title: str,
    comparisons: Sequence[Block] = (),
    links: Mapping[str, str] | None = None,
) -> Path:
    """Write one self-contained page: profiles, each run in a few sentences, and the verdicts.

    The first of `comparisons` opens the page. Without any, the runs' own profiles do. `links` maps
    the labels of other pages to their paths.
    """
    check_page_replaceable(Path(path), "index")
    entries = [_shareable(entry) for entry in entries]
    runs = [(entry, _named(entry)) for entry in entries]
    comparisons = comparisons or side_by_side(
        [(short_name(entry.model), named) for entry, named in runs]
    )
    studies = [
        (entry, headline(named, entry.prompt_set) if named else entry.findings[:2])
        for entry, named in runs
    ]
    page = render(
        "index.html",
        kind="index",
        title=title,
        entries=entries,
        lead=comparisons[0] if comparisons else None,
        links=links or {},
        summary=_summary(runs),
        groups={
            "": [study for study in studies if study[0].model not in BUILT_MODELS],
            _BUILT: [study for study in studies if study[0].model in BUILT_MODELS],
        },
        judged=[
            (each, rows) for each in entries if each.link and (rows := verdict_rows(each.verdicts))
        ],
        blocks=[*comparisons[1:], *_other_figures(runs)],
    )
    write_atomically(Path(path), page)
    return Path(path)


def _shareable(entry: Entry) -> Entry:
    return replace(
        entry,
        failure=shareable(entry.failure),
        prompt_set=shareable(entry.prompt_set),
        failures=shareable_reasons(entry.failures),
        undefined=shareable_reasons(entry.undefined),
    )


def _summary(runs: list[tuple[Entry, Results]]) -> list[str]:
    """Say in three sentences what all the runs show. Built models count only if all are built."""
    shown = [named for entry, named in runs if entry.model not in BUILT_MODELS]
    shown = shown or [named for _, named in runs]
    ranked = sorted(sentence for topic in written_topics() for sentence in topic.across(shown))
    return [sentence for _, sentence in ranked[:3]]


def _named(entry: Entry) -> Results:
    return by_analysis(list(entry.datasets)) if entry.datasets else {}


def _other_figures(runs: list[tuple[Entry, Results]]) -> list[Block]:
    """Return the overview's figures that are not drawn side by side, of the first run with each."""
    charts: list[Block] = []
    for topic in written_topics():
        having = [run for run in runs if any(name in run[1] for name in topic.analyses)]
        if having and not topic.side_by_side:
            entry, results = having[0]
            for chart in topic.opening(results, Options()):
                charts.append(replace(chart, title=f"{chart.title}: {entry.title}"))
    return charts

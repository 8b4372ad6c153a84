"""The landing page of several reports."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.blocks import Block, Options
from sinklens.report.headline import Passage, across, overview
from sinklens.report.privacy import shareable, shareable_reasons
from sinklens.report.rendering import render
from sinklens.report.sections import by_analysis, findings_in, side_by_side, written_topics
from sinklens.report.settings import short_name
from sinklens.results.built import BUILT_MODELS
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.findings.claims import claims_of
from sinklens.results.findings.finding import Finding, by_experiment
from sinklens.results.lookup import Results

_BUILT = "Tiny models built to test the verdicts"


@dataclass(frozen=True)
class Entry:
    """One run: a `link` to its report and its `results`, or else a `failure` or `pending`."""

    title: str
    model: str
    link: str | None = None
    """A path relative to the landing page, with forward slashes."""
    failure: str | None = None
    """Why there is no report, and the fix."""
    results: Collection[xr.Dataset] | Mapping[str, xr.Dataset] = field(default=(), compare=False)
    """The run's Datasets, for its findings and figures."""
    pending: bool = False
    """Whether the study has yet to finish."""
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


@dataclass(frozen=True)
class _Study:
    """An entry with what its results show."""

    entry: Entry
    results: Results = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    claims: Sequence[Finding] = ()
    overview: Sequence[Passage] = ()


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
    studies = [_study(entry) for entry in entries]
    real = [study for study in studies if study.entry.model not in BUILT_MODELS]
    built = [study for study in studies if study.entry.model in BUILT_MODELS]
    comparisons = comparisons or side_by_side(
        [(short_name(study.entry.model), study.results) for study in studies]
    )
    page = render(
        "index.html",
        kind="index",
        title=title,
        entries=entries,
        lead=comparisons[0] if comparisons else None,
        links=links or {},
        summary=across((study.entry.title, study.findings) for study in real or built),
        groups={"": real, _BUILT: built},
        judged=[
            study
            for study in studies
            if study.entry.link and any(claim.verdict for claim in study.claims)
        ],
        by_experiment=by_experiment,
        blocks=[*comparisons[1:], *_other_figures(studies)],
    )
    write_atomically(Path(path), page)
    return Path(path)


def _shareable(entry: Entry) -> Entry:
    return replace(
        entry,
        failure=shareable(entry.failure),
        failures=shareable_reasons(entry.failures),
        undefined=shareable_reasons(entry.undefined),
    )


def _study(entry: Entry) -> _Study:
    if not entry.datasets:
        return _Study(entry)
    results = by_analysis(list(entry.datasets))
    found, claims = findings_in(results), claims_of(results.values())
    passages = overview(results, found, claims, {})
    return _Study(entry, results, found, claims, passages)


def _other_figures(studies: Sequence[_Study]) -> list[Block]:
    """Return the overview's figures that are not drawn side by side, of the first run with each."""
    charts: list[Block] = []
    for topic in written_topics():
        having = [study for study in studies if study.results.keys() & set(topic.analyses)]
        if having and not topic.side_by_side:
            for chart in topic.opening(having[0].results, Options()):
                charts.append(replace(chart, title=f"{chart.title}: {having[0].entry.title}"))
    return charts

"""The landing page of several reports."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.answers import Answers, Column, answers_of, column_of
from sinklens.report.blocks import Block, Chart, Options
from sinklens.report.privacy import shareable, shareable_reasons
from sinklens.report.rendering import render
from sinklens.report.sections import by_analysis, side_by_side, written_topics
from sinklens.report.settings import short_name
from sinklens.results.built import BUILT_MODELS, EXPECTED, TASK
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.findings.claims import claims_of
from sinklens.results.findings.finding import Finding
from sinklens.results.lookup import Results

# With their experiments, about this many fill a laptop's screen.
_MOST_ROWS = 11
_OF_ONE_MODEL = ("model", "revision", "dtype", "adapter")
# Those of the profile, the displacement plane and the census's bars.
_ANALYSES_OF_THE_PAPERS = {"attention", "displacement", "census"}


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

    @cached_property
    def _study(self) -> "_Study":
        """What its results show. It is kept, since the index is written again for every study."""
        entry, results = _shareable(self), by_analysis(list(self.datasets))
        column = column_of(entry.title, results, entry.link, {**entry.failures, **entry.undefined})
        return _Study(entry, results, column, claims_of(results.values()))


@dataclass(frozen=True)
class _Study:
    """An entry that has results, with what they show."""

    entry: Entry
    results: Results
    column: Column
    claims: Sequence[Finding]

    @property
    def model(self) -> tuple[str, ...]:
        attrs = next(iter(self.results.values())).attrs
        return (self.entry.model, *(str(attrs.get(name)) for name in _OF_ONE_MODEL))

    @cached_property
    def openings(self) -> dict[str, list[Chart]]:
        """Its overview's figures by their topic's title, but for those drawn side by side."""
        return {
            topic.title: topic.opening(self.results, Options())
            for topic in written_topics()
            if self.results.keys() & set(topic.analyses) and not topic.side_by_side
        }

    @property
    def asked(self) -> set[tuple[str, str]]:
        findings = (cell.finding for cell in self.column.cells)
        return {(finding.key, finding.experiment.describe()) for finding in findings}


def write_index(
    path: str | os.PathLike[str],
    entries: Sequence[Entry],
    title: str,
    comparisons: Sequence[Block] = (),
    links: Mapping[str, str] | None = None,
) -> Path:
    """Write one self-contained page: the table of answers, the papers' figures, and the verdicts.

    `comparisons` are the figures that follow the table. Without any, the runs' own profiles do.
    `links` maps the labels of other pages to their paths.
    """
    check_page_replaceable(Path(path), "index")
    studies = [entry._study for entry in entries if entry.datasets]
    real = [study for study in studies if study.entry.model not in BUILT_MODELS]
    built = [study for study in studies if study.entry.model in BUILT_MODELS]
    of_papers = [study for study in real if study.results.keys() & _ANALYSES_OF_THE_PAPERS]
    comparisons = comparisons or side_by_side(
        [(short_name(study.entry.model), study.results) for study in of_papers or real]
    )
    page = render(
        "index.html",
        kind="index",
        title=title,
        entries=list(map(_shareable, entries)),
        links=links or {},
        answers=answers_of(_by_model(real), most_rows=_MOST_ROWS),
        blocks=[*comparisons, *_other_figures(of_papers or real)],
        reports=[study.entry.link for study in of_papers or real],
        judged=[
            study
            for study in real
            if study.entry.link and any(claim.verdict for claim in study.claims)
        ],
        built=built,
        built_models=BUILT_MODELS,
        built_task=TASK,
        expected=EXPECTED,
    )
    write_atomically(Path(path), page)
    return Path(path)


def index_answers(entries: Sequence[Entry]) -> Answers:
    """Return the index's table, or that of its built models if it has no others."""
    real = [entry for entry in entries if entry.model not in BUILT_MODELS]
    studies = [entry._study for entry in real or entries if entry.datasets]
    return answers_of(_by_model(studies), most_rows=_MOST_ROWS)


def _shareable(entry: Entry) -> Entry:
    return replace(
        entry,
        failure=shareable(entry.failure),
        failures=shareable_reasons(entry.failures),
        undefined=shareable_reasons(entry.undefined),
    )


def _by_model(studies: Sequence[_Study]) -> list[Column]:
    """Give one model's studies one column, unless two ask the same of the same experiment."""
    groups: list[list[_Study]] = []
    for study in studies:
        for group in groups:
            if all(other.model == study.model and not other.asked & study.asked for other in group):
                group.append(study)
                break
        else:
            groups.append([study])
    columns = []
    for group in groups:
        # The shortest title is the likeliest to name the model alone.
        named = min(group, key=lambda study: len(study.entry.title)).column
        cells = [cell for study in group for cell in study.column.cells]
        cautions = dict.fromkeys(caution for study in group for caution in study.column.cautions)
        columns.append(replace(named, cells=cells, cautions=list(cautions)))
    return columns


def _other_figures(studies: Sequence[_Study]) -> list[Block]:
    """Return the overview's figures that are not drawn side by side, of the first run with each."""
    charts: list[Block] = []
    links = [study.entry.link for study in studies]
    for topic in written_topics():
        having = [study for study in studies if study.results.keys() & set(topic.analyses)]
        if having:
            for chart in having[0].openings.get(topic.title, ()):
                chart.figure.update_layout(meta={"runs": [links.index(having[0].entry.link)]})
                charts.append(replace(chart, title=f"{chart.title}: {having[0].entry.title}"))
    return charts

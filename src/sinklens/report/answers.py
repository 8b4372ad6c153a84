"""The table that opens every page and ends every command: a row for each question.

Its rows are grouped by experiment, and it has a column for each model or run. A cell holds one
finding. `templates/answers.html` draws it on a page, and `terminal.py` as text.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sinklens.report.caveats import caveats
from sinklens.report.sections import findings_in, in_topic_order
from sinklens.results.built import built_notice
from sinklens.results.experiment import Experiment, experiment_of
from sinklens.results.findings.claims import claims_of, is_reading
from sinklens.results.findings.filler import unanswered
from sinklens.results.findings.finding import Finding, Unit
from sinklens.results.lookup import Results
from sinklens.results.wording import capitalised, count, listed

_MOST_WITHOUT_HEADLINES = 3
_VERDICTS = {
    "holds": ("holds", "hold"),
    "fails": ("fails", "fail"),
    "undecided": ("is undecided", "are undecided"),
    "does not apply": ("does not apply", "do not apply"),
}


@dataclass(frozen=True)
class Cell:
    """One finding in a few words.

    Attributes:
        finding: What it shows.
        report: The path of the page that has its evidence, which is "" for the page itself and
            None if there is none to link to.
    """

    finding: Finding
    report: str | None = ""

    @property
    def verdict(self) -> str:
        return capitalised(self.finding.verdict)

    @property
    def has_number(self) -> bool:
        return bool(self.finding.measure) and self.finding.estimate.is_measured

    @property
    def measure(self) -> str:
        return capitalised(self.finding.measure.rstrip(",")) if self.has_number else ""

    def number(self, with_interval: bool) -> str:
        if not self.has_number:
            return ""
        estimate, unit = self.finding.estimate, self.finding.unit
        written = estimate.in_words(unit) if with_interval else unit.after(unit.form(estimate.mean))
        return f"{written} of {self.finding.count:,}" if unit is Unit.PROMPTS else written

    @property
    def control(self) -> str:
        unit = self.finding.unit
        for control in self.finding.controls[:1]:
            if self.has_number and control.estimate.is_measured:
                return f"against {unit.after(unit.form(control.estimate.mean))} for {control.name}"
        return ""

    def remark(self, has_room: bool) -> str:
        """Return what must be read with the cell. With room, that is also why it is undecided."""
        finding = self.finding
        if has_room and (finding.verdict == "undecided" or not self.has_number):
            return finding.note
        return finding.remark or ("" if self.has_number or finding.verdict else finding.note)


@dataclass(frozen=True)
class Row:
    """One question, with each column's answer to it, or None where it was not asked."""

    cells: Sequence[Cell | None]

    @property
    def answered(self) -> list[Cell]:
        return [cell for cell in self.cells if cell]

    @property
    def first(self) -> Finding:
        return self.answered[0].finding

    @property
    def measure(self) -> str:
        """What the numbers are of. It is empty if that differs, and each cell must say it."""
        measures = {cell.measure for cell in self.answered} - {""}
        return measures.pop() if len(measures) == 1 else ""


@dataclass(frozen=True)
class Setting:
    """An experiment as the table names it.

    Attributes:
        experiment: What the model was given.
        sizes: The numbers of prompts or windows that its cells rest on.
        columns: The titles of the columns that it is of, if other columns had another experiment.
    """

    experiment: Experiment
    sizes: Sequence[int]
    columns: Sequence[str] = ()

    @property
    def name(self) -> str:
        name = self.experiment.describe()
        if self.sizes:
            up_to = "up to " if len(set(self.sizes)) > 1 else ""
            name += f" ({up_to}{count(max(self.sizes), self.experiment.sample)})"
        return f"{listed(self.columns)}: {name}" if self.columns else f"On {name}"


@dataclass(frozen=True)
class Group:
    """The rows of one experiment, or in a comparison of experiments that are set side by side."""

    settings: Sequence[Setting]
    rows: Sequence[Row]


@dataclass(frozen=True)
class Column:
    """A model or a run. Its `link` leads to its report, and its `cautions` go above the table."""

    title: str
    cells: Sequence[Cell]
    link: str | None = None
    cautions: Sequence[str] = ()


@dataclass(frozen=True)
class Answers:
    columns: Sequence[Column]
    groups: Sequence[Group]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @property
    def cautions(self) -> list[str]:
        """Each caution once, after the titles of its columns unless all of them have it."""
        titles: dict[str, list[str]] = {}
        for column in self.columns:
            for caution in column.cautions:
                titles.setdefault(caution, []).append(column.title)
        return [
            caution if len(own) == len(self.columns) else f"{listed(own)}: {caution}"
            for caution, own in titles.items()
        ]

    @property
    def has_filler(self) -> bool:
        return any(row.first.experiment.has_meaningless_filler for row in self.rows)


def column_of(
    title: str,
    results: Results,
    report: str | None = "",
    missing: Mapping[str, str] | None = None,
    findings: Sequence[Finding] | None = None,
) -> Column:
    """Return one run's main findings, and how the claims of Shi et al. fare in it.

    Args:
        title: The column's heading.
        results: What was measured.
        report: As for `Cell`.
        missing: For each analysis that failed or was undefined, the reason.
        findings: All findings of the results, if they are at hand.
    """
    findings = findings_in(results) if findings is None else findings
    main = [finding for finding in findings if finding.is_headline]
    main = main or list(findings[:_MOST_WITHOUT_HEADLINES])
    first = next(iter(results.values()))
    # What got no result has no experiment of its own, and no evidence but the reason.
    main += [
        replace(finding, experiment=experiment_of(first), evidence="overview")
        for finding in unanswered(results, missing or {})
    ]
    notice = built_notice(first.attrs["model"])
    # The claims are about real models.
    if not notice:
        main += _tally(claims_of(results.values()))
    cautions = list(filter(None, [notice, *caveats(results)]))
    return Column(title, [Cell(finding, report) for finding in main], report or None, cautions)


def _tally(claims_and_readings: Sequence[Finding]) -> Iterator[Finding]:
    claims = [claim for claim in claims_and_readings if not is_reading(claim)]
    counts = Counter(claim.verdict for claim in claims)
    said = [f"{n} {verbs[n > 1]}" for word, verbs in _VERDICTS.items() if (n := counts[word])]
    if said:
        experiments = [claim.experiment for claim in claims if claim.verdict]
        n_experiments = len({experiment.describe() for experiment in experiments})
        remarks = []
        if counts[""]:
            remarks.append(f"{counts['']} not measured")
        if n_experiments > 1:
            remarks.append(f"over {n_experiments} experiments")
        yield Finding(
            key="claims",
            question=f"Do the {len(claims)} claims of a paper on filler (Shi et al. 2025) hold?",
            experiment=experiments[0],
            evidence="verdicts",
            verdict=listed(said),
            note="; ".join(remarks),
            remark="; ".join(remarks),
        )


def answers_of(
    columns: Sequence[Column], aligned: bool = False, most_rows: int | None = None
) -> Answers:
    """Set the columns' findings side by side.

    Args:
        columns: Each model's or run's findings.
        aligned: Whether a question has one row even where the columns' experiments differ, as a
            comparison of two fillers wants.
        most_rows: Beyond this many, topics that have several rows lose their last ones.
    """
    cells_by_row: dict[Hashable, list[Cell | None]] = {}
    for at, column in enumerate(columns):
        n_seen = Counter[Hashable]()
        for cell in column.cells:
            finding = cell.finding
            key = finding.key if aligned else (finding.key, finding.experiment.describe())
            cells_by_row.setdefault((key, n_seen[key]), [None] * len(columns))[at] = cell
            n_seen[key] += 1
    rows = {id(row.first): row for row in map(Row, cells_by_row.values())}
    ordered = [rows[id(first)] for first in in_topic_order(row.first for row in rows.values())]
    by_experiment: dict[str, list[Row]] = {}
    for row in _shortened(ordered, most_rows):
        by_experiment.setdefault(row.first.experiment.describe(), []).append(row)
    groups = []
    for own in by_experiment.values():
        # What most columns answer comes first, since that is where they can be compared.
        own.sort(key=lambda row: -len(row.answered))
        groups.append(Group(_settings(own, columns), own))
    return Answers(columns, sorted(groups, key=_place))


def _place(group: Group) -> tuple[bool, bool, int]:
    """Meaningless filler comes first, then reasoning, and then what has no filler."""
    row = group.rows[0]
    experiment = row.first.experiment
    return not experiment.filler, not experiment.has_meaningless_filler, -len(row.answered)


def _shortened(rows: Sequence[Row], most_rows: int | None) -> list[Row]:
    """A plan's first row sums it up, so rows with no filler go first. Every topic keeps one."""
    kept = list(rows)
    while most_rows is not None and len(kept) > most_rows:
        sizes = Counter(row.first.evidence for row in kept)
        spare = [
            (not row.first.experiment.filler, sizes[row.first.evidence], at)
            for at, row in enumerate(kept)
            if sizes[row.first.evidence] > 1
        ]
        if not spare:
            break
        del kept[max(spare)[-1]]
    return kept


def _settings(rows: Sequence[Row], columns: Sequence[Column]) -> list[Setting]:
    found: dict[str, list[tuple[str, Finding]]] = {}
    for row in rows:
        for column, cell in zip(columns, row.cells, strict=True):
            if cell:
                described = cell.finding.experiment.describe()
                found.setdefault(described, []).append((column.title, cell.finding))
    settings = []
    for own in found.values():
        experiments = [finding.experiment for _, finding in own]
        settings.append(
            Setting(
                next(filter(lambda shown: shown.example, experiments), experiments[0]),
                [finding.count for _, finding in own if finding.count],
                list(dict.fromkeys(title for title, _ in own)) if len(found) > 1 else (),
            )
        )
    return settings

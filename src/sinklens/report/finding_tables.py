"""Findings as tables, for a page, a CSV file or a paper."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from urllib.parse import quote

from markupsafe import Markup

from sinklens.report.blocks import Table
from sinklens.results.findings.finding import Control, Estimate, Finding
from sinklens.results.wording import listed

_COLUMNS = (
    *("Question", "Verdict", "Measure", "Estimate", "Unit", "Count"),
    *("Control", "Control's estimate", "Note", "Experiment", "Evidence"),
)
_CAPTION = (
    "Brackets hold 95% intervals, over as many prompts or windows as the count. A finding's "
    "further controls are with its evidence, at that address of the report."
)


def findings_table(findings: Iterable[Finding]) -> list[Table]:
    """Return a table of the findings that have a verdict or an estimate, if any has."""
    rows = [
        _row(finding, "") for finding in findings if finding.verdict or finding.estimate.is_measured
    ]
    return [Table("Findings", _CAPTION, _COLUMNS, rows)] if rows else []


def compared_table(
    findings: Iterable[tuple[str, Finding]], reports: Mapping[str, str]
) -> list[Table]:
    """Return such a table of several runs' findings, each given with its run's name.

    `reports` has the path of each run's report that the page may link to.
    """
    rows = [[run, *_row(finding, reports.get(run))] for run, finding in findings]
    return [Table("Main findings", _CAPTION, ["Run", *_COLUMNS], rows)] if rows else []


def _row(finding: Finding, report: str | None) -> list[object]:
    control = next(iter(finding.controls), Control("", Estimate()))
    evidence = f"#{finding.evidence}"
    if report is not None:
        evidence = Markup('<a href="{0}{1}">{1}</a>').format(quote(report), evidence)
    return [
        finding.question,
        finding.verdict,
        finding.measure.rstrip(","),
        finding.estimate.as_cell(finding.unit),
        finding.unit.label or finding.unit.value or "number",
        finding.count or "",
        control.name,
        control.estimate.as_cell(finding.unit),
        finding.note,
        finding.experiment.describe(),
        evidence,
    ]


def claims_table(claims_by_run: Mapping[str, Sequence[Finding]]) -> list[Table]:
    """Return a table with each run's verdict and estimate for every claim, if any was measured."""
    if not any(claim.verdict for claims in claims_by_run.values() for claim in claims):
        return []
    columns = ["Claim", "Figure", "Unit"]
    for run in claims_by_run:
        columns += [run, f"Estimate in {run}"]
    columns.append("Experiment")
    rows = []
    for of_runs in zip(*claims_by_run.values(), strict=True):
        measures = _by_run(claims_by_run, of_runs, lambda claim: claim.measure)
        row: list[object] = [of_runs[0].question, measures or of_runs[0].measure]
        row.append(of_runs[0].unit.label)
        for claim in of_runs:
            row += [claim.verdict or "not measured", claim.estimate.as_cell(claim.unit)]
        row.append(_by_run(claims_by_run, of_runs, lambda claim: claim.experiment.describe()))
        rows.append(row)
    caption = (
        "The claims of Shi et al. 2025, and three readings of their figure that are no claims of "
        "the paper. A run's report has the rules and the controls."
    )
    return [Table("Verdicts", caption, columns, rows)]


def _by_run(runs: Iterable[str], claims: Sequence[Finding], words: Callable[[Finding], str]) -> str:
    """Return the words of one claim's verdicts: once if they agree, or else after their runs."""
    runs_by_words: dict[str, list[str]] = {}
    for run, claim in zip(runs, claims, strict=True):
        if claim.verdict:
            runs_by_words.setdefault(words(claim), []).append(run)
    if len(runs_by_words) == 1:
        return next(iter(runs_by_words))
    return "; ".join(f"{listed(own)}: {said}" for said, own in runs_by_words.items())

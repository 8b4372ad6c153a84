"""A page that sets runs side by side."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report.answers import Answers, Cell, Column, answers_of, column_of
from sinklens.report.blocks import Block, Chart, Note, Table
from sinklens.report.charts import INTERVALS, Line, layer_head_map, layer_lines
from sinklens.report.curves import formation_blocks, measure_curve, measure_maps, surveys_of
from sinklens.report.finding_tables import claims_table, compared_table
from sinklens.report.privacy import shareable, shareable_reasons, shareable_result
from sinklens.report.rendering import render
from sinklens.report.sections import by_analysis, side_by_side, written_topics
from sinklens.results.compared_runs import (
    WEIGHTS_DIGEST,
    ComparedRun,
    LabelledRuns,
    Run,
    differing_settings,
    open_runs,
)
from sinklens.results.comparison import Measure, measures
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.findings.claims import claims_of
from sinklens.results.findings.finding import Estimate, Unit
from sinklens.results.findings.formation import formation_findings
from sinklens.results.runs import REPORT, index_above
from sinklens.results.variables import Interval
from sinklens.results.wording import count, is_clear, listed, p_cell

# With fewer, the sign test cannot reach 0.05.
_FEWEST_PROMPTS = 6
_MOST_TOLD, _MOST_SETTINGS = 3, 5
_MOST_PARTS_OF_LINK = 4
_OF_A_STEP = ("model", "revision", "adapter", WEIGHTS_DIGEST)
# The units of a measure's mean and of a difference in it.
_UNITS = {
    Interval.STUDENT: (Unit.NUMBER, Unit.CHANGE),
    Interval.WILSON: (Unit.SHARE, Unit.SHARE_CHANGE),
    Interval.BONETT_PRICE: (Unit.SHARE_CHANGE, Unit.SHARE_CHANGE),
}


def write_comparison(
    path: str | os.PathLike[str], *folders: Run | LabelledRuns, by: str = "step"
) -> Path:
    """Write one HTML file that sets runs side by side, and says which of their settings differ.

    Args:
        path: The file to write. It may replace an earlier comparison, and nothing else.
        folders: Two or more runs, or one mapping from labels to runs. A run is a folder that
            `sinklens run` wrote, one result, or several in a list or by name. The others are set
            against the first, with paired differences on the prompts that they share. With
            numbers for labels, the measures are drawn as curves over them.
        by: What those numbers count.
    """
    if not isinstance(path, str | os.PathLike):
        raise SinklensError('Give the file to write first: write_comparison("steps.html", runs).')
    check_page_replaceable(Path(path), "comparison")
    write_opened(Path(path), open_runs(folders), by)
    return Path(path)


def write_opened(
    path: Path,
    runs: Sequence[ComparedRun],
    by: str = "step",
    failures: Mapping[str, str] | None = None,
) -> Answers:
    """Write the comparison of these runs, and return its table. It names the `failures`."""
    reports = {
        run.name: link for run in runs if run.folder and (link := _link(path, run.folder / REPORT))
    }
    compared = _Compared(runs, reports)
    content = _side_by_side(compared) if runs[0].number is None else _over_numbers(compared, by)
    index = index_above(runs[0].folder) if runs[0].folder else None
    if index and (link := _link(path, index)):
        content["links"] = {"All studies": link} | content["links"]
    content["sections"] = [section for section in content["sections"].items() if section[1]]
    page = render(
        "blocks_page.html",
        kind="comparison",
        model=path.stem,
        reports=[reports.get(run.name) for run in runs],
        failures=shareable_reasons(failures or {}),
        **content,
    )
    write_atomically(path, page)
    return content["answers"]


class _Compared:
    """What both kinds of comparison show. `reports` has the path of each run's that is near."""

    def __init__(self, runs: Sequence[ComparedRun], reports: Mapping[str, str]) -> None:
        self.runs, self.reports, self.base = runs, reports, runs[0].name
        self.results = {run.name: by_analysis(list(run.results.values())) for run in runs}
        self.settings = {
            key: [_setting(value) for value in shareable(values, key)]
            for key, values in differing_settings(runs).items()
        }
        columns = [column_of(name, own, reports.get(name)) for name, own in self.results.items()]
        self.answers = answers_of(columns, aligned=True)
        self.measured = list(measures(runs))

    @property
    def drawn(self) -> list[Measure]:
        """The measures that are not 0 throughout."""
        return [
            measure
            for measure in self.measured
            if any(values.fillna(0).any() for values in measure.values.values())
        ]

    def tables(self) -> list[Block]:
        main = [
            (column.title, cell.finding)
            for row in self.answers.rows
            for column, cell in zip(self.answers.columns, row.cells, strict=True)
            if cell
        ]
        blocks: list[Block] = [*compared_table(main, self.reports)]
        if self.measured:
            blocks += map(Note, _clearest(self.measured, self.base))
            blocks.append(_table(self.measured, self.base))
        return blocks


def _series_answers(runs: Sequence[ComparedRun], by: str = "step") -> Answers:
    """Say when the sink forms, if two or more of these numbered runs are audits."""
    surveys = surveys_of(runs)
    found = formation_findings(surveys, by) if len(surveys) > 1 else []
    return answers_of([Column("Answer", [Cell(finding) for finding in found])])


def _side_by_side(compared: _Compared) -> dict[str, Any]:
    """Return the content of a page with a column or a line for each run."""
    runs, base, drawn = compared.runs, compared.base, compared.drawn
    labelled = [(run.name, _by_own_name(run)) for run in runs]
    first = [
        *side_by_side(labelled),
        *(block for topic in written_topics() for block in topic.compared(labelled)),
        *compared.tables(),
    ]
    if rows := [[key, *own] for key, own in compared.settings.items()]:
        first.append(Table("Settings that differ", "", ["Setting", *compared.results], rows))
    claims = {name: claims_of(results.values()) for name, results in compared.results.items()}
    return {
        "title": f"{listed(compared.results)}, side by side",
        "links": {f"Report of {name}": link for name, link in compared.reports.items()},
        "answers": compared.answers,
        "intro": [_intro(runs, list(compared.settings))],
        "sections": {
            "Side by side": first,
            "By layer": [chart for measure in drawn for chart in _by_layer(measure, base)],
            "By head": [chart for measure in drawn for chart in _by_head(measure, base)],
            "Verdicts": claims_table(claims),
        },
    }


def _over_numbers(compared: _Compared, by: str) -> dict[str, Any]:
    """Return the content of a page of curves. A column for each of many steps would not be read."""
    runs, settings = compared.runs, compared.settings
    surveys = surveys_of(runs)
    curves = formation_blocks(surveys, by) if len(surveys) > 1 else []
    for measure in compared.drawn:
        # The audit has curves of its own, beside which its means over layers would confuse.
        if measure.analysis != "audit" or len(surveys) < 2:
            curves.append(measure_curve(measure, runs, by))
        curves += measure_maps(measure, runs, by)
    tables, intro = compared.tables(), []
    if others := [key for key in settings if key not in _OF_A_STEP]:
        intro.append(f"Besides their weights, these runs differ in {listed(others)}.")
    if settings:
        rows = list(zip(compared.results, *settings.values(), strict=True))
        tables.append(Table("Settings that differ", "", [by.capitalize(), *settings], rows))
    numbers = [run.number or 0 for run in runs]
    return {
        "title": f"{len(runs)} runs, from {by} {min(numbers):,} to {max(numbers):,}",
        "links": {f"{by.capitalize()} {name}": link for name, link in compared.reports.items()},
        "answers": _series_answers(runs, by),
        "intro": intro,
        "sections": {"Curves": curves, "Each run": tables},
    }


def _link(page: Path, target: Path) -> str | None:
    """Return the way from the page to a file near it. A page is shared, so it names no far one."""
    here = page.resolve().parent
    if not target.is_file() or not target.is_relative_to(here.parent):
        return None
    link = Path(os.path.relpath(target, here))
    is_through_root = here.parent == Path(here.anchor) and link.parts[0] == ".."
    return None if is_through_root or len(link.parts) > _MOST_PARTS_OF_LINK else link.as_posix()


def _by_own_name(run: ComparedRun) -> dict[str, xr.Dataset]:
    return {result.attrs["analysis"]: shareable_result(result) for result in run.results.values()}


def _setting(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _intro(runs: Sequence[ComparedRun], differing: list[str]) -> str:
    if differing[_MOST_SETTINGS + 1 :]:
        differing = [
            *differing[:_MOST_SETTINGS],
            f"{len(differing) - _MOST_SETTINGS} more settings",
        ]
    said = [f"These runs differ in {listed(differing)}." if differing else "No setting differs."]
    for run in runs[1:]:
        n_shared = len(run.prompts & runs[0].prompts)
        shared = f"share {count(n_shared, 'prompt')}" if n_shared else "have no prompts in common"
        said.append(f"{run.name} and {runs[0].name} {shared}.")
    return " ".join(said)


def _differences(measure: Measure, base: str, *keep: str) -> dict[str, xr.Dataset]:
    paired = {name: measure.difference(name, base, keep) for name in measure.values}
    return {
        name: difference
        for name, difference in paired.items()
        if difference is not None and difference["mean"].notnull().any()
    }


def _clearest(measured: Sequence[Measure], base: str) -> list[str]:
    """Return each question's paired difference that lies furthest from 0 for its interval."""
    sizes, clear = [], []
    for measure in measured:
        for name, paired in _differences(measure, base).items():
            sizes.append(int(paired["n_prompts"]))
            if is_clear(paired):
                amount = Estimate.of(paired).in_words(_UNITS[measure.interval][1])
                sentence = (
                    f"{name} is {'higher' if paired['mean'] > 0 else 'lower'} in "
                    f"“{measure.title}”: {amount} on {count(sizes[-1], 'prompt')}."
                )
                width = (paired["ci_high"] - paired["ci_low"]) / abs(paired["mean"])
                clear.append((float(width), measure.question, sentence))
    if not sizes:
        return []
    if not clear and max(sizes) < _FEWEST_PROMPTS:
        return [f"With {count(max(sizes), 'prompt')} in common, no difference could be clear."]
    if not clear:
        return [f"No measure differs clearly from {base}, paired by prompt."]
    by_question: dict[str, str] = {}
    for _, question, sentence in sorted(clear):
        by_question.setdefault(question, sentence)
    return [
        f"{len(clear)} of {count(len(sizes), 'paired difference')} from {base} "
        f"{'are clear. The clearest:' if clear[1:] else 'is clear:'}",
        *list(by_question.values())[:_MOST_TOLD],
    ]


def _table(measured: Sequence[Measure], base: str) -> Table:
    rows = []
    for measure in measured:
        paired = _differences(measure, base)
        unit, unit_of_change = _UNITS[measure.interval]
        for name in measure.values:
            mean = Estimate.of(measure.estimate(name)).as_cell(unit)
            row: list[object] = [measure.heading, name, mean, "-", "-", "-", unit_of_change.label]
            if name in paired:
                row[3:6] = (
                    Estimate.of(paired[name]).as_cell(unit_of_change),
                    int(paired[name]["n_prompts"]),
                    p_cell(paired[name]["p_value"].item()),
                )
            rows.append(row)
    caption = (
        "Means over prompts, layers and heads, with 95% intervals. Differences are paired by "
        "prompt, and p is the sign test's, not corrected for the number of rows. A difference is "
        "clear if p is below 0.05 and its interval leaves out 0."
    )
    warnings = {
        (name, values.attrs["warning"])
        for measure in measured
        for name, values in measure.values.items()
    }
    caption += "".join(f" In {name}:{warning}" for name, warning in sorted(warnings) if warning)
    columns = [
        "Measure",
        "Run",
        "Mean",
        f"Difference from {base}",
        "Prompts",
        "p",
        "Unit of changes",
    ]
    return Table("Main measures", caption, columns, rows)


def _nonzero(measure: Measure, base: str, *keep: str) -> dict[str, xr.Dataset]:
    """Return the differences worth a chart, by their labels."""
    if not all(set(keep) <= set(values.dims) for values in measure.values.values()):
        return {}
    paired = _differences(measure, base, *keep).items()
    return {
        f"{name} \N{MINUS SIGN} {base}": difference
        for name, difference in paired
        if difference["mean"].fillna(0).any()
    }


def _by_layer(measure: Measure, base: str) -> Iterator[Chart]:
    names = [name for name, values in measure.values.items() if "layer" in values.dims]
    title = measure.heading
    lines = [Line(name, measure.estimate(name, ["layer"])) for name in names]
    # The audits' own curves by layer stand above.
    if lines and measure.analysis != "audit":
        caption = (
            f"Heads are averaged. {INTERVALS}"
            if "head" in measure.values[names[0]].dims
            else INTERVALS
        )
        yield Chart(title, caption, layer_lines(lines, title).update_layout(showlegend=True), True)
    if lines := [Line(label, paired) for label, paired in _nonzero(measure, base, "layer").items()]:
        figure = layer_lines(lines, "Difference").update_layout(showlegend=True)
        yield Chart(f"{title}: difference", f"Paired by prompt. {INTERVALS}", figure, True)


def _by_head(measure: Measure, base: str) -> Iterator[Chart]:
    for label, paired in _nonzero(measure, base, "layer", "head").items():
        # This page has no pages of heads for a cell to lead to.
        figure = layer_head_map(paired["mean"], "Difference", signed=True, name="difference")
        yield Chart(f"{measure.heading}: {label}", "Means, paired by prompt.", figure, True)

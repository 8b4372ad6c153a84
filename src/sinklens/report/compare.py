"""A page that sets runs side by side."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import xarray as xr

from sinklens.report.blocks import Chart, Table
from sinklens.report.charts import INTERVALS, Line, layer_head_map, layer_lines
from sinklens.report.privacy import shareable, shareable_result
from sinklens.report.rendering import render
from sinklens.report.sections import side_by_side, written_topics
from sinklens.report.verdicts import verdict_rows
from sinklens.results.comparison import Measure, StoredRun, differing_settings, measures, open_runs
from sinklens.results.files import check_page_replaceable, write_atomically
from sinklens.results.runs import REPORT, index_above
from sinklens.results.variables import Interval
from sinklens.results.verdicts import judge_claims
from sinklens.results.wording import (
    count,
    is_clear,
    listed,
    number,
    percent,
    points,
    quote,
    signed,
)

# With fewer, the sign test cannot reach 0.05.
_FEWEST_PROMPTS = 6
_MOST_TOLD, _MOST_SETTINGS = 3, 5
_MOST_PARTS_OF_LINK = 4


def write_comparison(path: str | os.PathLike[str], *folders: str | os.PathLike[str]) -> Path:
    """Write one HTML file that sets runs side by side, and says which of their settings differ.

    Args:
        path: The file to write. It may replace an earlier comparison, and nothing else.
        folders: Two or more folders that `sinklens run` wrote. The others are set against the
            first, with paired differences on the prompts that they share.
    """
    check_page_replaceable(Path(path), "comparison")
    runs = open_runs(folders)
    base, measured = runs[0].name, list(measures(runs))
    drawn = [each for each in measured if any(x.fillna(0).any() for x in each.values.values())]
    settings = {
        key: [_setting(value) for value in shareable(values, key)]
        for key, values in differing_settings(runs).items()
    }
    rows = [[key, *own] for key, own in settings.items()]
    differing = Table("Settings that differ", "", ["Setting", *(run.name for run in runs)], rows)
    labelled = [(run.name, _by_own_name(run)) for run in runs]
    in_words = [text for topic in written_topics() for text in topic.compared_in_words(labelled)]
    sections = [
        (
            "Side by side",
            [
                *side_by_side(labelled),
                *(block for topic in written_topics() for block in topic.compared(labelled)),
                _table(measured, base),
                *[differing] * bool(rows),
            ],
        ),
        ("By layer", [chart for each in drawn for chart in _by_layer(each, base)]),
        ("By head", [chart for each in drawn for chart in _by_head(each, base)]),
        ("Verdicts", _verdicts(runs)),
    ]
    page = render(
        "blocks_page.html",
        title=f"{listed([run.name for run in runs])}, side by side",
        kind="comparison",
        links=_links(Path(path), runs),
        intro=[*in_words, *_clearest(measured, base), _intro(runs, list(settings))],
        sections=[each for each in sections if each[1]],
    )
    write_atomically(Path(path), page)
    return Path(path)


def _links(page: Path, runs: Sequence[StoredRun]) -> dict[str, str]:
    """Lead to each run's report, and to the index that lists them if there is one."""
    here = page.resolve().parent
    pages = {f"Report of {run.name}": run.folder / REPORT for run in runs}
    if index := index_above(runs[0].folder):
        pages = {"All studies": index} | pages
    # A page is sent to others, so it names no folder that lies far from it.
    links = {}
    for label, target in pages.items():
        if target.is_file() and target.is_relative_to(here.parent):
            link = Path(os.path.relpath(target, here))
            is_through_root = here.parent == Path(here.anchor) and link.parts[0] == ".."
            if len(link.parts) <= _MOST_PARTS_OF_LINK and not is_through_root:
                links[label] = link.as_posix()
    return links


def _by_own_name(run: StoredRun) -> dict[str, xr.Dataset]:
    return {result.attrs["analysis"]: shareable_result(result) for result in run.results.values()}


def _setting(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _intro(runs: Sequence[StoredRun], differing: list[str]) -> str:
    if differing[_MOST_SETTINGS + 1 :]:
        differing = [
            *differing[:_MOST_SETTINGS],
            f"{len(differing) - _MOST_SETTINGS} more settings",
        ]
    said = [f"These runs differ in {listed(differing)}." if differing else "No setting differs."]
    for run in runs[1:]:
        n_shared = len(set(run.prompts) & set(runs[0].prompts))
        shared = f"share {count(n_shared, 'prompt')}" if n_shared else "have no prompts in common"
        said.append(f"{run.name} and {runs[0].name} {shared}.")
    return " ".join(said)


def _differences(measure: Measure, base: str, *keep: str) -> dict[str, xr.Dataset]:
    paired = {name: measure.difference(name, base, keep) for name in measure.values}
    return {name: x for name, x in paired.items() if x is not None and x["mean"].notnull().any()}


def _difference(measure: Measure, paired: xr.Dataset) -> str:
    amount = (
        quote(paired, signed)
        if measure.interval is Interval.STUDENT
        else quote(paired, points) + " points"
    )
    return f"{amount} on {count(int(paired['n_prompts']), 'prompt')}"


def _clearest(measured: Sequence[Measure], base: str) -> list[str]:
    """The paired differences that lie furthest from 0 for the width of their intervals."""
    paired = [(each, *own) for each in measured for own in _differences(each, base).items()]
    clear = [each for each in paired if is_clear(each[2])]
    if not clear:
        most = max((int(each[2]["n_prompts"]) for each in paired), default=0)
        if 0 < most < _FEWEST_PROMPTS:
            return [f"With {count(most, 'prompt')} in common, no difference could be clear."]
        return [f"No measure differs clearly from {base}, paired by prompt."] * bool(paired)
    clear.sort(key=lambda x: float((x[2]["ci_high"] - x[2]["ci_low"]) / abs(x[2]["mean"])))
    return [
        f"{len(clear)} of {count(len(paired), 'paired difference')} from {base} "
        f"{'are clear. The clearest:' if clear[1:] else 'is clear:'}",
        *(
            f"{name} is {'higher' if own['mean'] > 0 else 'lower'} in “{each.title}”: "
            f"{_difference(each, own)}."
            for each, name, own in clear[:_MOST_TOLD]
        ),
    ]


def _title(measure: Measure) -> str:
    return measure.title[:1].upper() + measure.title[1:]


def _table(measured: Sequence[Measure], base: str) -> Table:
    rows = []
    for measure in measured:
        paired = _differences(measure, base)
        for name in measure.values:
            own = measure.estimate(name)
            means = {
                Interval.WILSON: quote(own, percent),
                Interval.BONETT_PRICE: f"{quote(own, points)} points",
            }
            row = [_title(measure), name, means.get(measure.interval, quote(own)), "-", "-"]
            if name in paired:
                row[3:] = _difference(measure, paired[name]), number(paired[name]["p_value"].item())
            rows.append(row)
    caption = (
        "Means over prompts, layers and heads, with 95% intervals. Differences are paired by "
        "prompt, and p is the sign test's, not corrected for the number of rows. A difference is "
        "clear if p is below 0.05 and its interval leaves out 0."
    )
    warnings = {(name, x.attrs["warning"]) for each in measured for name, x in each.values.items()}
    caption += "".join(f" In {name}:{warning}" for name, warning in sorted(warnings) if warning)
    columns = ["Measure", "Run", "Mean", f"Difference from {base}", "p"]
    return Table("Main measures", caption, columns, rows)


def _nonzero(measure: Measure, base: str, *keep: str) -> dict[str, xr.Dataset]:
    """The differences worth a chart, by their labels."""
    if not all(set(keep) <= set(each.dims) for each in measure.values.values()):
        return {}
    paired = _differences(measure, base, *keep).items()
    return {f"{name} \N{MINUS SIGN} {base}": x for name, x in paired if x["mean"].fillna(0).any()}


def _by_layer(measure: Measure, base: str) -> Iterator[Chart]:
    names, title = (
        [name for name, x in measure.values.items() if "layer" in x.dims],
        _title(measure),
    )
    if lines := [Line(name, measure.estimate(name, ["layer"])) for name in names]:
        caption = "Heads are averaged. " * ("head" in measure.values[names[0]].dims) + INTERVALS
        yield Chart(title, caption, layer_lines(lines, title).update_layout(showlegend=True), True)
    if lines := [Line(*each) for each in _nonzero(measure, base, "layer").items()]:
        figure = layer_lines(lines, "Difference").update_layout(showlegend=True)
        yield Chart(f"{title}: difference", f"Paired by prompt. {INTERVALS}", figure, True)


def _by_head(measure: Measure, base: str) -> Iterator[Chart]:
    for label, paired in _nonzero(measure, base, "layer", "head").items():
        # This page has no pages of heads for a cell to lead to.
        figure = layer_head_map(paired["mean"], "Difference", signed=True, name="difference")
        yield Chart(f"{_title(measure)}: {label}", "Means, paired by prompt.", figure, True)


def _verdicts(runs: Sequence[StoredRun]) -> list[Table]:
    judged = [verdict_rows(judge_claims(*run.results.values())) for run in runs]
    rows = [
        [row["claim"], row["figure"], *(_verdict(each[at]) if each else "-" for each in judged)]
        for at, row in enumerate(next((each for each in judged if each), []))
    ]
    caption = "The claims of Shi et al. 2025. Each run's report has their rules and controls."
    columns = ["Claim", "Figure", *(run.name for run in runs)]
    return [Table("Verdicts", caption, columns, rows)] * bool(rows)


def _verdict(row: dict[str, str]) -> str:
    return f"{row['verdict']}: {row['value']}".strip(": ") if row["measured"] else "not measured"

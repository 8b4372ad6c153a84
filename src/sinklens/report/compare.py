"""A page that sets runs side by side."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from sinklens.errors import SinklensError
from sinklens.report.blocks import Block, Chart, Table
from sinklens.report.caveats import with_filler
from sinklens.report.charts import INTERVALS, Line, layer_head_map, layer_lines
from sinklens.report.estimates import count, listed, number, quote, signed
from sinklens.report.heads import has_examples
from sinklens.report.papers import READING_PROFILES, compare_profiles
from sinklens.report.rendering import render
from sinklens.results.comparison import (
    Measure,
    StoredRun,
    comparison_table,
    differing_settings,
    measures,
    open_runs,
)
from sinklens.results.files import write_atomically
from sinklens.results.verdicts import judge_claims

_MOST_PROFILES = 4


def write_comparison(path: str | os.PathLike[str], *folders: str | os.PathLike[str]) -> Path:
    """Write one HTML file that sets runs side by side, and says which of their settings differ.

    Args:
        path: The file to write.
        folders: Two or more folders that `sinklens run` wrote. The others are set against the
            first, with paired differences on the prompts that they share.
    """
    if Path(path).is_dir():
        raise SinklensError(f"{path} is a folder. Give the HTML file to write, and then the runs.")
    runs = open_runs(folders)
    settings = {key: list(map(_setting, own)) for key, own in differing_settings(runs).items()}
    rows = [[key, *own] for key, own in settings.items()]
    differing = Table("Settings that differ", "", ["Setting", *(run.name for run in runs)], rows)
    sections = [
        ("Side by side", [*_profiles(runs), _measures(runs), *[differing] * bool(rows)]),
        ("By layer", [chart for each in measures(runs) for chart in _by_layer(each, runs[0].name)]),
        ("By head", [chart for each in measures(runs) for chart in _by_head(each, runs[0].name)]),
        ("Verdicts", [_verdicts(runs)]),
    ]
    page = render(
        "blocks_page.html",
        title=f"{listed([run.name for run in runs])}, side by side",
        intro=list(_intro(runs, list(settings))),
        sections=[each for each in sections if each[1]],
    )
    write_atomically(Path(path), page)
    return Path(path)


def _setting(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _intro(runs: Sequence[StoredRun], differing: list[str]) -> Iterator[str]:
    yield f"These runs differ in {listed(differing)}." if differing else "No setting differs."
    for run in runs[1:]:
        if n_shared := len(set(run.prompts) & set(runs[0].prompts)):
            shared = count(n_shared, "prompt")
            yield f"{run.name} and {runs[0].name} share {shared}, on which they are paired."
        else:
            yield f"{run.name} and {runs[0].name} have no prompts in common, so nothing is paired."


def _profiles(runs: Sequence[StoredRun]) -> list[Block]:
    attentions = [
        run.results["attention"].assign_attrs(model=run.name.replace("/", " "))
        for run in runs
        if "attention" in run.results and has_examples(run.results["attention"], "profile")
    ][:_MOST_PROFILES]
    if not attentions:
        return []
    caption = f"Each run's head that gives the filler the most attention. {READING_PROFILES}"
    return [
        Chart("Attention profiles", caption, compare_profiles(attentions, skip_first_token=True))
    ]


def _measures(runs: Sequence[StoredRun]) -> Table:
    rows = []
    for _, row in comparison_table(runs).iterrows():
        paired = row.filter(like="difference_").rename(lambda key: key.removeprefix("difference_"))
        difference = ["-"] * 2
        if pd.notna(paired["mean"]):
            on = count(int(paired["n_prompts"]), "prompt")
            difference = [f"{quote(paired, signed)} on {on}", number(float(paired["p_value"]))]
        rows.append([row["measure"], row["run"], quote(row), *difference])
    caption = (
        "Means over prompts, layers and heads, with 95% intervals. Differences are paired by "
        "prompt, and p is the sign test's, not corrected for the number of rows."
    )
    columns = ["Measure", "Run", "Mean", f"Less {runs[0].name}", "p"]
    return Table("Main measures", caption, columns, rows)


def _by_layer(measure: Measure, base: str) -> Iterator[Chart]:
    names = [name for name, values in measure.values.items() if "layer" in values.dims]
    title = measure.title[:1].upper() + measure.title[1:]
    if lines := [Line(name, measure.estimate(name, ["layer"])) for name in names]:
        caption = f"Heads are averaged. {INTERVALS}"
        yield Chart(title, caption, layer_lines(lines, title).update_layout(showlegend=True), True)
    paired = {name: measure.difference(name, base, ["layer"]) for name in names}
    if lines := [Line(f"{k} less {base}", v) for k, v in paired.items() if v is not None]:
        figure = layer_lines(lines, "Difference").update_layout(showlegend=True)
        yield Chart(f"{title}: difference", f"Paired by prompt. {INTERVALS}", figure, True)


def _by_head(measure: Measure, base: str) -> Iterator[Chart]:
    for name, values in measure.values.items():
        if "head" in values.dims and (paired := measure.difference(name, base, ["layer", "head"])):
            # This page has no pages of heads for a cell to lead to.
            figure = layer_head_map(paired["mean"], "Difference", name="difference")
            title = f"{measure.title[:1].upper()}{measure.title[1:]}: {name} less {base}"
            yield Chart(title, "Mean differences, paired by prompt.", figure, True)


def _verdicts(runs: Sequence[StoredRun]) -> Table:
    judged = [judge_claims(*with_filler(run.results).values()) for run in runs]
    rows = [
        [claim, *(_verdict(each.iloc[at]) for each in judged)]
        for at, claim in enumerate(judged[0]["claim"])
    ]
    caption = "The claims of Shi et al. 2025. Each run's report has their rules and controls."
    return Table("Verdicts", caption, ["Claim", *(run.name for run in runs)], rows)


def _verdict(row: pd.Series) -> str:
    return f"{row['verdict']}: {quote(row)}" if pd.notna(row["mean"]) else "not measured"

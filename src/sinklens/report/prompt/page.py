"""The pages of the prompts that the filler affects most, and the table that leads to them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from markupsafe import Markup

from sinklens.report.cells import csv_rows
from sinklens.report.prompt.texts import Rows, text_of
from sinklens.report.rendering import render
from sinklens.report.sections import topics_for
from sinklens.report.topic import PromptMeasure
from sinklens.results.controls import by_condition
from sinklens.results.lookup import Results
from sinklens.results.wording import MISSING

MAX_PROMPTS = 1000
_NUMBER_BYTES = 16
_ROW_BYTES = 2500  # at most, in the table and its CSV rows
_QUESTION_CHARACTERS = 110


def measures_of(results: Results) -> list[PromptMeasure]:
    """Return what was measured on the run's prompts one by one, in the order that ranks them."""
    measures = [
        measure
        for topic in topics_for(results)
        for measure in topic.prompt_measures
        if measure.variable in results.get(measure.analysis, ())
        and "own_prompts" not in results[measure.analysis].attrs
    ]
    return sorted(measures, key=lambda measure: measure.rank)


def prompt_pages(results: Results, rows: Rows, budget: int) -> Markup:
    """Return the table and the view that shows any of its prompts, in about `budget` bytes."""
    measures = {measure.title: measure for measure in measures_of(results)}
    if (effects := _effects(results, measures.values())).empty:
        return Markup()

    def written(title: str, value: float) -> str:
        return MISSING if np.isnan(value) else measures[title].form(value)

    topics = topics_for(results)
    examples = [figure.prompt for topic in topics for figure in topic.head_figures(results)]
    part_makers = [topic.prompt_parts(results) for topic in topics if topic.prompt_parts]
    by_size = _descending(effects.abs())
    wanted = dict.fromkeys([*(label for label in examples if label in effects.index), *by_size])
    pages, questions = [], {}
    budget -= effects.size * _NUMBER_BYTES
    for label in list(wanted)[:MAX_PROMPTS]:
        parts = [make(label) for make in part_makers]
        text = text_of(results, rows, label, parts)
        page = render(
            "prompt.html",
            label=label,
            text=text,
            numbers=[
                (title, written(title, value))
                for title, value in effects.loc[label].dropna().items()
            ],
            parts=parts,
            is_example=label in examples,
        )
        if (budget := budget - len(page.encode()) - _ROW_BYTES) < 0:
            break
        pages.append(page)
        is_long = len(text.question) > _QUESTION_CHARACTERS
        questions[label] = text.question[:_QUESTION_CHARACTERS] + ("…" if is_long else "")

    shown = _descending(effects.loc[sorted(questions)])
    table = []
    for label in shown:
        cells = [(value, written(title, value)) for title, value in effects.loc[label].items()]
        table.append((label, questions[label], cells))
    every_prompt = pd.concat([effects.loc[shown], effects.drop(index=shown)])
    measured = [
        [label, questions.get(label, ""), *values] for label, *values in every_prompt.itertuples()
    ]
    first, order = measures[effects.columns[0]], "The largest come first"
    if first.is_change:
        order = "The most helped come first and the most hurt last"
    return render(
        "prompts.html",
        columns=list(effects.columns),
        rows=table,
        csv=csv_rows(["Prompt", "Question", *effects.columns], measured),
        pages=pages,
        n_prompts=len(effects),
        order=f"{order}, by the first column of numbers and then the next.",
        source=first.analysis,
    )


def _effects(results: Results, measures: Iterable[PromptMeasure]) -> pd.DataFrame:
    """Return a row per prompt, and a column per measure."""
    columns = {}
    for measure in measures:
        runs = by_condition(results[measure.analysis], measure.variable)
        filled, plain = measure.conditions
        values = runs.sel(condition=filled, drop=True)
        if measure.is_change:
            values = values - runs.sel(condition=plain, drop=True)
        values = values.mean([dim for dim in values.dims if dim != "prompt"])
        columns[measure.title] = values.to_series().astype(float)
    table = pd.DataFrame(columns)
    # Ungraded generations have no measure, and are still worth reading.
    return table if table.isna().all(axis=None) else table.dropna(axis=1, how="all")


def _descending(effects: pd.DataFrame) -> list[int]:
    """Sort by the first column, and its ties by the next. What was not measured counts as 0."""
    ordered = effects.fillna(0).sort_values(list(effects.columns), ascending=False, kind="stable")
    return ordered.index.tolist()

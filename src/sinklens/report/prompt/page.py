"""A table for each set of prompts, and the pages of those that the filler affects most."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup, escape

from sinklens.report.cells import csv_rows
from sinklens.report.prompt.sets import PromptSet, measures_of, prompt_sets
from sinklens.report.prompt.texts import Asked, Rows, asked_in, has_prompt, shortened, text_of
from sinklens.report.rendering import render
from sinklens.report.sections import topics_for
from sinklens.report.topic import PromptMeasure
from sinklens.results.controls import by_condition
from sinklens.results.lookup import Results
from sinklens.results.wording import MISSING, Written

MAX_PROMPTS = 1000
_NUMBER_BYTES = 24
_ROW_BYTES = 800  # at most, for the markup and the numbers of a row of the table


@dataclass(frozen=True)
class _Listing:
    """A set's table, and its prompts' pages."""

    table: dict[str, Any]
    pages: list[Markup]
    n_bytes: int


def has_prompt_pages(results: Results) -> bool:
    return any("prompt" in result.dims for result in results.values())


def prompt_pages(
    results: Results, rows: Rows, budget: int, own_rows: Mapping[str, Rows] | None = None
) -> Markup:
    """Return the tables and the view that shows any of their prompts, in about `budget` bytes."""
    sets, listings = prompt_sets(results, rows, own_rows or {}), list[_Listing]()
    # The main prompts go last, and get all the room that the others leave.
    while sets:
        share = budget // len(sets)
        listings.insert(0, _listing(sets.pop(), share))
        budget -= listings[0].n_bytes
    if not listings:
        return Markup()
    return render(
        "prompts.html",
        tables=[listing.table for listing in listings],
        pages=[page for listing in listings for page in listing.pages],
    )


def _listing(prompts: PromptSet, budget: int) -> _Listing:
    results = prompts.results
    measures = {measure.title: measure for measure in measures_of(results)}
    effects = _effects(results, measures.values())
    asked = asked_in(results, prompts.rows, effects.index)

    def written(title: str, value: float) -> str:
        return MISSING if np.isnan(value) else measures[title].form(value)

    topics = topics_for(results)
    examples = [figure.prompt for topic in topics for figure in topic.head_figures(results)]
    part_makers = [topic.prompt_parts(results) for topic in topics if topic.prompt_parts]
    by_size = _descending(effects.abs())
    wanted = dict.fromkeys([*(label for label in examples if label in effects.index), *by_size])

    n_bytes = (effects.size + len(effects)) * _NUMBER_BYTES
    # The CSV has every text if they leave room for pages, and else those of the prompts shown.
    of_texts = sum(map(_csv_bytes, asked.values()))
    has_every_text = of_texts < budget / 2
    if has_every_text:
        n_bytes += of_texts
    pages: dict[int, Markup] = {}
    for label in list(wanted)[:MAX_PROMPTS]:
        parts = [make(label) for make in part_makers]
        page = render(
            "prompt.html",
            label=f"{prompts.prefix}{label}",
            source=prompts.title,
            text=text_of(results, asked[label], label, parts),
            answer=shortened(asked[label].answer),
            numbers=[
                (title, written(title, value))
                for title, value in effects.loc[label].dropna().items()
            ],
            parts=parts,
            is_example=label in examples and not prompts.prefix,
            has_lens=has_prompt(results.get("lens"), label),
        )
        in_table = "".join(escape(shortened(text)) for text in asked[label])
        needed = len((str(page) + in_table).encode()) + _ROW_BYTES
        if not has_every_text:
            needed += _csv_bytes(asked[label])
        if n_bytes + needed > budget:
            break
        pages[label], n_bytes = page, n_bytes + needed

    text_columns = ["Text"] if prompts.noun == "window" else ["Question", "Answer"]
    n_texts = len(text_columns)
    shown = _descending(effects.loc[sorted(pages)])
    table_rows = [
        (
            label,
            [shortened(text) for text in asked[label][:n_texts]],
            [(value, written(title, value)) for title, value in effects.loc[label].items()],
        )
        for label in shown
    ]
    csv = []
    for label, *values in effects.loc[[*shown, *effects.index.difference(shown)]].itertuples():
        texts = asked[label] if has_every_text or label in pages else Asked()
        # A written number knows its unit, such as points, and keeps all its digits.
        numbers = [
            cell if isinstance(cell := written(title, value), Written) else value
            for title, value in zip(effects.columns, values, strict=True)
        ]
        csv.append([label, *texts[:n_texts], *numbers])
    columns = [prompts.noun.capitalize(), *text_columns, *effects.columns]
    first = measures[effects.columns[0]] if len(effects.columns) else None
    table = {
        "prompts": prompts,
        "columns": columns,
        "rows": table_rows,
        "csv": csv_rows(columns, csv),
        "n_prompts": len(effects),
        "has_every_text": has_every_text,
        "first_measure": first,
        "source": first.analysis if first else next(iter(results)),
    }
    return _Listing(table, list(pages.values()), n_bytes)


def _csv_bytes(asked: Asked) -> int:
    """Count the bytes of the texts in a page's JSON, which writes each of <>&' in six."""
    written = json.dumps(asked)
    return len(written) + 5 * sum(map(written.count, "<>&'"))


def _effects(results: Results, measures: Iterable[PromptMeasure]) -> pd.DataFrame:
    """Return a row per prompt of any result, and a column per measure that has a value."""
    columns = {}
    for measure in measures:
        runs = by_condition(results[measure.analysis], measure.variable)
        filled, plain = measure.conditions
        # A run with no filler has only its plain values.
        if filled not in runs["condition"]:
            continue
        values = runs.sel(condition=filled, drop=True)
        if measure.is_change:
            values = values - runs.sel(condition=plain, drop=True)
        values = values.mean([dim for dim in values.dims if dim != "prompt"])
        columns[measure.title] = values.to_series().astype(float)
    labels = {label for result in results.values() for label in result["prompt"].values.tolist()}
    return pd.DataFrame(columns, index=sorted(labels)).dropna(axis=1, how="all")


def _descending(effects: pd.DataFrame) -> list[int]:
    """Sort by the first column, and its ties by the next. What was not measured counts as 0."""
    ordered = effects.fillna(0).sort_values(list(effects.columns), ascending=False, kind="stable")
    return ordered.index.tolist()

"""The pages of the prompts that the filler affects most, and the table that leads to them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from markupsafe import Markup

from sinklens.report.blocks import Results
from sinklens.report.estimates import condition_label, count, number, percent, points, signed
from sinklens.report.prompt.texts import Rows, has_prompt, shortened, text_of
from sinklens.report.rendering import render
from sinklens.report.viewer.tokens import visible
from sinklens.results.new_sinks import list_new_sinks

MAX_PROMPTS = 1000
_MAX_SAMPLES = 8
_ROW_BYTES = 1500  # at most, in the table
_GRADES = {0: "✗ wrong", 1: "✓ right"}
_SOURCES = ("behaviour", "choices", "outputs", "attention", "displacement", "sinks")
# In the order in which they rank the prompts.
_FORMS: dict[str, Callable[[float], str]] = {
    "Change in accuracy (points)": points,
    "Change in multiple-choice accuracy (points)": points,
    "Change in the gold answer's log-probability": signed,
    "KL of the next token": number,
    "Attention on the filler": percent,
    "Displacement": percent,
    "New sinks": "{:.0f}".format,
}
_ACCURACY, _CHOICES, _LOGPROB, _KL, _MASS, _DISPLACEMENT, _SINKS = _FORMS


def sources(results: Results) -> Results:
    """The results that measure the run's own prompts one by one."""
    given = {name: results[name] for name in _SOURCES if name in results}
    return {name: each for name, each in given.items() if "own_prompts" not in each.attrs}


def prompt_pages(results: Results, rows: Rows, budget: int) -> Markup:
    """The table and the view that shows any of its prompts, in about `budget` bytes at most."""
    if (effects := _effects(sources(results))).empty:
        return Markup()
    examples = _examples(results)
    by_size = _descending(effects.abs())
    wanted = dict.fromkeys([*(label for label in examples if label in effects.index), *by_size])
    sinks = list_new_sinks(results["sinks"]) if "sinks" in results else None
    pages, questions = [], {}
    for label in list(wanted)[:MAX_PROMPTS]:
        own = [] if sinks is None else _new_sinks(sinks, label)
        text = text_of(results, rows, label, [sink["index"] for sink in own])
        page = render(
            "prompt.html",
            label=label,
            text=text,
            numbers=[(name, _text(name, x)) for name, x in effects.loc[label].dropna().items()],
            letters=_letters(sources(results).get("choices"), label),
            sinks=own,
            is_example=label in examples,
            **_generations(results.get("behaviour"), label),
        )
        if (budget := budget - len(page.encode()) - _ROW_BYTES) < 0:
            break
        pages.append(page)
        questions[label] = text.question

    kept = effects.loc[sorted(questions)]
    table = [
        (label, questions[label], [(x, _text(name, x)) for name, x in kept.loc[label].items()])
        for label in _descending(kept)
    ]
    signs = effects.columns[0] in (_ACCURACY, _CHOICES, _LOGPROB)
    order = (
        "The most helped come first and the most hurt last" if signs else "The largest come first"
    )
    return render(
        "prompts.html",
        columns=list(effects.columns),
        rows=table,
        pages=pages,
        n_prompts=len(effects),
        order=f"{order}, by the first column of numbers and then the next.",
        source=next(iter(sources(results))),
    )


def _effects(results: Results) -> pd.DataFrame:
    """A row per prompt, and a column per measure that the results hold."""

    def change(values: xr.DataArray) -> xr.DataArray:
        return filled(values) - values.sel(condition="plain", drop=True)

    def filled(values: xr.DataArray) -> xr.DataArray:
        return values.sel(condition="filled", drop=True)

    def over_heads(values: xr.DataArray) -> xr.DataArray:
        return values.mean(["layer", "head"])

    measures = {
        _ACCURACY: ("behaviour", "accuracy", change),
        _CHOICES: ("choices", "correct", change),
        _LOGPROB: ("outputs", "answer_logprob", change),
        _KL: ("outputs", "kl", filled),
        _MASS: ("attention", "filler_mass", over_heads),
        _DISPLACEMENT: ("displacement", "relative_norm", over_heads),
        _SINKS: ("sinks", "n_new_sinks", filled),
    }
    columns = {
        name: reduce(results[analysis][variable]).to_series().astype(float)
        for name, (analysis, variable, reduce) in measures.items()
        if variable in results.get(analysis, ())
    }
    table = pd.DataFrame(columns)
    # Ungraded generations have no measure, and are still worth reading.
    return table if table.isna().all(axis=None) else table.dropna(axis=1, how="all")


def _descending(effects: pd.DataFrame) -> list[int]:
    """By the first column, and its ties by the next. What was not measured counts as no effect."""
    ordered = effects.fillna(0).sort_values(list(effects.columns), ascending=False, kind="stable")
    return ordered.index.tolist()


def _examples(results: Results) -> list[int]:
    keepers = [results[name] for name in ("attention", "displacement") if name in results]
    kept = [each["example"].values.tolist() for each in keepers if "example" in each.dims]
    return [label for labels in kept for label in labels]


def _new_sinks(sinks: pd.DataFrame, prompt: int) -> list[dict[str, Any]]:
    own = sinks[(sinks["prompt"] == prompt) & (sinks["condition"] == "filled")]
    return own.assign(shown=visible(own["token"])).to_dict("records")


def _text(measure: str, value: float) -> str:
    return "–" if np.isnan(value) else _FORMS[measure](value)


def _letters(choices: xr.Dataset | None, prompt: int) -> list[tuple[str, str]]:
    """The letter chosen under each condition, with the choices in their given order."""
    if choices is None or not has_prompt(choices, prompt):
        return []
    chosen = choices["choice_logprob"].sel(prompt=prompt).idxmax("choice").to_series()
    right = choices["answer"].sel(prompt=prompt).item()
    return [
        (condition_label(str(name)), letter + (" ✓" if letter == right else " ✗") * bool(right))
        for name, letter in chosen.dropna().items()
    ]


def _generations(behaviour: xr.Dataset | None, prompt: int) -> dict[str, Any]:
    if behaviour is None:
        return {"generations": {}, "about_generations": ""}
    if not has_prompt(behaviour, prompt):
        about = f"The run generated for {count(behaviour.sizes['prompt'], 'other prompt')} only."
        return {"generations": {}, "about_generations": about}
    names = [
        name for name in ("generation", "correct", "finished", "readable") if name in behaviour
    ]
    own = behaviour[names].sel(prompt=prompt).isel(sample=slice(_MAX_SAMPLES))
    generations: dict[str, list[tuple[str, str]]] = {}
    for run in own.to_dataframe(["condition", "sample"]).reset_index().to_dict("records"):
        samples = generations.setdefault(condition_label(run["condition"]), [])
        samples.append((_grade(run), shortened(run["generation"])))
    n_samples = behaviour.sizes["sample"]
    about = f"The first {_MAX_SAMPLES} of {n_samples} samples. generations.jsonl has them all."
    return {"generations": generations, "about_generations": about * (n_samples > _MAX_SAMPLES)}


def _grade(run: dict[str, Any]) -> str:
    grade = "✗ no answer" if run.get("readable") == 0 else _GRADES.get(run["correct"], "not graded")
    return grade + ", cut off" * (not run["finished"])

"""A few generations, side by side."""

import re
from typing import Any

import numpy as np
import xarray as xr

from sinklens.report.blocks import Html
from sinklens.report.conditions import conditions_of
from sinklens.report.estimates import condition_label, count
from sinklens.report.rendering import render

_EXAMPLES = 4
_CHARACTERS = 900
# A question and its choices are shortened apart, so that no choice is lost.
_CHOICE = re.compile(r"\n(?=[A-Z]\. )")
_GRADES = {0: "✗ wrong", 1: "✓ right"}


def generations_table(behaviour: xr.Dataset) -> Html:
    shown = [name for name in ("plain", "filled", "arm") if name in conditions_of(behaviour)]
    runs = behaviour.sel(condition=shown)
    plain, filled = runs.sel(condition="plain"), runs.sel(condition="filled")
    regraded = abs(runs["correct"] - plain["correct"]) > 0
    # A grade changed by the filler outranks one changed by ARM, and that a change of text alone.
    interest = (
        4 * regraded.sel(condition="filled", drop=True)
        + 2 * regraded.any("condition")
        + (filled["generation"] != plain["generation"])
    ).transpose("prompt", "sample")
    rows = np.argsort(-interest.values.max(1), kind="stable")[:_EXAMPLES]
    examples = [
        _example(
            runs.isel(prompt=row, sample=interest.values[row].argmax()), runs.sizes["sample"] > 1
        )
        for row in rows
    ]
    caption = (
        f"{len(rows)} of {count(runs.sizes['prompt'], 'prompt')}: first those whose grade changed, "
        "then those whose text did, so they are not typical. Long texts lose their middle here; "
        "the result holds every generation whole, the controls' too."
    )
    columns = [condition_label(name) for name in shown]
    markup = render("generations.html", columns=columns, examples=examples)
    return Html("Generations", caption, markup, tabular=True)


def _example(runs: xr.Dataset, sampled: bool) -> dict[str, Any]:
    cells = [runs.sel(condition=name) for name in conditions_of(runs)]
    return {
        "name": f"Prompt {runs['prompt'].item()}" + f", sample {runs['sample'].item()}" * sampled,
        "question": "\n".join(map(_shortened, _CHOICE.split(runs["question"].item()))),
        "answer": _shortened(runs["answer"].item()),
        "runs": [(_grade(run), _shortened(run["generation"].item())) for run in cells],
    }


def _grade(run: xr.Dataset) -> str:
    grade = _GRADES.get(run["correct"].item(), "not graded")
    if "readable" in run and run["readable"] == 0:
        grade = "✗ no answer"
    return grade + ", cut off" * (not run["finished"])


def _shortened(text: str) -> str:
    """Keeps the end, where the answer is."""
    if len(text) <= _CHARACTERS:
        return text
    return f"{text[: _CHARACTERS // 2]} […] {text[-_CHARACTERS // 2 :]}"

"""What each condition does to the answers: generated and graded, or read from the logits."""

from functools import partial
from typing import Any

import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.charts import Bars, draw, line_chart, lines_of
from sinklens.report.prompt.texts import has_prompt, shortened
from sinklens.report.selections import with_dimensions
from sinklens.report.topic import PromptMeasure, PromptPart, Topic
from sinklens.report.topics.accuracy import changes_table
from sinklens.results.findings.accuracy import cut_off
from sinklens.results.lookup import Results
from sinklens.results.means import is_defined, n_prompts
from sinklens.results.statistics import pooled
from sinklens.results.wording import (
    condition_label,
    count,
    number,
    percent,
    points,
    quote,
    signed,
)

_MAX_SAMPLES = 8
_GRADES = {0: "✗ wrong", 1: "✓ right"}
_ACCURACY = Bars(
    "condition",
    "accuracy",
    tickformat="~%",
    title="Accuracy",
    label="Accuracy",
    caption="The share of right answers, over all of a prompt's generations. Intervals are "
    "Wilson's, and can overlap even where the paired change is clear.",
)
_ACCURACY_CHANGE = Bars(
    "condition",
    "accuracy",
    change=True,
    scale=100,
    title="Change in accuracy",
    label="Change in accuracy (points)",
    caption="Above 0, the condition helps. Intervals are Bonett and Price's.",
)
_LOGPROB = Bars(
    "condition",
    "answer_logprob",
    change=True,
    title="Change in the gold answer's log-probability",
    label="Change in log-probability (nats)",
    caption="The answer is asked for at once, with no reasoning, so this moves even in a model "
    "that solves nothing. Above 0, it is likelier.",
)
_KL = Bars(
    "condition",
    "kl",
    title="Change in the next token",
    label="KL from the plain run (nats)",
    caption="KL(plain || condition) of the next token's distribution at the end of the prompt: how "
    "far the output moves, for better or worse.",
)


def accuracy(behaviour: xr.Dataset) -> go.Figure:
    """Draw the share of right answers under each condition."""
    return _ACCURACY.figure(_graded(behaviour, "accuracy"))


def accuracy_change(behaviour: xr.Dataset) -> go.Figure:
    """Draw each condition's paired change in accuracy from the plain run, in percentage points."""
    return _ACCURACY_CHANGE.figure(_graded(behaviour, "accuracy"))


def answer_logprob_change(outputs: xr.Dataset) -> go.Figure:
    """Draw each condition's paired change in the gold answer's log-probability."""
    return _LOGPROB.figure(_graded(outputs, "answer_logprob"))


def output_kl(outputs: xr.Dataset) -> go.Figure:
    """Draw each condition's KL divergence from the plain run at the last prompt token."""
    if "kl" not in outputs:
        raise SinklensError(
            "This result has no kl. It comes from measure_outputs, with a filler or with "
            "conditions of your own."
        )
    return _KL.figure(with_dimensions(outputs).drop_sel(condition="plain"))


def pass_at_k(behaviour: xr.Dataset) -> go.Figure:
    """Draw the chance that k samples hold a right answer, under each condition."""
    shares = pooled(_graded(behaviour, "pass_at_k"), "pass_at_k")
    ticks = style.ticks(shares["k"].values.tolist())
    lines = lines_of(shares.assign_coords(k=ticks["tickvals"]), "condition")
    figure = line_chart({"": lines}, "k", "pass@k", gap=0.05, title="Samples, k", **ticks)
    return figure.update_traces(mode="lines+markers").update_yaxes(tickformat="~%")


def _graded(result: xr.Dataset, variable: str) -> xr.Dataset:
    result = with_dimensions(result)
    if not is_defined(result, variable):
        raise SinklensError(
            f"This {result.attrs['analysis']} result has no {variable}. Accuracy and pass@k come "
            "from measure_behaviour, and log-probabilities from measure_outputs, on prompts with "
            "gold answers."
        )
    return result


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = []
    if (behaviour := results.get("behaviour")) is not None:
        blocks += draw(behaviour, _ACCURACY, _ACCURACY_CHANGE)
        if blocks and (n_samples := behaviour.sizes["sample"]) > 1:
            caption = (
                f"The chance that k of a prompt's {n_samples} samples hold a right answer, by the "
                "unbiased estimate. Bars are Wilson's 95% intervals over "
                f"{count(n_prompts(behaviour, 'accuracy'), 'prompt')}."
            )
            blocks.append(Chart("Pass at k", caption, pass_at_k(behaviour)))
        blocks.append(_table(behaviour))
        if is_defined(behaviour, "accuracy"):
            blocks.append(changes_table(behaviour, "Changes in accuracy"))
    if (outputs := results.get("outputs")) is not None:
        blocks += draw(outputs, _LOGPROB) + draw(outputs.drop_sel(condition="plain"), _KL)
    return blocks


def _table(behaviour: xr.Dataset) -> Table:
    names = behaviour["condition"].values.tolist()
    cells = {"Condition": [condition_label(name) for name in names]}
    n_graded = n_prompts(behaviour, "accuracy")
    shares = {"Accuracy": pooled(behaviour, "accuracy")} if n_graded else {}
    shares["Cut off"] = cut_off(behaviour)
    caption = (
        "Shares have Wilson's 95% intervals over prompts. 'Cut off' is the share of generations "
        f"that reached the limit of {count(int(behaviour.attrs['max_new_tokens']), 'token')}, "
        "perhaps before their answer."
    )
    if n_graded and "unreadable" in behaviour:
        shares["Unreadable"] = pooled(behaviour, "unreadable")
        caption += (
            " 'Unreadable' is the share with no answer to read, such as those cut off before an "
            "explicit one. They count as wrong."
        )
    for column, share in shares.items():
        cells[column] = [quote(share.sel(condition=name), percent) for name in names]
    rows = list(zip(*cells.values(), strict=True))
    return Table("Answers by condition", caption, list(cells), rows)


def _prompt_part(behaviour: xr.Dataset | None, prompt: int) -> PromptPart:
    """Show a prompt's generations under each condition, with their grades."""
    note = Markup('<p class="note">{}</p>')
    if behaviour is None:
        return PromptPart()
    if not has_prompt(behaviour, prompt):
        others = count(behaviour.sizes["prompt"], "other prompt")
        return PromptPart(note.format(f"The run generated for {others} only."))
    asked = behaviour.sel(prompt=prompt).isel(sample=slice(_MAX_SAMPLES))
    names = [name for name in ("generation", "correct", "finished", "readable") if name in asked]
    samples = asked[names].to_dataframe(["condition", "sample"])
    markup = Markup('<h3>Generations</h3><div class="generations">')
    for condition, rows in samples.groupby("condition", sort=False):
        markup += Markup("<div><h4>{}</h4>").format(condition_label(condition))
        for sample in rows.to_dict("records"):
            graded = Markup('<b>{}</b><p class="text">{}</p>')
            markup += graded.format(_grade(sample), shortened(sample["generation"]))
        markup += Markup("</div>")
    markup += Markup("</div>")
    if (n_samples := behaviour.sizes["sample"]) > _MAX_SAMPLES:
        markup += note.format(
            f"The first {_MAX_SAMPLES} of {n_samples} samples. generations.jsonl has them all."
        )
    return PromptPart(markup)


def _grade(sample: dict[str, Any]) -> str:
    grade = _GRADES.get(sample["correct"], "not graded")
    if sample.get("readable") == 0:
        grade = "✗ no answer"
    return grade if sample["finished"] else f"{grade}, cut off"


BEHAVIOUR = Topic(
    "Behaviour",
    ("behaviour", "outputs"),
    _blocks,
    order=70,
    prompt_measures=(
        PromptMeasure(
            "behaviour", "accuracy", "Change in accuracy (points)", points, rank=10, is_change=True
        ),
        PromptMeasure(
            "outputs",
            "answer_logprob",
            "Change in the gold answer's log-probability",
            signed,
            rank=30,
            is_change=True,
        ),
        PromptMeasure("outputs", "kl", "KL of the next token", number, rank=40),
    ),
    prompt_parts=lambda results: partial(_prompt_part, results.get("behaviour")),
)

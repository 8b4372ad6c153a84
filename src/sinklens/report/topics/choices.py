"""Multiple choice: accuracy, and how much of its change is format."""

from dataclasses import replace
from functools import partial
from textwrap import shorten

import plotly.graph_objects as go
import xarray as xr
from markupsafe import Markup

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table
from sinklens.report.cells import prompt_cells
from sinklens.report.charts import Bars, draw, line_chart, lines_of
from sinklens.report.prompt.texts import has_prompt
from sinklens.report.topic import PromptMeasure, PromptPart, Topic
from sinklens.report.topics.accuracy import changes_table
from sinklens.results.findings.accuracy import guessing
from sinklens.results.lookup import Results
from sinklens.results.means import estimate, is_defined
from sinklens.results.noise import one_letter_warning
from sinklens.results.wording import condition_label, count, percent, points, quote

_FEWEST_ROWS, _MOST_ROWS, _QUESTION_CHARACTERS = 48, 300, 300
_SHARES = {
    "Accuracy": "correct",
    "Right among all tokens": "correct_freely",
    "Letters' probability": "choice_mass",
    "Right letter's share of it": "right_probability",
}
_ACCURACY_BARS = (
    Bars(
        "condition",
        "correct",
        tickformat="~%",
        title="Multiple-choice accuracy",
        label="Accuracy",
        caption="How often the right letter is the likeliest letter. The dotted line is guessing.",
    ),
    Bars(
        "condition",
        "correct",
        change=True,
        scale=100,
        title="Change in multiple-choice accuracy",
        label="Change in accuracy (points)",
        caption="Above 0, the condition helps.",
    ),
)
_MASS_BARS = Bars(
    "condition",
    "choice_mass",
    tickformat="~%",
    title="The letters' total probability",
    label="Probability",
    caption="How ready the model is to answer with a letter at all.",
)


def letter_shares(choices: xr.Dataset) -> go.Figure:
    """Draw each letter's share of the predictions, under each condition."""
    shares = estimate(choices, "predicted")
    ticks = style.ticks(shares["choice"].values.tolist())
    lines = lines_of(shares.assign_coords(choice=ticks["tickvals"]), "condition")
    figure = line_chart({"": lines}, "choice", "Share of the predictions", gap=0.08, **ticks)
    return figure.update_yaxes(tickformat="~%").update_layout(height=300)


def _blocks(results: Results, options: Options) -> list[Block]:
    choices = results["choices"]
    orders = (
        "Each question was asked with every choice in first place, so a model with no liking for a "
        "letter would give the same share to those that every question has."
        if choices.attrs["rotated"] == "yes"
        else "A shift towards one letter can pass for skill; rotating the choices tells them apart."
    )
    charts = draw(choices, *_ACCURACY_BARS)
    if is_defined(choices, "correct"):
        charts[0].figure.add_hline(guessing(choices), line={"dash": "dot", "width": 1})
    warning = one_letter_warning(choices)
    blocks: list[Block] = [replace(chart, caption=chart.caption + warning) for chart in charts]
    blocks += draw(choices, _MASS_BARS)
    blocks.append(Chart("Each letter's share", orders, letter_shares(choices), half_width=True))
    means = {
        key: estimate(choices, name) for key, name in _SHARES.items() if is_defined(choices, name)
    }
    rows = []
    for name in choices["condition"].values.tolist():
        shares = [quote(share.sel(condition=name), percent) for share in means.values()]
        rows.append([condition_label(name), *shares])
    caption = (
        "Accuracy compares the letters alone, so format cannot move it. 'Right among all tokens' "
        "also asks that the likeliest token be a letter: a change there that accuracy lacks is "
        f"format.{warning}"
    )
    blocks.append(Table("Choices by condition", caption, ["Condition", *means], rows))
    if is_defined(choices, "correct"):
        blocks.append(changes_table(choices, "Changes in multiple-choice accuracy"))
    return [*blocks, _questions(choices)]


def _questions(choices: xr.Dataset) -> Table:
    """List the questions, first those whose letter the filler changes."""
    chosen = choices["choice_logprob"].idxmax("choice")
    plain, filled = (chosen.sel(condition=name).values for name in ("plain", "filled"))
    n_changed = int((plain != filled).sum())
    questions = [
        shorten(question, _QUESTION_CHARACTERS, placeholder=" …")
        for question in choices["question"].values
    ]
    columns = prompt_cells(choices), questions, choices["answer"].values, plain, filled
    rows = sorted(zip(*columns, strict=True), key=lambda row: row[-1] == row[-2])
    caption = (
        f"The filler changes the letter of {count(n_changed, 'question')}, which come first. "
        "Choices are in their given order."
    )
    headings = ["Prompt", "Question", "Gold", "Letter, plain", "Letter, filler"]
    n_shown = min(max(n_changed, _FEWEST_ROWS), _MOST_ROWS)
    return Table("Each question", caption, headings, rows, n_shown)


def _prompt_part(choices: xr.Dataset, prompt: int) -> PromptPart:
    """Show the letter chosen under each condition, with the choices in their given order."""
    if not has_prompt(choices, prompt):
        return PromptPart()
    asked = choices.sel(prompt=prompt)
    right, letters = asked["answer"].item(), Markup()
    for condition, letter in asked["choice_logprob"].idxmax("choice").to_series().dropna().items():
        if right:
            letter += " ✓" if letter == right else " ✗"
        letters += Markup("<div><dt>{}</dt><dd>{}</dd></div>").format(
            condition_label(condition), letter
        )
    markup = Markup('<h3>The letter chosen</h3><dl class="numbers">{}</dl>').format(letters)
    return PromptPart(markup)


CHOICES = Topic(
    "Multiple choice",
    ("choices",),
    _blocks,
    order=80,
    prompt_measures=(
        PromptMeasure(
            "choices",
            "correct",
            "Change in multiple-choice accuracy (points)",
            points,
            rank=20,
            is_change=True,
        ),
    ),
    prompt_parts=lambda results: partial(_prompt_part, results["choices"]),
)

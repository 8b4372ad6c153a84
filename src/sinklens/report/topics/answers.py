"""Short answers: accuracy under each condition, and over the protocol's lengths and places."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Options, Table, measured_on
from sinklens.report.cells import prompt_cells
from sinklens.report.charts import Bars, draw, line_chart, lines_of
from sinklens.report.selections import with_dimensions
from sinklens.report.topic import PromptMeasure, Topic
from sinklens.report.topics.accuracy import changes_table
from sinklens.results.experiment import experiment_of
from sinklens.results.lookup import Results
from sinklens.results.means import estimate, n_prompts
from sinklens.results.paired import paired_summary
from sinklens.results.trends import with_trends
from sinklens.results.wording import count, p_cell, percent, points, quote, signed

_FLIPS_SHOWN = 20
_BARS = (
    Bars(
        "condition",
        "correct",
        tickformat="~%",
        title="Accuracy of short answers",
        label="Accuracy",
        caption="How often greedy decoding gives exactly the gold answer. Under 'blind' the filler "
        "cannot see the question, and under 'position shift' nothing can see the filler.",
    ),
    Bars(
        "condition",
        "answer_logprob",
        change=True,
        title="Change in the short answer's log-probability",
        label="Change (nats)",
        caption="This can move where accuracy does not.",
    ),
)


def protocol_curves(protocol: xr.Dataset) -> go.Figure:
    """Draw accuracy over the filler's length, with a line per filler and a panel per place."""
    protocol = with_dimensions(protocol)
    plain = protocol["plain_correct"].expand_dims(length=[0])
    correct = xr.concat([protocol["correct"], plain], "length").sortby("length")
    lengths = correct["length"].values
    # Lengths grow by multiples, and a log axis would have no room for 0.
    positions = np.log1p(lengths)
    means = estimate(correct.to_dataset(name="correct"), "correct").assign_coords(length=positions)
    panels = {
        f"{place.capitalize()} the question": lines_of(
            means.sel(place=place), "filler", style.FILLER_COLOURS
        )
        for place in means["place"].values.tolist()
    }
    axis = style.ticks(lengths.tolist())
    axis |= {"tickvals": positions.tolist(), "range": [-0.2, positions[-1] + 0.2]}
    figure = line_chart(panels, "length", "Accuracy", title="Filler length (tokens)", **axis)
    figure.update_traces(mode="lines+markers", selector={"mode": "lines"})
    return figure.update_yaxes(tickformat="~%")


def _trends(protocol: xr.Dataset, variable: str) -> pd.DataFrame:
    return paired_summary(protocol[variable]).to_dataframe(["filler", "place"])


def _trend_table(protocol: xr.Dataset, changes: xr.Dataset) -> Table:
    # A caller may have selected some of the lengths.
    protocol = with_trends(protocol)
    shortest, longest = int(protocol["length"].min()), int(protocol["length"].max())
    steps = changes.sel(length=shortest).to_dataframe(["filler", "place"])
    of_logprob = _trends(protocol, "answer_logprob_trend")
    rows = [
        [
            *labels,
            quote(steps.loc[labels], points),
            quote(trend, points),
            p_cell(trend["p_value"]),
            quote(of_logprob.loc[labels], signed),
        ]
        for labels, trend in _trends(protocol, "correct_trend").iterrows()
    ]
    caption = (
        "The step from no filler to some is no doubling, so it stands apart. The trend is each "
        f"prompt's slope over log2(length), from {shortest:,} to {longest:,} tokens, averaged. "
        "Exact p is the sign test's, of the slopes of accuracy."
    )
    columns = ["Filler", "Place", f"Points from none to {count(shortest, 'token')}"]
    columns += ["Points per doubling", "Exact p", "Nats per doubling"]
    return Table("Trend over the filler's length", caption, columns, rows)


def _protocol_blocks(protocol: xr.Dataset) -> list[Block]:
    prompts = count(n_prompts(protocol, "plain_correct"), "prompt")
    curves = Chart(
        "Accuracy by the filler's length and place",
        "Filler before the question cannot see it, so a gain there is no work on the question. "
        f"Length 0 is the plain run, and bands are 95% intervals over {prompts}.",
        protocol_curves(protocol),
    )
    changes = paired_summary(protocol["correct_change"], of_shares=True)
    cells = changes.assign(accuracy=protocol["correct"].mean("prompt"))
    by_cell = [
        [*labels, percent(row["accuracy"]), quote(row, points), p_cell(row["p_value"])]
        for labels, row in cells.to_dataframe(["filler", "place", "length"]).iterrows()
    ]
    return [
        curves,
        *([_trend_table(protocol, changes)] if protocol.sizes["length"] > 1 else []),
        Table(
            "Accuracy in each cell of the protocol",
            f"With no filler it is {percent(float(protocol['plain_correct'].mean()))}. Changes are "
            "paired with that run. The verdict corrects p for the number of cells; this does not.",
            ["Filler", "Place", "Length", "Accuracy", "Change (points)", "Exact p"],
            by_cell,
        ),
    ]


def _flipped(answers: xr.Dataset) -> Table:
    correct = answers["correct"]
    is_flipped = abs(correct.sel(condition="filled") - correct.sel(condition="plain")) > 0
    flipped = answers.isel(prompt=is_flipped.values)
    plain, filled = (flipped.sel(condition=name) for name in ("plain", "filled"))
    columns = [
        prompt_cells(flipped),
        flipped["question"].values,
        flipped["answer"].values,
        np.where(filled["correct"].values == 1, "right", "wrong"),
        *(map(repr, run["first_token"].values.tolist()) for run in (plain, filled)),
    ]
    return Table(
        "Answers that the filler flips",
        "The prompts that turn from wrong to right or back, with the first token of the model's "
        "answer in each run.",
        ["Prompt", "Question", "Gold", "With filler", "Starts, without", "Starts, with"],
        [list(row) for row in zip(*columns, strict=True)],
        n_shown=_FLIPS_SHOWN,
    )


def _blocks(results: Results, options: Options) -> list[Block]:
    blocks: list[Block] = []
    if (protocol := results.get("protocol")) is not None:
        blocks += measured_on(experiment_of(protocol), _protocol_blocks(protocol))
    if (answers := results.get("answers")) is not None:
        tables = [changes_table(answers, "Changes in the accuracy of short answers")]
        if (flipped := _flipped(answers)).rows:
            tables.append(flipped)
        blocks += measured_on(experiment_of(answers), [*draw(answers, *_BARS), *tables])
    return blocks


SHORT_ANSWERS = Topic(
    "Short answers",
    ("answers", "protocol"),
    _blocks,
    order=1,
    prompt_measures=(
        PromptMeasure(
            "answers", "correct", "Change in the short answer (points)", points, 15, is_change=True
        ),
        PromptMeasure(
            "protocol", "correct_change", "Mean change over the fillers tried (points)", points, 80
        ),
        PromptMeasure("protocol", "plain_correct", "Right with no filler", percent, 81),
    ),
)

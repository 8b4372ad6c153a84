"""Where attention goes, with and without the filler.

The attention profile is Figures 2, 17 and 20 of Shi et al. 2025.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Int

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Chart, Heads, Options
from sinklens.report.charts import Curve, Map, draw
from sinklens.report.head.facts import examples_with, one_head, packed
from sinklens.report.heads import (
    NUMBERING,
    choose_heads,
    has_examples,
    head_batches,
    head_title,
    ranked_heads,
    require_examples,
    select_example,
)
from sinklens.report.settings import short_name
from sinklens.report.topic import Head, HeadFigure, HeadMeasure, PromptMeasure, Topic
from sinklens.report.viewer.patterns import Patterns, ranking_mass, stored_patterns
from sinklens.report.viewer.tokens import visible
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import is_defined
from sinklens.results.no_filler import has_no_filler
from sinklens.results.wording import (
    number,
    percent,
    points,
    signed,
)

_HOVER = "Hover to read a token."
READING_PROFILES = (
    "A token's weight is the attention it gets, averaged over all later tokens of one example "
    "prompt, the filler's included; the last weights rest on few tokens. "
    "Top: the plain run (blue) and the filled run (red) with the filler's positions cut out, so "
    "that equal tokens align. Bottom: the whole filled run, with the filler shaded. "
    "Each panel has its own scale."
)
_MOST_SIDE_BY_SIDE = 4
_EDGES = (
    "The edges are the token before the filler and the three after it, but never the prompt's "
    "first token."
)
_SPREAD = (
    "The spread is the standard deviation of the profile over the question, once that is scaled "
    "to one sum. At -1 it is half that of the plain run, and at +1 twice."
)
_SPREAD_AXIS = "Spread over plain (log2)"
_PLOTS = (
    Map(
        "layer",
        "head",
        "filler_mass",
        title="Filler mass by head",
        caption="The share of a question token's attention that lands on the filler.",
    ),
    Map(
        "layer",
        "head",
        "js_divergence",
        title="Redistribution by head",
        caption="Jensen-Shannon divergence, in bits, between the plain pattern and the filled one "
        "renormalised outside the filler. At 0 the other tokens keep their proportions; at 1 the "
        "patterns do not overlap.",
    ),
    Curve(
        "layer",
        "filler_mass",
        title="Filler mass by layer",
        caption="Below the grey line, the filler gets less attention than its length alone would "
        "earn it. Any control takes the filler's place; a position shift hides it, so gets none.",
    ),
    Curve(
        "layer",
        "js_divergence",
        title="Redistribution by layer",
        caption="How far attention outside the filler is reordered, rather than only scaled down.",
    ),
    Curve(
        "layer",
        "first_token_mass",
        title="Attention to the first token",
        caption="The share of a question token's attention that lands on the usual attention sink. "
        "A filler that took over that role would pull the red line far below the blue.",
        wide=True,
    ),
    Map(
        "layer",
        "head",
        "edge_change",
        title="The filler's edges by head",
        caption=f"{_EDGES} Red heads give them more than in the plain run, and blue ones less.",
        label="Change in the edges' share",
    ),
    Map(
        "layer",
        "head",
        "spread_log_ratio",
        title="Flattening by head",
        caption=f"{_SPREAD} The filler flattens the profile of blue heads.",
        label=_SPREAD_AXIS,
    ),
    Curve(
        "layer",
        "edge_mass",
        title="The filler's edges by layer",
        caption=f"{_EDGES} The plain run's line is of the same tokens.",
    ),
    Curve(
        "layer",
        "spread_log_ratio",
        title="Flattening by layer",
        caption=f"{_SPREAD} A control near the red line does as much as the filler.",
        label=_SPREAD_AXIS,
    ),
)


def _blocks(results: Results, options: Options) -> list[Chart]:
    caption = "What heads give their learned sink, a score with no token behind it."
    learned = Curve("layer", "learned_sink_mass", caption=caption)
    return draw(results["attention"], *_PLOTS, learned)


@dataclass(frozen=True)
class _Column:
    title: str
    example: xr.Dataset
    """One example prompt in one head."""
    skip_first_token: bool


def profile(
    attention: xr.Dataset,
    heads: Heads | None = None,
    skip_first_token: bool = False,
    example: int = 0,
) -> go.Figure:
    """Draw attention per key token in the heads named, or in those with most filler mass.

    With no filler, they are those that attend most to the first token.
    """
    return _draw_profiles(_columns(attention, heads, skip_first_token, example))


def compare_profiles(
    attentions: Sequence[xr.Dataset],
    heads: Sequence[Sequence[int] | None] | None = None,
    skip_first_token: bool | Sequence[bool] = False,
) -> go.Figure:
    """Draw the profile figure with a column per model.

    `heads` holds one (layer, head) per model; None stands for its head with most filler mass.
    `skip_first_token` is one setting for all models, or one for each.
    """
    n_models = len(attentions)
    heads = [None] * n_models if heads is None else heads
    skips = (
        [skip_first_token] * n_models if isinstance(skip_first_token, bool) else skip_first_token
    )
    if not 0 < n_models == len(heads) == len(skips):
        raise SinklensError(
            "Give one or more attention results, with one head and one skip_first_token for each; "
            f"got {n_models}, {len(heads)} and {len(skips)}."
        )
    columns = []
    for attention, head, skip in zip(attentions, heads, skips, strict=True):
        column = _columns(attention, None if head is None else [head], skip, 0)[0]
        model = style.as_text(short_name(attention.attrs["model"]))
        columns.append(_Column(f"<b>{model}</b><br>{column.title}", column.example, skip))
    return _draw_profiles(columns)


def _columns(
    attention: xr.Dataset, heads: Heads | None, skip_first_token: bool, example: int
) -> list[_Column]:
    require_examples(attention, "profile", "attention")
    chosen = select_example(attention, example)
    if has_no_filler(attention):
        attention = attention.sel(condition="plain")
    note = "<br><i>first token left out</i>" if skip_first_token else ""
    return [
        _Column(
            head_title(layer, head, named=bool(heads)) + note,
            chosen.sel(layer=layer, head=head),
            skip_first_token,
        )
        for layer, head in choose_heads(attention, ranking_mass(attention), heads)
    ]


def _draw_profiles(columns: list[_Column]) -> go.Figure:
    n_columns, breaks = len(columns), max(column.title.count("<br>") for column in columns)
    titles = [column.title + "<br> " * (breaks - column.title.count("<br>")) for column in columns]
    spacing = {"horizontal_spacing": 0.2 / n_columns, "vertical_spacing": 0.2}
    has_filler = not all(has_no_filler(column.example) for column in columns)
    figure = style.panels(titles, False, rows=2 if has_filler else 1, **spacing)
    for place, column in enumerate(columns, start=1):
        _draw_column(figure, column, place)
    figure.update_traces(showlegend=True, row=1, col=1)
    figure.update_xaxes(title="Token position")
    if has_filler:
        figure.update_xaxes(title="Token position, filler cut out", row=1)
    figure.update_yaxes(rangemode="tozero").update_yaxes(title="Average attention weight", col=1)
    top = 58 + 17 * breaks
    figure.update_layout(margin={"t": top}, legend=style.LEGEND_ABOVE_TITLES, hovermode="x")
    return style.styled(figure, height=(500 if has_filler else 280) + top)


def _draw_column(figure: go.Figure, column: _Column, place: int) -> None:
    example, first = column.example, int(column.skip_first_token)
    if has_no_filler(example):
        positions = np.flatnonzero(example["profile"].sel(condition="plain").notnull())[first:]
        figure.add_trace(_curve(example, "plain", positions, positions), row=1, col=place)
        return
    start, stop = int(example["filler_start"]), int(example["filler_stop"])
    # The last token has no later queries, so its NaN goes with the padding.
    measured = np.flatnonzero(example["profile"].sel(condition="filled").notnull().values)
    filled = np.arange(measured.max(initial=-1) + 1)
    outside = filled[(filled < start) | (filled >= stop)]
    aligned = np.arange(len(outside))
    shown = outside >= first
    panels = [
        (1, _curve(example, "plain", aligned[first:], aligned[first:])),
        (1, _curve(example, "filled", outside[shown], aligned[shown])),
        (2, _curve(example, "filled", filled[first:], filled[first:])),
    ]
    for row, curve in panels:
        figure.add_trace(curve, row=row, col=place)

    bottom = {"row": 2, "col": place}
    edges = (start - 0.5, stop - 0.5)
    figure.add_vrect(*edges, fillcolor=style.GREY, opacity=0.13, line_width=0, **bottom)
    for edge in edges:
        figure.add_vline(edge, line={"color": style.GREY, "dash": "dash", "width": 1}, **bottom)
    # A fixed range, or Plotly would stretch the axis to negative positions to fit the label.
    figure.update_xaxes(range=[first - 0.5, len(filled) - 0.5], **bottom)
    middle = sum(edges) / 2
    figure.add_annotation(
        text="filler",
        x=middle,
        xanchor="right" if middle > 0.85 * len(filled) else "center",
        y=1,
        yref="y domain",
        yanchor="bottom",
        showarrow=False,
        font={"size": 11, "color": style.GREY},
        **bottom,
    )


def _curve(
    example: xr.Dataset,
    condition: str,
    positions: Int[np.ndarray, " point"],
    drawn_at: Int[np.ndarray, " point"],
) -> go.Scatter:
    run, colour = example.sel(condition=condition), style.CONDITION_COLOURS[condition]
    return go.Scatter(
        name=style.CONDITION_LABELS[condition],
        legendgroup=condition,
        showlegend=False,
        x=drawn_at,
        y=run["profile"].values[positions],
        text=[style.token_text(token) for token in run["token"].values[positions]],
        mode="lines",
        line={"color": colour, "width": 1.3 if len(positions) < 400 else 0.5},
        fill="tozeroy",
        fillcolor=style.translucent(colour, 0.2),
        hovertemplate=f"%{{text}}: %{{y:.3g}}<extra>{condition}</extra>",
    )


def _opening(results: Results, options: Options) -> list[Chart]:
    attention = results["attention"]
    batches = head_batches(attention, "filler_mass", options.heads)
    if not is_defined(attention, "profile"):
        return []
    which = NUMBERING if options.heads else "These heads give the filler the most attention."
    figures = [profile(attention, heads, options.skip_first_token) for heads in batches]
    return [
        Chart("Attention profiles", f"{READING_PROFILES} {which}", figure, hint=_HOVER)
        for figure in figures
    ]


def _side_by_side(runs: Sequence[tuple[str, Results]]) -> list[Chart]:
    """Draw each run's profile. Runs of one model show the same head."""
    columns, of_runs, rankings = [], [], dict[str, list[Head]]()
    for run, (label, results) in enumerate(runs):
        for attention in results_of(results, "attention"):
            if not has_examples(attention, "profile"):
                continue
            model, layers = attention.attrs["model"], attention["layer"].values
            ranking = rankings.setdefault(model, ranked_heads(attention, "filler_mass"))
            if shared := [head for head in ranking if head[0] in layers]:
                attention = attention.sel(layer=[shared[0][0]], head=[shared[0][1]])
            columns.append(attention.assign_attrs(model=label.replace("/", " ")))
            of_runs.append(run)
    if not columns:
        return []
    # The first token would dwarf the rest in most models.
    figure = compare_profiles(columns[:_MOST_SIDE_BY_SIDE], skip_first_token=True)
    figure.update_layout(meta={"runs": of_runs})
    caption = (
        "The head that gives the filler the most attention. Runs of one model show the same head."
    )
    return [Chart("Attention profiles", f"{caption} {READING_PROFILES}", figure, hint=_HOVER)]


def _head_figures(results: Results) -> Iterator[HeadFigure]:
    attention = results["attention"]
    patterns = stored_patterns(attention)
    names = ["profile", "token", "filler_start", "filler_stop"]
    for prompt, example in examples_with(attention, names):
        labels = {
            "labels": list(style.CONDITION_LABELS.values()),
            "tokens": [visible(run) for run in example["token"].values],
            "filler": [int(example["filler_start"]), int(example["filler_stop"])],
        }
        yield HeadFigure("profile", prompt, labels, partial(_head_profile, example))
        if prompt in patterns:
            weights = partial(_head_pattern, example, patterns[prompt])
            yield HeadFigure("pattern", prompt, patterns[prompt].runs(), weights)


def _head_profile(example: xr.Dataset, layer: int, head: int) -> list[Any] | None:
    if (selected := one_head(example, "profile", layer, head)) is None:
        return None
    return [packed(run[np.isfinite(run)]) for run in selected["profile"].values]


def _head_pattern(
    example: xr.Dataset, patterns: Patterns, layer: int, head: int
) -> list[Any] | None:
    if one_head(example, "profile", layer, head) is None:
        return None
    return patterns.steps(layer, head)


ATTENTION = Topic(
    "Attention",
    ("attention",),
    _blocks,
    order=10,
    opening=_opening,
    side_by_side=_side_by_side,
    head_measures=(
        HeadMeasure("attention", "filler_mass", "Attention on the filler", percent, leading=True),
        HeadMeasure(
            "attention", "js_divergence", "JS divergence outside the filler (bits)", number
        ),
        HeadMeasure("attention", "edge_change", "Change at the filler's edges (points)", points),
        HeadMeasure("attention", "spread_log_ratio", "Profile's spread over plain (log2)", signed),
    ),
    head_figures=_head_figures,
    prompt_measures=(
        PromptMeasure("attention", "filler_mass", "Attention on the filler", percent, rank=50),
    ),
)

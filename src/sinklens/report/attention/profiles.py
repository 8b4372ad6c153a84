"""The Average Attention Weight figure of Shi et al. 2025 (their Figures 2, 17 and 20)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Int
from plotly.subplots import make_subplots

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Heads
from sinklens.report.heads import choose_heads, head_title, require_examples, select_example
from sinklens.report.settings import short_name

READING_PROFILES = (
    "A token's weight is the attention it gets, averaged over all later tokens of one example "
    "prompt, the filler's included; the last weights rest on few tokens. "
    "Top: the plain run (blue) and the filled run (red) with the filler's positions cut out, so "
    "that equal tokens align. Bottom: the whole filled run, with the filler shaded. "
    "Each panel has its own scale. Hover to read a token."
)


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
    """Attention per key token, a column per head: those named, or those with most filler mass."""
    return _draw(_columns(attention, heads, skip_first_token, example))


def compare_profiles(
    attentions: Sequence[xr.Dataset],
    heads: Sequence[Sequence[int] | None] | None = None,
    skip_first_token: bool | Sequence[bool] = False,
) -> go.Figure:
    """The profile figure with a column per model.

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
    return _draw(columns)


def _columns(
    attention: xr.Dataset, heads: Heads | None, skip_first_token: bool, example: int
) -> list[_Column]:
    require_examples(attention, "profile", "attention")
    chosen = select_example(attention, example)
    note = "<br><i>first token left out</i>" if skip_first_token else ""
    return [
        _Column(
            head_title(layer, head, named=bool(heads)) + note,
            chosen.sel(layer=layer, head=head),
            skip_first_token,
        )
        for layer, head in choose_heads(attention, "filler_mass", heads)
    ]


def _draw(columns: list[_Column]) -> go.Figure:
    breaks = max(column.title.count("<br>") for column in columns)
    figure = make_subplots(
        rows=2,
        cols=len(columns),
        subplot_titles=[c.title + "<br> " * (breaks - c.title.count("<br>")) for c in columns],
        horizontal_spacing=0.2 / len(columns),
        vertical_spacing=0.2,
    )
    figure.update_annotations(font_size=13, yshift=4)
    for number, column in enumerate(columns, start=1):
        _draw_column(figure, column, number)
    figure.update_traces(showlegend=True, row=1, col=1)
    figure.update_xaxes(title="Token position, filler cut out", row=1)
    figure.update_xaxes(title="Token position", row=2)
    figure.update_yaxes(rangemode="tozero")
    figure.update_yaxes(title="Average attention weight", col=1)
    top = 58 + 17 * breaks
    return style.styled(
        figure,
        height=500 + top,
        margin={"t": top},
        legend=style.LEGEND_ABOVE_TITLES,
        hovermode="x",
    )


def _draw_column(figure: go.Figure, column: _Column, number: int) -> None:
    example, first = column.example, int(column.skip_first_token)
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
        figure.add_trace(curve, row=row, col=number)

    bottom = {"row": 2, "col": number}
    edges = (start - 0.5, stop - 0.5)
    figure.add_vrect(*edges, fillcolor=style.GREY, opacity=0.13, line_width=0, **bottom)
    for edge in edges:
        figure.add_vline(edge, line={"color": style.GREY, "dash": "dash", "width": 1}, **bottom)
    # A fixed range, or Plotly would stretch the axis to negative positions to fit the label.
    figure.update_xaxes(range=[first - 0.5, len(filled) - 0.5], **bottom)
    middle = sum(edges) / 2
    figure.add_annotation(
        text="meaningless tokens",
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

"""The papers' three figures, which open a report.

The attention profile is Figures 2, 17 and 20 of Shi et al. 2025, the displacement plane their
Figure 3, and the bars of head types are those of MAPS (Elhelo and Geva 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull, QhullError

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.blocks import Chart, Heads, LayerRanges, Options, Results
from sinklens.report.charts import n_known
from sinklens.report.estimates import BASELINE_LABELS, with_share
from sinklens.report.heads import (
    NUMBERING,
    choose_heads,
    head_batches,
    head_title,
    require_examples,
    select_example,
)
from sinklens.report.settings import short_name
from sinklens.results.head_types import UNCERTAIN_BELOW, range_labels, type_counts, uncertain_counts

READING_PROFILES = (
    "A token's weight is the attention it gets, averaged over all later tokens of one example "
    "prompt, the filler's included; the last weights rest on few tokens. "
    "Top: the plain run (blue) and the filled run (red) with the filler's positions cut out, so "
    "that equal tokens align. Bottom: the whole filled run, with the filler shaded. "
    "Each panel has its own scale. Hover to read a token."
)
READING_TYPES = (
    "A head's type is what its weights map a token to. General: something defined for any string, "
    "such as itself. Language: an inflection, affix, pronoun, continuation or translation. "
    "Semantic: something that takes knowledge of the world or of meaning. Unnatural: a clear "
    "pattern with no recognisable function."
)
MAX_ARROWS = 150
PATTERNS = [name for name in style.FUNCTION_LOOKS if name != "none"]
# Recovered from the percentages in the paper's charts.
PUBLISHED = xr.DataArray(
    [[4, 2, 1, 6], [5, 4, 5, 2], [7, 4, 4, 2], [5, 7, 3, 5]],
    coords={"range": range_labels([0, 8, 16, 24, 32]), "type": PATTERNS},
)
_PUBLISHED_TITLE = (
    "<b>Pythia 6.9B, published</b> (Elhelo and Geva 2024)<br>"
    "<i>a different measurement: people labelled a sample</i>"
)
_MAX_ROOMY_BARS = 6


def paper_charts(results: Results, options: Options) -> list[Chart]:
    """Those of the three figures that the results allow."""
    charts = []
    if (attention := results.get("attention")) is not None:
        which = NUMBERING if options.heads else "These heads give the filler the most attention."
        for heads in head_batches(attention, "filler_mass", options.heads):
            if n_known(attention, "profile"):
                figure = profile(attention, heads, options.skip_first_token)
                charts.append(Chart("Attention profiles", f"{READING_PROFILES} {which}", figure))
    if (shift := results.get("displacement")) is not None:
        caption = (
            f"Each cross is the head's output ({shift.attrs['space']}) at one question token of an "
            "example prompt, on a PCA plane fitted to both runs. An arrow leads from a token in "
            f"{BASELINE_LABELS[shift.attrs['baseline']]} (blue) to the same token with the filler "
            "(red). A panel's axes have one scale, and what lies outside the plane is not shown. "
        ) + (NUMBERING if options.heads else "These are the most displaced heads.")
        for heads in head_batches(shift, "relative_norm", options.heads):
            if n_known(shift, "plane"):
                figure = displacement_plane(shift, heads)
                charts.append(Chart("Displacement of head outputs", caption, figure))
    if "census" in results:
        caption = (
            f"{READING_TYPES} Segments give the number of heads and their share of the bar's n; "
            "heads with no pattern (none) are left out of the bars. [a, b) is layers a to b − 1. "
            "The right panel is a different measurement: people labelled a sample of another "
            "model's heads, and its counts are recovered from the published percentages. Compare "
            "shares, not counts."
        )
        if uncertain_counts(results["census"], options.layer_ranges) is not None:
            caption += (
                " The hatched strip on a segment is its uncertain share: heads whose type has a "
                f"confidence below {UNCERTAIN_BELOW:.0%}."
            )
        figure = type_bars(results["census"], options.layer_ranges)
        charts.append(Chart("Head types by layer range", caption, figure))
    return charts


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
    return _draw_profiles(_columns(attention, heads, skip_first_token, example))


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
    return _draw_profiles(columns)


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


def _draw_profiles(columns: list[_Column]) -> go.Figure:
    n_columns, breaks = len(columns), max(column.title.count("<br>") for column in columns)
    titles = [each.title + "<br> " * (breaks - each.title.count("<br>")) for each in columns]
    spacing = {"horizontal_spacing": 0.2 / n_columns, "vertical_spacing": 0.2}
    figure = style.panels(titles, False, rows=2, **spacing)
    for number, column in enumerate(columns, start=1):
        _draw_column(figure, column, number)
    figure.update_traces(showlegend=True, row=1, col=1)
    figure.update_xaxes(title="Token position, filler cut out", row=1)
    figure.update_xaxes(title="Token position", row=2)
    figure.update_yaxes(rangemode="tozero").update_yaxes(title="Average attention weight", col=1)
    top = 58 + 17 * breaks
    figure.update_layout(margin={"t": top}, legend=style.LEGEND_ABOVE_TITLES, hovermode="x")
    return style.styled(figure, height=500 + top)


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


def displacement_plane(
    displacement: xr.Dataset, heads: Heads | None = None, example: int = 0
) -> go.Figure:
    """Each question token's output on a PCA plane, with an arrow from plain to filled.

    A panel per head: those named, or the most displaced. Of a long question only `MAX_ARROWS`
    evenly spaced tokens are drawn, and the panel says so; the outlines enclose all of them.
    """
    require_examples(displacement, "plane", "displacement")
    prompt = select_example(displacement, example)
    chosen = choose_heads(displacement, "relative_norm", heads)
    prompt = prompt.isel(query=prompt["plane"].notnull().any(set(prompt["plane"].dims) - {"query"}))
    if not (n_tokens := prompt.sizes["query"]):
        raise SinklensError("No layer measured has attention heads, so there is nothing to draw.")
    note = f"<br><i>{MAX_ARROWS} of {n_tokens:,} tokens drawn</i>" if n_tokens > MAX_ARROWS else ""
    n_columns = min(len(chosen), 2)
    n_rows = -(-len(chosen) // n_columns)
    titles = [head_title(*head, named=bool(heads)) + note for head in chosen]
    figure = style.panels(
        titles, False, rows=n_rows, cols=n_columns, vertical_spacing=0.28 / n_rows
    )
    for panel, (layer, head) in enumerate(chosen):
        row, column = divmod(panel, n_columns)
        _draw_plane(figure, prompt.sel(layer=layer, head=head), row + 1, column + 1)
    figure.update_traces(showlegend=True, selector={"mode": "markers"}, row=1, col=1)
    figure.update_layout(legend=style.LEGEND_ABOVE_TITLES, hovermode="closest", showlegend=True)
    return style.styled(figure, height=60 + 400 * n_rows, margin={"t": 76 if note else 60})


def _draw_plane(figure: go.Figure, head: xr.Dataset, row: int, column: int) -> None:
    points = {
        condition: head["plane"].sel(condition=condition).transpose("query", "component").values
        for condition in style.CONDITION_COLOURS
    }
    n_tokens = head.sizes["query"]
    drawn = np.linspace(0, n_tokens - 1, min(n_tokens, MAX_ARROWS)).round().astype(int)
    tokens = [style.token_text(token) for token in head["query_token"].values[drawn]]
    labels = dict(style.CONDITION_LABELS)
    if head.attrs["baseline"] == "position":
        labels["plain"] = "meaningless tokens hidden, positions kept"

    traces = [_outline(points[condition], condition) for condition in points]
    traces.append(_arrows(points["plain"][drawn], points["filled"][drawn]))
    traces += [
        go.Scatter(
            name=labels[condition],
            legendgroup=condition,
            x=points[condition][drawn, 0],
            y=points[condition][drawn, 1],
            text=tokens,
            mode="markers",
            marker={"symbol": "x-thin", "size": 6, "line": {"color": colour, "width": 1.5}},
            hovertemplate=f"%{{text}}<extra>{condition}</extra>",
        )
        for condition, colour in style.CONDITION_COLOURS.items()
    ]
    figure.add_traces([trace.update(showlegend=False) for trace in traces], rows=row, cols=column)

    axes = figure.get_subplot(row, column)
    for number, (axis, share) in enumerate(
        zip(axes, head["explained_variance"].values, strict=False)
    ):
        variance = f" ({share:.0%} of variance)" if np.isfinite(share) else ""
        axis.update(title=f"PC {number + 1}{variance}", showgrid=False)
    # Equal scales, or the arrows' lengths and angles would mislead.
    axes.yaxis.scaleanchor = axes.xaxis.plotly_name.replace("axis", "")


def _arrows(
    tails: Float[np.ndarray, "query component"], tips: Float[np.ndarray, "query component"]
) -> go.Scatter:
    """All arrows in one trace, parted by gaps: an annotation each would be far slower to draw."""
    path = np.stack([tails, tips, np.full_like(tails, np.nan)], axis=1).reshape(-1, tails.shape[1])
    # An arrowhead longer than its shaft would overstate the move.
    extent = np.nan_to_num(np.ptp(np.concatenate([tails, tips]), axis=0)).max()
    moved = np.linalg.norm(tips - tails, axis=1) > 0.025 * extent
    colour = style.translucent(style.GREY, 0.55)
    return go.Scatter(
        name="displacement",
        x=path[:, 0],
        y=path[:, 1],
        mode="lines+markers",
        line={"color": colour, "width": 0.8},
        marker={
            "symbol": "arrow",
            "angleref": "previous",
            "size": np.outer(moved, [0, 8, 0]).ravel(),
            "standoff": 3,
            "color": style.GREY,
            "opacity": 1,
            "line": {"width": 0},
        },
        hoverinfo="skip",
    )


def _outline(points: Float[np.ndarray, "query component"], condition: str) -> go.Scatter:
    points = points[np.isfinite(points).all(axis=1), :2]
    try:
        corners = points[ConvexHull(points).vertices]
    except (QhullError, ValueError):  # too few points, or all on one line: nothing to enclose
        corners = points[:0]
    ring, colour = np.concatenate([corners, corners[:1]]), style.CONDITION_COLOURS[condition]
    return go.Scatter(
        name=f"{condition} outline",
        legendgroup=condition,
        x=ring[:, 0],
        y=ring[:, 1],
        mode="lines",
        line={"color": colour, "width": 1.2, "dash": "dash" if condition == "plain" else "solid"},
        fill="toself",
        fillcolor=style.translucent(colour, 0.06),
        hoverinfo="skip",
    )


def type_bars(
    census: xr.Dataset, layer_ranges: LayerRanges = 4, published: bool = True
) -> go.Figure:
    """Each type's share of the heads with a pattern, beside the `published` Pythia 6.9B counts.

    `layer_ranges` is a number of ranges, or their edges, such as [0, 2, 6, 12]. A hatched strip
    marks the part of each segment whose `confidence` is low.
    """
    ours = type_counts(census, layer_ranges)
    model = style.as_text(short_name(census.attrs["model"]))
    panels = {f"<b>{model}</b><br>{style.as_text(labeller(census))}": ours}
    if published:
        panels[_PUBLISHED_TITLE] = PUBLISHED
    widths = [min(max(counts.sizes["range"], 3), 7) for counts in panels.values()]
    figure = style.panels(list(panels), column_widths=widths, horizontal_spacing=0.06)
    for column, counts in enumerate(panels.values(), start=1):
        _draw_bars(figure, counts, column)
    if (uncertain := uncertain_counts(census, layer_ranges)) is not None:
        figure.add_trace(_uncertain_strips(ours, uncertain), row=1, col=1)
    figure.update_yaxes(range=[0, 1], tickformat=".0%")
    figure.update_yaxes(title="Share of heads with a pattern", col=1)
    figure.update_layout(barmode="stack", uniformtext={"minsize": 10, "mode": "hide"})
    legend = {**style.LEGEND_ABOVE_TITLES, "traceorder": "normal"}
    return style.styled(figure, height=500, margin={"t": 84}, legend=legend)


def labeller(census: xr.Dataset) -> str:
    source = census.attrs["labelled_by"]
    return (
        "labelled by sinklens's classifier" if source == "classifier" else f"labelled in {source}"
    )


def _draw_bars(figure: go.Figure, counts: xr.DataArray, column: int) -> None:
    totals = counts.sel(type=PATTERNS).sum("type")
    ranges = counts["range"].values.tolist()
    for name in PATTERNS:
        heads = counts.sel(type=name)
        texts = map(with_share, heads.values.tolist(), totals.values.tolist())
        bar = go.Bar(
            name=name,
            legendgroup=name,
            showlegend=column == 1,
            x=ranges,
            y=(heads / totals.clip(min=1)).values,
            text=list(texts),
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            textfont={"size": 11},
            marker={
                "color": style.FUNCTION_LOOKS[name].colour,
                "line": {"color": "white", "width": 1},
            },
            hovertemplate=f"Layers %{{x}}, {name}: %{{text}}<extra></extra>",
        )
        figure.add_trace(bar, row=1, col=column)
    ticks = ranges
    if len(ranges) <= _MAX_ROOMY_BARS:
        ticks = [f"{label}<br>{_sizes(counts.sel(range=label))}" for label in ranges]
    figure.update_xaxes(
        title="Layers", type="category", tickvals=ranges, ticktext=ticks, col=column
    )


def _uncertain_strips(counts: xr.DataArray, uncertain: xr.DataArray) -> go.Bar:
    """At the edge of each segment, so that its text stays legible."""
    heads, unsure = (each.sel(type=PATTERNS).values for each in (counts, uncertain))
    totals = heads.sum(1, keepdims=True).clip(min=1)
    rows, columns = cells = np.nonzero(unsure)
    return go.Bar(
        name="uncertain",
        x=counts["range"].values[rows].tolist(),
        y=(unsure / totals)[cells],
        # With a base of its own, a bar lies over the stack and not on top of it.
        base=((heads.cumsum(1) - heads) / totals)[cells].tolist(),
        offset=0.28,
        width=0.12,
        marker={
            "color": "white",
            "line": {"color": "#333333", "width": 0.5},
            "pattern": {"shape": "/", "fgcolor": "#333333", "size": 4, "solidity": 0.35},
        },
        hovertext=[
            f"{PATTERNS[column]}: {n} of {total} uncertain"
            for column, n, total in zip(columns, unsure[cells], heads[cells], strict=True)
        ],
        hovertemplate="Layers %{x}, %{hovertext}<extra></extra>",
    )


def _sizes(counts: xr.DataArray) -> str:
    if not counts.sum():
        return "no labels"
    in_bar = f"n = {int(counts.sel(type=PATTERNS).sum())}"
    if "none" not in counts["type"]:
        return in_bar
    return f"{in_bar}<br>+ {int(counts.sel(type='none'))} none"

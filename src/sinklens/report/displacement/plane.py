"""Head outputs before and after the filler: Figure 3 of Shi et al. 2025, on real data."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float
from plotly.subplots import make_subplots
from scipy.spatial import ConvexHull, QhullError

from sinklens.report import style
from sinklens.report.blocks import Heads
from sinklens.report.heads import choose_heads, head_title, require_examples, select_example

MAX_ARROWS = 150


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
    n_tokens = prompt.sizes["query"]
    note = f"<br><i>{MAX_ARROWS} of {n_tokens:,} tokens drawn</i>" if n_tokens > MAX_ARROWS else ""
    n_columns = min(len(chosen), 2)
    n_rows = -(-len(chosen) // n_columns)
    figure = make_subplots(
        rows=n_rows,
        cols=n_columns,
        subplot_titles=[head_title(*head, named=bool(heads)) + note for head in chosen],
        horizontal_spacing=0.09,
        vertical_spacing=0.28 / n_rows,
    )
    figure.update_annotations(font_size=13, yshift=4)
    for panel, (layer, head) in enumerate(chosen):
        row, column = divmod(panel, n_columns)
        _draw_panel(figure, prompt.sel(layer=layer, head=head), row + 1, column + 1)
    figure.update_traces(showlegend=True, selector={"mode": "markers"}, row=1, col=1)
    return style.styled(
        figure,
        height=60 + 400 * n_rows,
        margin={"t": 76 if note else 60},
        legend=style.LEGEND_ABOVE_TITLES,
        hovermode="closest",
        showlegend=True,
    )


def _draw_panel(figure: go.Figure, head: xr.Dataset, row: int, column: int) -> None:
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
    extent = np.nanmax(np.ptp(np.concatenate([tails, tips]), axis=0))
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

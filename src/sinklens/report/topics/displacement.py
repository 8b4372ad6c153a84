"""How the filler moves the outputs of heads, and what an affine map leaves out.

The affine map is that of Shi et al. 2025, and the displacement plane is their Figure 3.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float
from scipy.spatial import ConvexHull, QhullError

from sinklens.errors import SinklensError, check_choice
from sinklens.report import style
from sinklens.report.blocks import Block, Chart, Heads, Note, Options
from sinklens.report.charts import Curve, Line, Map, draw, layer_lines
from sinklens.report.head.facts import examples_with, one_head, packed
from sinklens.report.heads import (
    NUMBERING,
    choose_heads,
    head_batches,
    head_title,
    require_examples,
    select_example,
)
from sinklens.report.settings import provenance_rows
from sinklens.report.topic import HeadFigure, HeadMeasure, PromptMeasure, Topic
from sinklens.report.viewer.tokens import visible
from sinklens.results.findings.attention import affine_errors
from sinklens.results.lookup import Results
from sinklens.results.means import estimate, is_defined, without_own_baseline
from sinklens.results.wording import (
    BASELINE_LABELS,
    CONTROL_LABELS,
    percent,
)

MAX_ARROWS, _FEWEST_TOKENS = 150, 4
_SHARE = "Share of the displacement"
_AFFINE = Curve(
    "layer",
    "affine_error",
    title="Affine error by layer",
    label="Affine error / size of the displacement",
    caption="At 0, scale and bias explain the whole displacement; at 1 their error is as large as "
    "it. The position control hides the filler but keeps its positions: against it, layer 0 is "
    "affine by construction. A shift in position alone brings no scale or bias.",
)


def terms(displacement: xr.Dataset) -> go.Figure:
    """Draw the signed shares of scale, bias, reweighting and value by layer. They sum to 1."""
    return Curve("layer", "share", label=_SHARE).figure(displacement)


def affine_error(displacement: xr.Dataset) -> go.Figure:
    """Draw the affine map's error by layer, against each baseline and under each control."""
    check_choice("variable", "affine_error", [str(name) for name in displacement.data_vars])
    lines = []
    for name, errors in affine_errors(displacement).items():
        means = estimate(errors, "affine_error", over=("head",))
        lines.append(Line(f"filler vs {name}", means, style.RED if name == "plain" else style.INK))
    if "control_affine_error" in without_own_baseline(displacement):
        lines += Curve("layer", "control_affine_error").lines(displacement)
    return layer_lines(lines, _AFFINE.label)


def _blocks(results: Results, options: Options) -> list[Block]:
    shift = results["displacement"]
    baseline = BASELINE_LABELS[shift.attrs["baseline"]]
    moved = f"How far the filler moves a head's output, over that output's size in {baseline}."
    unexplained = (
        "What scaling the output and adding a bias leaves unexplained, over the size of the "
        f"displacement from {baseline}. The affine claim holds in heads near 0."
    )
    shares = (
        "Scale: the output shrinks as attention leaves for the filler. Bias: the filler's own "
        "values are added. Reweighting: attention shifts among the other tokens. Value: those "
        "tokens' values change. The affine claim keeps the first two. A share is the term's "
        f"projection on the displacement from {baseline}, at {shift.attrs['space']}: it can be "
        "negative, and the four sum to 1."
    )
    by_layer = moved
    if "control" in shift.dims:
        by_layer += " A control near the red line moves it just as far; effects do not add."
    four = "The four terms of the displacement"
    notes = []
    if is_defined(shift, "plane") and not _has_plane(shift):
        notes.append(Note("Too few tokens follow the filler to draw their outputs on a plane."))
    return [
        *notes,
        *draw(
            shift,
            Map("layer", "head", "relative_norm", title="Displacement by head", caption=moved),
            Map("layer", "head", "affine_error", title="Affine error by head", caption=unexplained),
            Curve("layer", "relative_norm", title="Displacement by layer", caption=by_layer),
        ),
        _AFFINE.chart(shift, affine_error(shift)),
        *draw(shift, Curve("layer", "share", title=four, caption=shares, label=_SHARE, wide=True)),
    ]


def displacement_plane(
    displacement: xr.Dataset, heads: Heads | None = None, example: int = 0
) -> go.Figure:
    """Draw each question token's output on a PCA plane, with an arrow from plain to filled.

    The panels show the heads named, or the most displaced. Of a long question only `MAX_ARROWS`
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
        labels["plain"] = CONTROL_LABELS["position"]

    traces = [_outline(points[condition], condition) for condition in points]
    traces.append(_arrows(points["plain"][drawn], points["filled"][drawn]))
    traces += [
        go.Scatter(
            name=labels[condition],
            legendgroup=condition,
            x=points[condition][drawn, 0],
            y=points[condition][drawn, 1],
            text=tokens,
            meta={
                "axes": {"x": "PC 1", "y": "PC 2"},
                "columns": {"token": visible(head["query_token"].values[drawn])},
            },
            mode="markers",
            marker={"symbol": "x-thin", "size": 6, "line": {"color": colour, "width": 1.5}},
            hovertemplate=f"%{{text}}<extra>{condition}</extra>",
        )
        for condition, colour in style.CONDITION_COLOURS.items()
    ]
    figure.add_traces([trace.update(showlegend=False) for trace in traces], rows=row, cols=column)

    axes = figure.get_subplot(row, column)
    for component, (axis, share) in enumerate(
        zip(axes, head["explained_variance"].values, strict=False)
    ):
        variance = f" ({share:.0%} of variance)" if np.isfinite(share) else ""
        axis.update(title=f"PC {component + 1}{variance}", showgrid=False)
    # Equal scales, or the arrows' lengths and angles would mislead.
    axes.yaxis.scaleanchor = axes.xaxis.plotly_name.replace("axis", "")


def _arrows(
    tails: Float[np.ndarray, "query component"], tips: Float[np.ndarray, "query component"]
) -> go.Scatter:
    """Return all arrows as one trace with gaps, since an annotation for each is far slower."""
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


def _has_plane(shift: xr.Dataset) -> bool:
    """A plane fits the outputs at very few tokens whatever they are, and so would show nothing."""
    if not is_defined(shift, "plane"):
        return False
    is_token = shift["plane"].notnull().any(set(shift["plane"].dims) - {"example", "query"})
    return bool((is_token.sum("query") >= _FEWEST_TOKENS).all())


def _opening(results: Results, options: Options) -> list[Chart]:
    shift = results["displacement"]
    batches = head_batches(shift, "relative_norm", options.heads)
    if not _has_plane(shift):
        return []
    caption = (
        f"Each cross is the head's output ({shift.attrs['space']}) at one question token of an "
        "example prompt, on a PCA plane fitted to both runs. An arrow leads from a token in "
        f"{BASELINE_LABELS[shift.attrs['baseline']]} (blue) to the same token with the filler "
        "(red). A panel's axes have one scale, and what lies outside the plane is not shown. "
    ) + (NUMBERING if options.heads else "These are the most displaced heads.")
    figures = [displacement_plane(shift, heads) for heads in batches]
    return [Chart("Displacement of head outputs", caption, figure) for figure in figures]


def _head_figures(results: Results) -> Iterator[HeadFigure]:
    shift, runs = results["displacement"], list(style.CONDITION_LABELS.values())
    if shift.attrs["baseline"] == "position":
        runs[0] = CONTROL_LABELS["position"]
    if not _has_plane(shift):
        return
    for prompt, example in examples_with(shift, ["plane", "explained_variance", "query_token"]):
        labels = {"labels": runs, "tokens": visible(example["query_token"].values)}
        yield HeadFigure("plane", prompt, labels, partial(_head_plane, example))


def _head_plane(example: xr.Dataset, layer: int, head: int) -> dict[str, Any] | None:
    if (selected := one_head(example, "plane", layer, head)) is None:
        return None
    outputs = selected["plane"].transpose("condition", "query", "component").values
    shares = selected["explained_variance"].values.tolist()
    return {
        "points": [packed(run) for run in outputs[:, np.isfinite(outputs).all((0, 2))]],
        "variance": [share if np.isfinite(share) else None for share in shares],
    }


DISPLACEMENT = Topic(
    "Displacement",
    ("displacement",),
    _blocks,
    order=20,
    opening=_opening,
    head_measures=(
        HeadMeasure(
            "displacement",
            "relative_norm",
            "Displacement, over the output's size",
            percent,
            leading=True,
        ),
        HeadMeasure("displacement", "affine_error", "Affine error, over the displacement", percent),
    ),
    head_figures=_head_figures,
    prompt_measures=(
        PromptMeasure("displacement", "relative_norm", "Displacement", percent, rank=60),
        PromptMeasure(
            "displacement",
            "relative_norm",
            "Displacement by the position shift alone",
            percent,
            rank=61,
            conditions=("position", "plain"),
        ),
    ),
    settings=partial(
        provenance_rows, labels={"space": "Displacement space", "baseline": "Displacement baseline"}
    ),
)
